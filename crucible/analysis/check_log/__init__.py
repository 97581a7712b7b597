"""Parses the output of checks."""
