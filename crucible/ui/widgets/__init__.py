"""The components of the full-screen viewers."""
