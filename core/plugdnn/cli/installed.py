"""The verbs that say what is installed: algos and plugins."""

import os
import platform
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Annotated

import typer

import plugdnn as dnn
from plugdnn.backend import get_algorithm, get_device
from plugdnn.cli.output import AsJson, print_json, print_table

_NVIDIA_DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
_MOST_DEVICES = 64


def algos(
    pattern: Annotated[str, typer.Argument(help="A glob, or part of a name.")] = "*",
    as_json: AsJson = False,
) -> None:
    """List the algorithms. Says why, where this machine cannot run one."""
    wanted = pattern.strip().lower()
    found = [a for a in dnn.algos() if wanted in a.name or fnmatchcase(a.name, wanted)]
    if as_json:
        print_json([asdict(algorithm) for algorithm in found])
        return
    if not found:
        raise dnn.ArgumentError(f"no algorithm matches {pattern!r}. `plugdnn algos` lists them.")
    rows = []
    for algorithm in found:
        notes = ["inexact"] * (not algorithm.exact)
        notes += ["not reproducible"] * (not algorithm.reproducible)
        notes += [f"unavailable: {algorithm.unavailable}"] * bool(algorithm.unavailable)
        rows.append((algorithm.name, algorithm.summary + f" [{'; '.join(notes)}]" * bool(notes)))
    print_table(("algorithm", "summary"), rows)


def plugins(as_json: AsJson = False) -> None:
    """List the plugins and devices. Says what else to install for this machine."""
    found, devices = dnn.plugins(), devices_here()
    install = [
        {"plugin": name, "reason": reason, "command": f"pip install ./plugins/{name}"}
        for name, reason in _suited_plugins().items()
        if name not in {plugin.name for plugin in found}
    ]
    if as_json:
        print_json({"plugins": list(map(asdict, found)), "devices": devices, "install": install})
        return
    rows = [(p.name, p.version, f"failed: {p.error}" if p.error else "loaded") for p in found]
    print_table(("plugin", "version", "state"), rows)
    print()
    states = [(d["name"], d["hardware"] or f"unavailable: {d['error']}") for d in devices]
    print_table(("device", "hardware"), states)
    for advice in install:
        print(f"\nFor {advice['reason']}, run this in a clone of plugdnn: {advice['command']}")


def devices_here() -> list[dict[str, str | None]]:
    found: list[dict[str, str | None]] = []
    for kind in sorted({get_algorithm(a.name).device or "cpu" for a in dnn.algos()}):
        for index in range(_MOST_DEVICES):
            try:
                device = get_device(f"{kind}:{index}")
                found.append({"name": device.name, "hardware": device.description, "error": None})
            except Exception as error:  # This verb is how one finds out what is broken.
                found += [{"name": kind, "hardware": None, "error": str(error)}] * (index == 0)
                break
    return found


def _suited_plugins() -> dict[str, str]:
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    suited = {"onednn_like": "inner product" + " and x86 kernels" * (not is_arm)}
    if is_arm:
        suited["arm"] = "NEON kernels"
    if any(map(os.path.exists, _NVIDIA_DRIVER_FILES)):
        suited["cuda"] = "this machine's NVIDIA GPU"
    return suited
