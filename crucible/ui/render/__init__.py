"""Pure functions that convert state and a width to styled lines."""
