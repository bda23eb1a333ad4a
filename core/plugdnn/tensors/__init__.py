"""Describing arrays: dtypes, layouts, and the libraries that own the memory."""
