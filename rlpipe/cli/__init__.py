"""The commands' bodies and their arguments."""
