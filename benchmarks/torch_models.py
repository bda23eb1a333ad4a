"""Whole PyTorch models on plugdnn, beside PyTorch's own best. Needs torchvision.

Inference: `quantize` against torch.compile in float16, both channels-last and both replayed as
CUDA graphs. Training: a step of `accelerate` against an eager one, under autocast, with cuDNN's
own tuning on. The weights are random; the int8 result is compared with float32's.
"""

import argparse
import copy
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

import plugdnn as dnn
import plugdnn.torch as pt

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


def best_seconds(runs: Mapping[str, Run], repeats: int) -> dict[str, float]:
    """Interleaved, so that a change of clock speed touches all alike."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(ROUNDS):
        for name, run in runs.items():
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                run()
            wait()
            best[name] = min(best[name], (time.perf_counter() - start) / repeats)
    return best


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@torch.no_grad()
def inference(model: nn.Module, x: Tensor, half: torch.dtype) -> dict[str, Run]:
    model = copy.deepcopy(model).eval()
    expected, quantised = model(x), pt.quantize(model, [x]).to(half)
    compiled: Any = torch.compile(model.to(half)) if x.is_cuda else model.to(half)
    x = x.to(half)
    errors = (relative_error(each(x), expected) for each in (quantised, compiled))
    print("  error against float32: int8 {:.3f}, PyTorch {:.3f}".format(*errors))
    plans = [p for m in quantised.modules() for p in getattr(m, "plans", {}).values()]
    print("  steps:", dict(Counter(step.split(":")[0] for p in plans for step in p.steps)))
    return {"plugdnn": graphed(lambda: quantised(x)), "PyTorch": graphed(lambda: compiled(x))}


def training(model: nn.Module, x: Tensor, half: torch.dtype) -> dict[str, Run]:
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
    for event in sorted(events, key=lambda event: -event.device_time_total)[:20]:
        print(f"    {event.device_time_total:8.0f} us  x{event.count:<4} {event.key[:110]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "mobilenet_v2", "convnext_tiny"])
    parser.add_argument("--only", choices=list(TARGETS))
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--strategy", default="heuristic", choices=["heuristic", "profile"])
    parser.add_argument("--kernels", action="store_true", help="list where plugdnn's time goes")
    args = parser.parse_args()
    device, half = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", "PyTorch", torch.__version__)

    for name in args.models:
        torch.manual_seed(0)
        model = torchvision.models.get_model(name).to(device, memory_format=torch.channels_last)
        x = torch.randn(args.batch, 224, 224, 3, device=device).movedim(-1, 1)
        with torch.no_grad():  # Settle the batch norms, or random weights make values explode.
            for _ in range(40 if device == "cuda" else 1):
                model(x)
        for task in inference, training:
            if args.only in (None, task.__name__):
                print(f"{name}, {task.__name__}, batch {args.batch}")
                with dnn.options(strategy=args.strategy):
                    runs = task(model, x, half)
                seconds = best_seconds(runs, 10 if device == "cuda" else 1)
                for who, each in seconds.items():
                    print(f"  {who}: {1e3 * each:.2f} ms, {args.batch / each:.0f} images/s")
                target = f" (target {TARGETS[task.__name__]})" * (name == "resnet50")
                print(f"  ratio {seconds['PyTorch'] / seconds['plugdnn']:.2f}{target}")
                if args.kernels:
                    print_kernels(runs["plugdnn"])


if __name__ == "__main__":
    main()
