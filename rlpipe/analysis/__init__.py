"""Audits of data sets, and reports that compare runs."""
