"""Human review of a task: comments, answers, manual edits and the commit message."""
