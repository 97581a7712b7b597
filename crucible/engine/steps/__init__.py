"""Executes the steps that the rules select."""
