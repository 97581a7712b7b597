"""Notifies the operator of events that no terminal has displayed."""
