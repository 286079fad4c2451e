"""The trainer, its updater and its hooks."""
