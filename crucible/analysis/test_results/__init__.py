"""Per-test results: collecting them from test runners, storing them, and comparing two runs."""
