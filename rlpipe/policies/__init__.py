"""Policies that carry their own normalisation."""
