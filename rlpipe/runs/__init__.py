"""Build a run from its settings, train it, resume it and evaluate it."""
