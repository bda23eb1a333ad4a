"""The x86 kernels beside PyTorch, ONNX Runtime and OpenVINO, layer by layer.

    python benchmarks/x86/layers.py resnet50 --dtype uint8

All run in one process, in turns, on the same data, and every result is checked. A ratio is the
fastest rival's time over ours. A dense int8 rival counts only if it is within a level of the
exact result. int8 layers have no residual or activation, since QLinearConv takes neither.

A residual is added in place (out=z), as the rivals add it in a network. Such a layer then runs
again with z kept, for all of them; that row counts for the worst layer, but not for the totals.
"""

import argparse
import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from probes import probes
from rivals import Contestant, rivals
from turns import seconds_in_turns

from plugdnn import workloads
from plugdnn.backend import mismatch
from plugdnn.workloads import Layer, LayerInstance


def _products(*sizes: tuple[int, int, int]) -> list[Layer]:
    layers = workloads.load([f"mb{rows}ic{ins}oc{outs}" for rows, ins, outs in sizes])
    return [replace(layer, bias=True) for layer in layers]


SUITES: dict[str, Callable[[], Sequence[Layer]]] = {
    "resnet50": lambda: [x for x in workloads.load("resnet50") if x.operator == "conv"],
    "depthwise": lambda: [x for x in workloads.load("mobilenet_v2") if x.groups > 1],
    "one-row": lambda: _products((1, 2048, 1000), (1, 4096, 4096)),
    "many-rows": lambda: _products((128, 768, 3072)),
}


def race(entrants: Sequence[Contestant], seconds: float) -> list[float]:
    """The median time of each."""
    times = seconds_in_turns(
        [each.run for each in entrants], seconds, lambda index: entrants[index].before_turn()
    )
    return [each.seconds(wall) for each, wall in zip(entrants, times, strict=True)]


@cache
def peak(integer: bool) -> float:
    """Operations a second, on one core."""
    run = partial(probes().spin, integer, 1 << 20)
    return float(run()) / seconds_in_turns([run], 0.1)[0]


def floor(case: LayerInstance, nbytes: int, threads: int) -> float:
    """The longer of reading as many bytes, and a direct convolution's arithmetic at peak."""
    words = np.ones(nbytes // 4 + 16, np.int32)
    words = words[-words.ctypes.data % 64 // 4 :][: nbytes // 4]  # from a cache line's start
    start, count = ctypes.c_void_p(words.ctypes.data), ctypes.c_long(words.size)
    (reading,) = seconds_in_turns([partial(probes().stream, start, count)], 0.06)
    return max(reading, case.layer.operations / peak(not case.dtypes[0].is_float)) / threads


class Heat(NamedTuple):
    case: LayerInstance
    entrants: list[Contestant]  # ours first
    technique: str
    nbytes: int
    keeps_z: bool


def checked_heat(case: LayerInstance, arguments: argparse.Namespace, keeps_z: bool = False) -> Heat:
    plan = case.plan(threads=arguments.threads, algo=arguments.algo)
    inputs, out, expected = case.inputs(plan), case.output(plan), case.expected()
    tensors = {n: t for n, t in (case.arguments() | inputs).items() if hasattr(t, "numpy")}
    data = {name: np.array(tensor.numpy(), order="C") for name, tensor in tensors.items()}
    if "z" in inputs and not keeps_z:
        out = inputs["z"]
    first = inputs.pop(next(iter(inputs)))
    ours = Contestant("ours", partial(plan, first, out=out, **inputs))
    if wrong := mismatch(ours.run().numpy(), expected, out.dtype):
        raise SystemExit(f"{case.layer}: {plan.algo} is wrong: {wrong}")

    entrants = [ours]
    for rival in rivals(case, data, arguments.threads, keeps_z):
        wrong = mismatch(rival.values(rival.run()), expected, out.dtype, levels=1)
        if wrong and out.dtype.is_float:
            raise SystemExit(f"{case.layer}: {rival.name} is wrong: {wrong}")
        if not wrong or case.layer.groups > 1:
            entrants.append(rival)
    nbytes = expected.nbytes + sum(values.nbytes for values in data.values())
    return Heat(case, entrants, plan.steps[-1].rpartition(".")[2], nbytes, keeps_z)


def report(heat: Heat, threads: int, seconds: float) -> dict[str, float]:
    """Races it, and gives the time of each library, and the floor."""
    case, entrants, technique, nbytes, keeps_z = heat
    times: dict[str, float] = {}
    for entrant, taken in zip(entrants, race(entrants, seconds), strict=True):
        times[entrant.name] = min(times.get(entrant.name, np.inf), taken)

    winner = min(list(times)[1:], key=times.__getitem__)
    times |= {"the fastest rival": times[winner], "floor": floor(case, nbytes, threads)}
    count = "z kept" if keeps_z else f"x{case.layer.count}"
    print(
        f"{case.layer!s:<44.44} {count:<6} {technique:<13} "
        f"{1e6 * times['ours']:7.1f} us {case.layer.operations / times['ours'] / 1e9:4.0f} Gop/s  "
        f"{winner:<12} {1e6 * times[winner]:7.1f} us {times[winner] / times['ours']:5.2f}x"
    )
    return times


def scaling(cases: Sequence[LayerInstance], arguments: argparse.Namespace) -> None:
    """Ours alone, on one thread and on more."""
    totals = np.zeros(2)
    for case in cases:
        plans = [case.plan(threads=n, algo=arguments.algo) for n in (1, arguments.threads)]
        inputs, out = case.inputs(plans[0]), case.output(plans[0])
        runs = [partial(plan, out=out, **inputs) for plan in plans]
        one, many = times = np.array(seconds_in_turns(runs, arguments.seconds))
        totals += case.layer.count * times
        print(f"{case.layer!s:<40} {1e6 * one:7.1f} us {1e6 * many:7.1f} us {one / many:5.2f}x")
    print(f"{arguments.threads} threads: {totals[0] / totals[1]:.2f}x one")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", help=f"{', '.join(SUITES)}, or any that plugdnn bench takes")
    parser.add_argument("--dtype", default="float32", choices=["float32", "uint8"])
    parser.add_argument("--direction", default="forward", choices=workloads.DIRECTIONS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--scaling", action="store_true", help="race one thread, and no rivals")
    parser.add_argument("--algo", help="ours, instead of the heuristic's choice")
    parser.add_argument("--seconds", type=float, default=0.6, help="of racing, for each layer")
    arguments = parser.parse_args()

    layers = SUITES.get(arguments.workload, partial(workloads.load, arguments.workload))()
    layers = [replace(layer, bias=True) for layer in layers]
    if arguments.dtype != "float32":
        layers = [replace(layer, residual=False, activation=None) for layer in layers]
    cases = workloads.instances(layers, arguments.dtype, direction=arguments.direction)
    if arguments.scaling:
        scaling(cases, arguments)
        return
    totals: dict[str, float] = {}
    entered: Counter[str] = Counter()
    ratios = []
    heats = [checked_heat(case, arguments) for case in cases]
    if arguments.direction == "forward":
        heats += [checked_heat(case, arguments, True) for case in cases if case.layer.residual]
    for heat in heats:
        times = report(heat, arguments.threads, arguments.seconds)
        count = heat.case.layer.count * (not heat.keeps_z)
        totals |= {name: totals.get(name, 0) + count * t for name, t in times.items()}
        entered.update(list(times))
        ratios.append(times["the fastest rival"] / times["ours"])

    ours, least = totals.pop("ours"), totals.pop("floor")
    print(f"ours: {1e3 * ours:.3f} ms; the floor is {least / ours:.0%} of that")
    for name, total in totals.items():
        if entered[name] == len(ratios):
            print(f"{name}: {1e3 * total:.3f} ms, {total / ours:.2f}x")
    integer = arguments.dtype != "float32"
    print(f"worst layer: {min(ratios):.2f}x; peak: {peak(integer) / 1e9:.0f} Gop/s a core")


if __name__ == "__main__":
    main()
