"""The kernels for convolution and its transpose, and their host side."""
