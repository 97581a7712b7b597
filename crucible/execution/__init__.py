"""Runs dispatches and checks in a workspace: a snapshot in, a snapshot and a report out."""
