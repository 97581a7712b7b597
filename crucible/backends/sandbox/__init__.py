"""The OS sandbox that confines stations and checks."""
