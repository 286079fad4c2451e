"""Trace an update into one graph, and compile it."""
