"""Turns a verified change into a commit, a branch or a pull request."""
