"""Connects a terminal to a session server. The server renders the UI, and the client relays bytes."""
