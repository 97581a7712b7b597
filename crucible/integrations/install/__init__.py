"""Implements `crucible install`: the skill for other agents, and the git hooks."""
