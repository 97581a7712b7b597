"""The chat: a progress panel whose input goes to the supervisor."""
