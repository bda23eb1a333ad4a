"""plugdnn's oneDNN-like plugin: inner product as GEMM on any device, and exact x86 kernels."""

from plugdnn.backend import Algorithm, hookimpl

from . import inner_product, x86

BACKEND_VERSION = 1


@hookimpl
def plugdnn_algos() -> list[Algorithm]:
    return [*inner_product.algorithms(), *x86.algorithms()]
