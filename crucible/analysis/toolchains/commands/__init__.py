"""Reads the commands that a project's CI and task runners declare. Files are parsed, never executed."""
