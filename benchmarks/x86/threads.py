"""What a second thread gives: on idle cores, beside a busy process, and between PyTorch's layers.

    taskset -c 0,1 python benchmarks/x86/threads.py --busy 0 1
    taskset -c 0,1 python benchmarks/x86/threads.py --torch

A figure is the time on all the CPUs over the time on one thread, so lower is better. Each turn
lasts for many time slices and counts its mean, so that no stall is left out.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from plugdnn import workloads

Run = Callable[[], object]
WORK = {
    "depthwise 14x14": "g192mb1ic192oc192ih14kh3ph1",
    "1x1 28x28": "mb1ic128oc128ih28kh1",
    "3x3 56x56": "mb1ic64oc64ih56kh3ph1",
    "MobileNetV2": "mobilenet_v2",
}
TURNS = 5


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def layers_of(workload: str, threads: int) -> list[Run]:
    runs: list[Run] = []
    for case in workloads.instances(workloads.load(workload), "float32"):
        plan = case.plan(threads=threads)
        runs.append(partial(plan, out=case.output(plan), **case.inputs(plan)))
    return runs


def mean_seconds(runs: list[Run], between: Run, seconds: float) -> float:
    """Not the median, which would hide the rare long stalls that this script looks for."""
    start, passes = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        for run in runs:
            run()
            between()
        passes += 1
    return elapsed / passes


def torch_layer() -> Run:
    """An activation that is just large enough to wake PyTorch's threads."""
    import torch

    return torch.ones(1 << 17).relu_


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--busy", type=int, nargs="+", default=[0], help="spinning processes")
    parser.add_argument("--torch", action="store_true", help="run a PyTorch layer after each")
    parser.add_argument("--seconds", type=float, default=0.1, help="of each turn")
    arguments = parser.parse_args()

    threads = len(os.sched_getaffinity(0))
    between = torch_layer() if arguments.torch else lambda: None
    pairs = {name: [layers_of(work, n) for n in (1, threads)] for name, work in WORK.items()}
    for busy in arguments.busy:
        with busy_processes(busy):
            for name, pair in pairs.items():
                turns = [
                    [mean_seconds(runs, between, arguments.seconds) for runs in pair]
                    for _ in range(TURNS)
                ]
                one, many = map(statistics.fmean, zip(*turns, strict=True))
                print(
                    f"{busy} busy  {name:<16} {1e6 * one:8.1f} us on one thread  {many / one:5.2f}"
                )


if __name__ == "__main__":
    main()
