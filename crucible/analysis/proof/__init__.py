"""Builds the trees on which test proof runs."""
