"""Reads the coverage reports that a check writes, to find the changed lines that no test executed."""
