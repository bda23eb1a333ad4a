"""The arguments that explain, check, bench and tune share."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Argument, Option

import plugdnn as dnn
from plugdnn import workloads
from plugdnn.backend import Device, get_device
from plugdnn.cli.output import AsJson
from plugdnn.workloads.model_files import ModelFile, NoLayersError

_WORKLOAD = (
    f"A network ({', '.join(workloads.NETWORKS)}), a problem string such as "
    "mb1ic64oc64ih56kh3ph1, a shape file, or an .onnx or .safetensors model."
)
_DTYPE = (
    "float32, float16, bfloat16, float8, int8, uint8, int4 or uint4, or x:w:out as in "
    "uint8:int8:float32. Repeat it for several."
)
_ALGO = "A name or glob, with an optional :variant. Repeat it for several."


@dataclass(frozen=True)
class SharedArguments:
    workload: Annotated[list[str], Argument(help=_WORKLOAD, show_default=False)]
    dtype: Annotated[list[str] | None, Option(help=_DTYPE)] = None
    layout: Annotated[str, Option(help="Of the activations, such as NHWC.")] = "any"
    batch: Annotated[int | None, Option(min=0, help="Replaces the workload's own.")] = None
    direction: Annotated[str, Option(help=", ".join(workloads.DIRECTIONS))] = "forward"
    activation: Annotated[str | None, Option(help="Replaces each layer's own; or none.")] = None
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu"
    algo: Annotated[list[str] | None, Option(help=_ALGO)] = None
    threads: Annotated[int | None, Option(help="On a CPU. By default, all.")] = None
    workspace_limit: Annotated[int | None, Option(help="In bytes.")] = None
    allow_tf32: Annotated[bool, Option("--allow-tf32", help="float32 may use TF32.")] = False
    inexact: Annotated[
        bool, Option("--inexact", help="Admit algorithms that are inexact or not reproducible.")
    ] = False
    as_json: AsJson = False

    def instances(self, runs_models: bool = False) -> list[workloads.LayerInstance]:
        """A verb that `runs_models` whole has a use for one with no layers, too."""
        layers = []
        for part in self.workload:
            with suppress(*[NoLayersError] * runs_models):
                layers += workloads.load(part, self.batch)
        if self.activation is not None:
            is_none = self.activation.strip().lower() == "none"
            activation = None if is_none else dnn.Eltwise(self.activation).name
            layers = [replace(layer, activation=activation) for layer in layers]
        qualifiers = self.layout, self.direction, self.processor.name
        dtypes: list[str | None] = [*self.dtype] if self.dtype else [None]
        by_dtype = [workloads.instances(layers, dtype, *qualifiers) for dtype in dtypes]
        if layers and not by_dtype[0]:
            raise dnn.ArgumentError(
                f"no layer of this workload has the direction {self.direction}."
            )
        return [instance for alike in zip(*by_dtype, strict=True) for instance in alike]

    @property
    def model_files(self) -> list[ModelFile]:
        return [file for text in self.workload if (file := ModelFile.named(text))]

    @property
    def processor(self) -> Device:
        return get_device(self.device)

    @property
    def patterns(self) -> list[str | None]:
        return [*self.algo] if self.algo else [None]

    @property
    def options(self) -> dict[str, Any]:
        return {
            "threads": self.threads,
            "workspace_limit": self.workspace_limit,
            "allow_tf32": self.allow_tf32,
            "exact": not self.inexact,
            "reproducible": not self.inexact,
        }


def on_workloads(verb: Callable[..., None]) -> Callable[..., None]:
    """Make `verb(given, ...)` a command that takes the shared arguments and then its own."""
    shared = inspect.signature(SharedArguments).parameters
    own = list(inspect.signature(verb, eval_str=True).parameters.values())[1:]

    @functools.wraps(verb)
    def command(**arguments: Any) -> None:
        verb(SharedArguments(**{name: arguments.pop(name) for name in shared}), **arguments)

    parameters = [*shared.values(), *own]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
