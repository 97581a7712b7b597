"""Competing attempts: child tasks that make the same change, of which their parent continues with one."""
