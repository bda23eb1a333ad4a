"""Timing CUDA graphs, in processes that prepare side by side and take turns on one GPU."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

TORCH: Any = torch  # for its parts that have no annotations
_ROUNDS = 3
_turn: Any = None


def turn() -> Any:
    """The lock to hold while this process has work on the GPU."""
    return _turn


def captured(run: Callable[[int], Any], count: int) -> Any:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        # Results are kept, or a rival that allocates its own would write one buffer every time.
        results = [run(i) for i in range(count)]
        results.clear()
    finally:
        graph.capture_end()
    return graph


def microseconds(graphs: list[Any], count: int) -> list[float]:
    """Each graph's median over rounds, in each of which all take a turn."""
    marks = [
        [[TORCH.cuda.Event(enable_timing=True) for _ in "ab"] for _ in graphs]
        for _ in range(_ROUNDS)
    ]
    for pairs in marks:
        for graph, (begin, end) in zip(graphs, pairs, strict=True):
            graph.replay()
            begin.record()
            graph.replay()
            end.record()
    torch.cuda.synchronize()
    by_graph = zip(*marks, strict=True)
    return [
        1e3 * statistics.median(a.elapsed_time(b) for a, b in each) / count for each in by_graph
    ]


def start(lock: Any) -> None:
    global _turn
    _turn = lock
    torch.cuda.set_stream(TORCH.cuda.Stream())


def ceilings() -> dict[str, float]:
    """Bytes and float16 operations in a microsecond, from a large copy and a large product."""
    a, b, c = torch.randn(3, 8192, 8192, dtype=torch.float16, device="cuda")
    source, target = torch.zeros(2, 1 << 27, device="cuda")
    runs: tuple[Callable[[int], Any], ...] = (
        lambda _: torch.neg(source, out=target),
        lambda _: torch.mm(a, b, out=c),
    )
    for run in runs:
        run(0)
    copy, product = microseconds([captured(run, 2) for run in runs], 2)
    return {"peak_bytes": 2 * source.nbytes / copy, "peak_operations": 2 * 8192**3 / product}
