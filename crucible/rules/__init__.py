"""Pure functions that decide a task's next step from its evidence and the config."""
