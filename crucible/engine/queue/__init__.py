"""Processes many tasks: scheduling, the queue consumer, the status report and project scans."""
