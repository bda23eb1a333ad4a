"""Implicit GEMM kernels, each generated from a KernelDesc."""
