"""Agent backends, their processes and the OS sandbox that confines them."""
