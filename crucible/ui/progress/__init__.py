"""Displays the progress of running tasks."""
