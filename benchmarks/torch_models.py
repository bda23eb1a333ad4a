"""Whole PyTorch models on plugdnn, beside PyTorch's own best. Needs torchvision.

Inference: `quantize` against torch.compile in float16, both channels-last and both replayed as
CUDA graphs. Training: a step of `accelerate` against an eager one, under autocast, with cuDNN's
own tuning on. The weights are random; the int8 result is compared with float32's.
"""

import argparse
import copy
import cProfile
import pstats
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

import plugdnn as dnn
import plugdnn.torch as pt
from plugdnn.backend import median_seconds

Run = Callable[[], object]
TARGETS = {"inference": 2.0, "training": 1.0}  # for ResNet-50 at batch 64 on Hopper
ROUNDS = 5


def graphed(run: Run) -> Run:
    """Warmed up and, on a GPU, captured."""
    if not torch.cuda.is_available():
        run()
        return run
    with torch.cuda.stream(stream := torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        run()
    # Holding `run` keeps alive the model and input that the graph reads.
    return lambda: (graph.replay(), run)  # type: ignore[func-returns-value, no-untyped-call, unused-ignore]


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds_of(runs: Mapping[str, Run], repeats: int) -> dict[str, float]:
    """Interleaved, so that a change of clock speed touches all alike."""
    wait()
    medians = median_seconds([*runs.values()], rounds=ROUNDS, repeats=repeats, wait=wait)
    return dict(zip(runs, medians, strict=True))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def side_by_side(runs: Iterable[Run], strategy: str) -> None:
    """A first run compiles its kernels, which takes seconds and releases the GIL."""
    if strategy == "heuristic":  # Tuning needs the device to itself.
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda run: run(), runs))


def first_training_runs(model: nn.Module, x: Tensor, half: torch.dtype) -> Iterable[Run]:
    def run(layer: nn.Module, like: Tensor) -> None:
        with torch.autograd.set_multithreading_enabled(False):
            with torch.autocast(x.device.type, enabled=half == torch.float16):
                y = layer(torch.zeros_like(like, dtype=half, requires_grad=like.shape != x.shape))
            y.backward(torch.zeros_like(y))

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        if isinstance(layer, nn.Conv2d | nn.Linear) and (repr(layer), inputs[0].shape) not in runs:
            ours = pt.accelerate(copy.deepcopy(layer))
            runs[repr(layer), inputs[0].shape] = partial(run, ours, inputs[0])

    runs: dict[object, Run] = {}
    with nn.modules.module.register_module_forward_pre_hook(note), torch.no_grad():
        model(x)
    return runs.values()


@torch.no_grad()
def inference(model: nn.Module, x: Tensor, half: torch.dtype, args: Any) -> dict[str, Run]:
    model = copy.deepcopy(model).eval()
    # With random weights, errors say nothing about which layers should stay in float.
    expected, quantised = model(x), pt.quantize(model, [x], tolerance=None).to(half)
    torch.backends.cudnn.benchmark = True
    compiled: Any = model.to(half) if args.eager else torch.compile(model.to(half))
    x = x.to(half)
    errors = (relative_error(each(x), expected) for each in (quantised, compiled))
    print("  error against float32: int8 {:.3f}, PyTorch {:.3f}".format(*errors))
    steps = pt.export(quantised).explain(x).steps
    print("  steps:", dict(Counter(n.split(":")[0] for step in steps for n in step.algorithms)))
    return {"plugdnn": graphed(lambda: quantised(x)), "PyTorch": graphed(lambda: compiled(x))}


def training(model: nn.Module, x: Tensor, half: torch.dtype, args: Any) -> dict[str, Run]:
    side_by_side(first_training_runs(model, x, half), args.strategy)
    torch.backends.cudnn.benchmark = True
    labels = torch.randint(1000, x.shape[:1], device=x.device)

    def stepper(name: str, own: nn.Module) -> Run:
        optimiser = torch.optim.SGD(own.train().parameters(), 1e-4, momentum=0.9)

        def step() -> Tensor:
            optimiser.zero_grad()
            with torch.autocast(x.device.type, enabled=half == torch.float16):
                loss = nn.functional.cross_entropy(own(x), labels)
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            return loss.detach()

        torch.manual_seed(0)  # for dropout
        print(f"  {name} losses:", *(f"{step():.3f}" for _ in range(3)))
        return step

    models = {"plugdnn": pt.accelerate(copy.deepcopy(model)), "PyTorch": copy.deepcopy(model)}
    return {name: stepper(name, own) for name, own in models.items()}


def print_kernels(run: Run) -> None:
    with torch.profiler.profile() as profile:
        run()
        wait()
    events = [event for event in profile.key_averages() if event.device_type.name == "CUDA"]
    print(f"    {sum(event.device_time_total for event in events):8.0f} us in all kernels")
    for event in sorted(events, key=lambda event: -event.device_time_total)[:20]:
        print(f"    {event.device_time_total:8.0f} us  x{event.count:<4} {event.key[:110]}")


def print_host_time(run: Run) -> None:
    """Of ten runs. The profiler sees one thread, so gradients stay on it."""
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profile:
        for _ in range(10):
            run()
    pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "mobilenet_v2", "convnext_tiny"])
    parser.add_argument("--only", choices=list(TARGETS))
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--strategy", default="heuristic", choices=["heuristic", "profile"])
    parser.add_argument("--eager", action="store_true", help="do not compile PyTorch's inference")
    parser.add_argument("--graphs", action="store_true", help="also replay the training steps")
    parser.add_argument("--kernels", action="store_true", help="list where the time goes")
    parser.add_argument("--host", action="store_true", help="profile our training step's Python")
    args = parser.parse_args()
    device, half = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", "PyTorch", torch.__version__)

    for name in args.models:
        torch.manual_seed(0)
        model = torchvision.models.get_model(name).to(device, memory_format=torch.channels_last)
        x = torch.randn(args.batch, 224, 224, 3, device=device).movedim(-1, 1)
        torch.optim.swa_utils.update_bn([x], model)  # Or random weights make values explode.
        for task in inference, training:
            if args.only in (None, task.__name__):
                print(f"{name}, {task.__name__}, batch {args.batch}", flush=True)
                torch.backends.cudnn.benchmark = False  # until the float32 runs are over
                with dnn.options(strategy=args.strategy):
                    runs = task(model, x, half, args)
                seconds = seconds_of(runs, 10 if device == "cuda" else 1)
                for who, each in seconds.items():
                    print(f"  {who}: {1e3 * each:.2f} ms, {args.batch / each:.0f} images/s")
                target = f" (target {TARGETS[task.__name__]})" * (
                    name == "resnet50" and not args.eager
                )
                print(f"  ratio {seconds['PyTorch'] / seconds['plugdnn']:.2f}{target}", flush=True)
                if args.host and task is training:
                    print_host_time(runs["plugdnn"])
                if args.graphs and task is training:
                    seconds = seconds_of({who: graphed(run) for who, run in runs.items()}, 3)
                    print(
                        "  as CUDA graphs:", *(f"{w} {1e3 * s:.2f} ms" for w, s in seconds.items())
                    )
                for who, run in runs.items() if args.kernels else ():
                    print(f"  {who}'s kernels:")
                    print_kernels(run)


if __name__ == "__main__":
    main()
