"""Gates, permission prompts and their preapprovals."""
