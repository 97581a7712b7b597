"""Analyzes a project's source files, diffs and check logs."""
