"""Streams and graphs of the array libraries, behind one set of names."""

from contextlib import contextmanager

import numpy as np
import pytest

STALL_CYCLES = 600_000_000  # about a third of a second
STALL = """extern "C" __global__ void stall(long long cycles) {
    for (long long end = clock64() + cycles; clock64() < end;) {}
}"""


class CuPy:
    def __init__(self):
        self.module = cupy = pytest.importorskip("cupy")
        self.kind, self.wait = cupy.ndarray, cupy.cuda.Device().synchronize
        self._stall = cupy.RawKernel(STALL, "stall")
        # CuPy's pool knows a stream by its handle, which a new one may reuse while work is pending.
        self._kept_alive = []

    def upload(self, host):
        return self.module.asarray(host, order="K")

    def dtype(self, of_numpy):
        return of_numpy

    def stall(self, cycles):
        self._stall((1,), (1,), (np.int64(cycles),))

    @contextmanager
    def side_stream(self):
        """Gives a function that says whether the stream is idle."""
        with self.module.cuda.Stream(non_blocking=True) as stream:
            self._kept_alive.append(stream)
            yield lambda: stream.done

    def captured(self, work):
        with self.module.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        return graph.launch


class PyTorch:
    def __init__(self):
        self.module = torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch is built without CUDA")
        self.kind, self.wait, self.stall = torch.Tensor, torch.cuda.synchronize, torch.cuda._sleep

    def upload(self, host):
        return self.module.from_numpy(host).cuda()

    def dtype(self, of_numpy):
        return getattr(self.module, of_numpy.name)

    @contextmanager
    def side_stream(self):
        stream = self.module.cuda.Stream()
        with self.module.cuda.stream(stream):
            yield stream.query

    def captured(self, work):
        graph = self.module.cuda.CUDAGraph()
        with self.module.cuda.graph(graph):
            work()
        return graph.replay
