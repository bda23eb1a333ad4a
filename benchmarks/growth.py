"""Time and scratch at ten times the usual batch, and at ten times the usual image area.

    python benchmarks/growth.py [--device cpu|cuda] [--dtype int8]

Each figure is the larger layer's over the usual one's, divided by how much more work it is. So 1.0
is growth in proportion, and less is better.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from plugdnn import workloads
from plugdnn.backend import get_device

LAYERS = {
    "stem": "ic3oc64ih224kh7sh2ph3",
    "3x3": "ic64oc64ih56kh3ph1",
    "1x1": "ic512oc128ih28kh1",
    "depthwise": "g144ic144oc144ih56kh3ph1",
    "inner product": "ic2048oc1000",
}
TIMES = 10
TARGET = 1.5


def larger(layer: workloads.Layer) -> Iterator[tuple[str, workloads.Layer]]:
    batch, channels, *space = layer.x_shape
    yield "batch", layer.at_batch(TIMES * batch)
    if layer.operator == "conv":
        sides = (round(side * math.sqrt(TIMES)) for side in space)
        yield "image", replace(layer, x_shape=(batch, channels, *sides))


def cost(case: workloads.LayerInstance, copies: int) -> tuple[float, int]:
    """Seconds and bytes of scratch, rotating over so many copies of the operands."""
    device, plan = get_device(case.device), case.plan()
    workspace = device.allocate(plan.workspace_bytes).array

    def run_on_a_new_copy() -> Callable[[int], object]:
        operands = case.inputs(plan) | {"out": case.output(plan)}
        plan(**operands, workspace=workspace)
        return lambda stream: plan(**operands, workspace=workspace)

    return device.seconds([run_on_a_new_copy() for _ in range(copies)]), plan.workspace_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    device = get_device(arguments.device)
    directions = workloads.DIRECTIONS if "float" in arguments.dtype else ["forward"]
    print(f"{device.description}\n{'':48}time  scratch")
    worst = 0.0
    for name, text in LAYERS.items():
        (usual,) = workloads.load(text, batch=2 if device.kind == "cpu" else 32)
        for direction in directions:
            axes, layers = zip(*larger(usual), strict=True)
            cases = workloads.instances(
                [usual, *layers], arguments.dtype, "NHWC", direction, device
            )
            # Ten copies of the usual layer ask as much of the caches as one of the larger.
            (seconds, scratch), *others = map(cost, cases, (TIMES, 1, 1))
            for axis, layer, (more_seconds, more_scratch) in zip(axes, layers, others, strict=True):
                work = layer.operations / usual.operations
                worst = max(worst, time := more_seconds / seconds / work)
                room = f"{more_scratch / scratch / work:.2f}" if scratch else f"{more_scratch} B"
                print(f"{name:16}{direction:18}{axis:12}{time:6.2f}  {room:>7}", flush=True)
    print(f"worst time {worst:.2f}: {'within' if worst <= TARGET else 'OVER'} {TARGET}")


if __name__ == "__main__":
    main()
