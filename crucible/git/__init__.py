"""Git commands, snapshots, commits and worktrees."""
