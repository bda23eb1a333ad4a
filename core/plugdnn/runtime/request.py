"""A call's arguments, checked and sorted into tensors, parameters and options."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Any

from plugdnn.errors import ArgumentError, DeviceError, DTypeError, LayoutError, ShapeError
from plugdnn.extension.algorithm import Context
from plugdnn.extension.device import Device
from plugdnn.extension.lookup import get_device, get_operator
from plugdnn.extension.options import OPTION_NAMES, current_options
from plugdnn.operators.base import Operator, Problem
from plugdnn.operators.fused import as_list, binary_name
from plugdnn.operators.post_ops import Binary
from plugdnn.tensors.arrays import find_library, library_of
from plugdnn.tensors.dtypes import DType, as_dtype
from plugdnn.tensors.layouts import Layout, as_layout
from plugdnn.tensors.operand import ALIGNMENT, Operand
from plugdnn.tensors.tensor import Spec, Tensor, as_tensor, fit_dtype, operand_of

OUTPUT_KEYWORDS = ("out", "out_dtype", "out_layout", "workspace")


@cache
def signature_of(operator: Operator) -> inspect.Signature:
    return inspect.signature(operator.describe)


@cache
def variadic_name(operator: Operator) -> str | None:
    """The parameter that collects the tensors of an operator that takes any number."""
    parameters = signature_of(operator).parameters.values()
    return next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)


def positional_names(operator: Operator) -> Iterable[str]:
    return operator.inputs if variadic_name(operator) else signature_of(operator).parameters


def described(
    operator: Operator, inputs: Mapping[str, Operand], parameters: Mapping[str, Any]
) -> Problem:
    if variadic_name(operator):
        others = {name: value for name, value in parameters.items() if name not in inputs}
        return operator.describe(*inputs.values(), **others)
    return operator.describe(**{**parameters, **inputs})


@dataclass(frozen=True)
class Request:
    operator: Operator
    parameters: Mapping[str, Any]  # for `describe`; its tensors are put in by `problem`
    tensors: Mapping[str, Any]  # as they were given, by operand name, "out" among them
    out_dtype: DType | None
    out_layout: str | None
    context: Context

    @property
    def first(self) -> str:
        return self.operator.inputs[0]

    def without_tensors(self) -> Request:
        """To keep: it shares nothing that the caller might change or want freed."""
        parameters = {n: value for n, value in self.parameters.items() if n not in self.tensors}
        if parameters.get("post_ops") is not None:
            parameters["post_ops"] = [
                Binary(item.name, None) if isinstance(item, Binary) else item
                for item in parameters["post_ops"]
            ]
        return replace(self, parameters=deepcopy(parameters), tensors={})

    def within(self, workspace: Any) -> Request:
        """With a workspace limit that this array, if there is one, is large enough for."""
        if workspace is None:
            return self
        device, options = self.context
        room = workspace_operand(workspace, device, self.first).nbytes
        limit = room if options.workspace_limit is None else min(room, options.workspace_limit)
        return replace(self, context=Context(device, replace(options, workspace_limit=limit)))

    def operands(self, tensors: Mapping[str, Any]) -> dict[str, Operand]:
        """Checked descriptions of tensors for this call."""
        found = {}
        for name, value in tensors.items():
            # A bare `out` holds whatever dtype was asked for, and so does z when it is that array.
            is_out = value is tensors.get("out") and not isinstance(value, Tensor | Spec)
            found[name] = checked_operand(value, name, self.context.device, self.first)
            if (
                is_out
                and self.out_dtype
                and self.out_dtype.storage == found[name].dtype.storage
                and self.out_dtype.bits >= 8
            ):
                found[name] = replace(found[name], dtype=self.out_dtype)
        return found

    def problem(self, operands: Mapping[str, Operand]) -> Problem:
        """The valid problem that these operands pose."""
        operator, parameters = self.operator, dict(self.parameters)
        inputs = {name: operands[name] for name in operator.inputs if name in operands}
        if parameters.get("post_ops") is not None:
            names = map(binary_name, range(len(operands)))
            parameters["post_ops"] = [
                Binary(item.name, operands[next(names)]) if isinstance(item, Binary) else item
                for item in parameters["post_ops"]
            ]
        _check_no_indices(operator, operands, self.out_dtype)
        problem = described(operator, inputs, parameters)
        if problem.device != self.context.device.name:
            problem = problem.replace(device=self.context.device.name)
        changed = self._outputs(problem, operands.get("out"))
        for name, operand in (dict(problem.operands) | changed).items():
            if (layout := operand.layout.lettered(name in operator.weights)) is not operand.layout:
                changed[name] = operand.replace(layout=layout)
        problem = problem.with_operands(**changed)
        operator.validate(problem)
        return problem

    def _outputs(self, problem: Problem, given: Operand | None) -> dict[str, Operand]:
        out = problem.out
        if given and given.shape != out.shape:
            raise ShapeError(
                f"out has shape {given.shape}, but the result has {out.shape}. A bare array is in "
                "logical order; to name its axes, pass dnn.Tensor(out, layout)."
            )
        asked = self.out_dtype or (given.dtype if given else out.dtype)
        dtype = fit_dtype(self.operator.output_dtype(problem, asked), out.shape)
        layout = out.layout if self.out_layout is None else as_layout(self.out_layout, out.rank)
        if given:
            if self.operator.output_dtype(problem, given.dtype).along(dtype.axis or 0) != dtype:
                raise DTypeError(
                    f"out is {given.dtype}, but the result is {dtype}. Make them agree; a plan's "
                    "output keeps the dtype and scale that it was planned with."
                )
            if self.out_layout is not None and given.dense().relabelled(layout) != given.dense(
                layout
            ):
                raise LayoutError(
                    f"out lies in {given.layout}, but {layout} was asked for. Make them agree."
                )
            _check_writable_once(given)
            out = given.replace(dtype=dtype, batched=out.batched)
        else:
            groups = problem.weight_groups if layout.grouped else 1
            if groups is None:
                raise LayoutError(
                    f"layout {layout} splits the output channels. Say how, with groups=."
                )
            layout.axis_sizes(out.shape, groups)
            out = out.replace(dtype=dtype, layout=layout, groups=groups)
        others = {
            n: replace(o, dtype=dtype)
            for n, o in problem.outputs[1:]
            if o.dtype == problem.out.dtype and self.operator.outputs_share_dtype
        }
        return {"out": out, **others}


def checked_operand(value: Any, name: str, device: Device, first: str) -> Operand:
    """The Operand of an array, Tensor or Spec, which must be on this device."""
    if isinstance(value, Spec):
        layout = (
            value.layout if isinstance(value.layout, Layout) else Layout.logical(len(value.shape))
        )
        operand, where = Operand(value.shape, value.dtype, layout), value.device
    else:
        tensor = as_tensor(value, name)
        library_of(tensor.array).check_usable(tensor.array, name)
        operand, where = operand_of(tensor), tensor.device
    if where not in (device.name, device.kind):
        anchor = "the plan" if name == first else first
        raise DeviceError(
            f"{name} is on {where}, but {anchor} is on {device}. plugdnn moves no data unasked: "
            f'use dnn.Tensor({name}).to("{device}"), or your array library\'s own way.'
        )
    return operand


def _check_no_indices(
    operator: Operator, operands: Mapping[str, Operand], out_dtype: DType | None
) -> None:
    if operator.takes_indices:
        return
    dtypes = {name: operand.dtype for name, operand in operands.items()} | {"out_dtype": out_dtype}
    for name, dtype in dtypes.items():
        if dtype is not None and dtype.name in ("int64", "bool"):
            raise DTypeError(
                f"{name}: {dtype} is not a supported dtype. Convert it to a float type, or for "
                f"an integer {operator.name} to int8, uint8 or int32."
            )


def workspace_operand(workspace: Any, device: Device, first: str) -> Operand:
    operand = checked_operand(workspace, "workspace", device, first)
    if operand.strides is not None or (operand.size and operand.alignment < ALIGNMENT):
        raise LayoutError(
            f"the workspace must be contiguous and aligned to {ALIGNMENT} bytes; got {operand}. "
            "Pass a freshly allocated array."
        )
    return operand


def _check_writable_once(out: Operand) -> None:
    if out.strides is None:
        return
    reach = out.itemsize
    for stride, size in sorted(zip(map(abs, out.array_strides), out.array_shape, strict=True)):
        if size > 1 and stride < reach and out.size:
            raise LayoutError(
                f"out's elements overlap one another (strides {out.array_strides} for shape "
                f"{out.array_shape}). Pass an array that is not broadcast."
            )
        reach += stride * (size - 1)


def _usage(signature: inspect.Signature) -> str:
    own = signature.parameters
    by_name = [name for name, parameter in own.items() if parameter.kind is parameter.KEYWORD_ONLY]
    positional = ", ".join(name for name in own if name not in by_name)
    keywords = ", ".join([*by_name, *OUTPUT_KEYWORDS, *OPTION_NAMES])
    return f"It takes {positional} and, only by keyword, {keywords}."


def parse_call(operator: Operator, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Request:
    kwargs = dict(keywords)
    changes = {name: kwargs.pop(name) for name in OPTION_NAMES if name in kwargs}
    options = current_options.get().updated(changes).resolved()
    output = {name: kwargs.pop(name, None) for name in OUTPUT_KEYWORDS}
    signature = signature_of(operator)
    if variadic_name(operator):  # Its tensors may come by name too, as they do to a plan.
        args += tuple(map(kwargs.pop, takewhile(kwargs.__contains__, operator.inputs[len(args) :])))
    try:
        parameters = dict(signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise ArgumentError(f"{operator.name}(): {error}. {_usage(signature)}") from None
    for alias, name in operator.aliases.items():
        if (value := parameters.pop(alias, None)) is not None:
            if output[name] is not None:
                raise ArgumentError(f"{alias} and {name} are the same argument. Give only one.")
            output[name] = value

    if variadic := variadic_name(operator):
        given = parameters.pop(variadic, ())
        if not 1 <= len(given) <= len(operator.inputs):
            raise ArgumentError(
                f"{operator.name} takes from 1 to {len(operator.inputs)} tensors; got {len(given)}."
            )
        required = list(operator.inputs[: len(given)])
        parameters |= zip(required, given, strict=True)
    else:
        required = [n for n in operator.inputs if signature.parameters[n].default is not None]
    tensors = dict.fromkeys(required)
    tensors |= {n: parameters[n] for n in operator.inputs if parameters.get(n) is not None}
    if parameters.get("post_ops") is not None:
        parameters["post_ops"] = items = as_list(parameters["post_ops"])
        binaries = (item.tensor for item in items if isinstance(item, Binary))
        tensors |= {binary_name(index): tensor for index, tensor in enumerate(binaries)}
    if output["out"] is not None:
        tensors["out"] = output["out"]
    first_name = operator.inputs[0]
    first = tensors[first_name]
    device = get_device((first if isinstance(first, Spec) else as_tensor(first, first_name)).device)
    for name in operator.templates:
        value = parameters[name]
        library = find_library(value)
        if isinstance(value, Tensor | Spec) or (library and len(library.facts(value).shape) > 1):
            value = value.detach() if hasattr(value, "detach") else value
            parameters[name] = checked_operand(value, name, device, first_name)

    out_dtype = None if output["out_dtype"] is None else as_dtype(output["out_dtype"])
    out_layout = output["out_layout"]
    if isinstance(out_layout, str) and out_layout.strip().lower() == "any":
        out_layout = None
    return Request(operator, parameters, tensors, out_dtype, out_layout, Context(device, options))


def pose(operator: str, /, *args: Any, **kwargs: Any) -> tuple[Problem, Context]:
    """The problem that a plain call poses. It takes Specs too, in which "any" is logical order."""
    request = parse_call(get_operator(operator), args, kwargs)
    return request.problem(request.operands(request.tensors)), request.context
