"""Detects the setup, test and lint commands of a project. There is one module per toolchain."""
