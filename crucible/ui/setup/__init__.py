"""The first-run setup."""
