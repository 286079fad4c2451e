"""Compose, validate and resolve settings. After that they are frozen."""
