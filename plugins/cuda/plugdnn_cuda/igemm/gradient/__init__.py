"""The kernels for the weight gradient, and their host side."""
