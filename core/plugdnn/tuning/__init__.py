"""Choosing by measurement, and keeping the results."""
