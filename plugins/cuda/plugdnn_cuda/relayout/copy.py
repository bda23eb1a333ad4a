"""cuda.relayout.copy: where nothing changes place."""

from __future__ import annotations

from collections.abc import Iterator

from plugdnn.backend import Context, Conversion, Kernel, Launch, Setup
from plugdnn_cuda.relayout.strided import Strided
from plugdnn_cuda.relayout.tiling import common_digits
from plugdnn_cuda.runtime.device import CudaAlgorithm, gpu_of


class Copy(CudaAlgorithm[Conversion]):
    name = "cuda.relayout.copy"
    summary = "The driver's copy, where both layouts collapse to the same run of bytes"
    priority = 62
    takes_float8 = True

    def native(self, problem: Conversion, context: Context) -> None:
        return None

    def objections(self, problem: Conversion, context: Context) -> Iterator[str]:
        x, out = problem.x, problem.out
        if x.dtype.name != out.dtype.name:
            yield f"does not convert; got {x.dtype.name} and {out.dtype.name}"
        digits = common_digits(problem)
        if digits is None or any(digit.strides != (x.itemsize, x.itemsize) for digit in digits):
            yield f"needs the same contiguous order in both, with no padding; got {x} and {out}"

    def build(self, setup: Setup[Conversion]) -> Kernel[Conversion]:
        return _CopyKernel(setup)


class _CopyKernel(Kernel[Conversion]):
    def __init__(self, setup: Setup[Conversion]) -> None:
        # Selection does not see scales. If they turn out to differ, there is more to do than copy.
        self._gpu, self._requantiser = gpu_of(setup.context), Strided().build(setup)

    def bind(self, problem: Conversion) -> Launch:
        if not problem.keeps_bits:
            return self._requantiser.bind(problem)
        gpu, nbytes = self._gpu, problem.out.nbytes
        return lambda pointers, workspace, stream: gpu.copy(
            pointers["out"], pointers["x"], nbytes, stream
        )
