"""Detects risk signals in a diff, with one module for each family of signals."""
