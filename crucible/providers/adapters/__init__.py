"""One adapter per provider type. Each imports its own SDK, and is imported only when selected."""
