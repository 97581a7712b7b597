"""Reviews a person's branch or pull request with the checks and judges of its base."""
