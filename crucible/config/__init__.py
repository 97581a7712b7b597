"""Settings: their schema, their layered files, and trust."""
