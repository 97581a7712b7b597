"""Collects the operator's answers."""
