"""The module that stands in for a float one, and runs an int8 Model."""
