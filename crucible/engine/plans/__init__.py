"""Reads, validates and writes plan files."""
