"""From a Request to a built Step: select or tune, copy the constants, build."""

from __future__ import annotations

from plugdnn.errors import DeviceError
from plugdnn.extension.algorithm import Context
from plugdnn.extension.device import Buffer, Device
from plugdnn.forking import delaying_fork
from plugdnn.operators.base import Problem
from plugdnn.operators.relayout import conversion
from plugdnn.runtime.request import Request
from plugdnn.runtime.steps import Step, run_once
from plugdnn.selection.fallback_warning import warn_if_slow
from plugdnn.selection.selector import Selector, nonempty
from plugdnn.tensors.arrays import active_libraries
from plugdnn.tensors.tensor import metadata_key
from plugdnn.tuning.stored_choices import TunedSelector


def selector_for(context: Context) -> Selector:
    """Chooses by a stored tuning result, or else by rank; with strategy="profile", by measuring."""
    if context.options.strategy != "profile":
        return TunedSelector(context)
    with delaying_fork():
        from plugdnn.tuning.tuner import Tuner

    return Tuner(context, Step)


@delaying_fork()
def build(request: Request, problem: Problem) -> tuple[Step, dict[str, Buffer]]:
    """The step that runs a problem, and the copies of its constants that the step still reads."""
    context, device = request.context, request.context.device
    selector = selector_for(context)
    problem = nonempty(problem)
    choice = selector.require(query := selector.query(problem))
    warn_if_slow(choice, query, selector)
    device.synchronize()
    constants = {
        name: _private_copy(request, name, operand.nbytes)
        for name, operand in problem.inputs
        if operand.constant
    }
    device.synchronize()
    step = Step(
        choice, problem, {name: buffer.address for name, buffer in constants.items()}, context
    )
    device.synchronize()
    return step, {name: buffer for name, buffer in constants.items() if name not in step.packed}


def refuse_during_capture(device: Device) -> None:
    libraries = {device.library, *active_libraries(device.name)}
    if any(device.is_capturing(library.stream(device.name)()) for library in libraries):
        raise DeviceError(
            "planning may synchronise the device, so it cannot happen while a graph is being "
            "captured. Make the plan, or the same call once, before the capture begins."
        )


def _private_copy(request: Request, name: str, nbytes: int) -> Buffer:
    device, value = request.context.device, request.tensors[name]
    source, address = request.operands({name: value})[name], metadata_key(value, name)[1]
    buffer = device.allocate(nbytes)
    if source.strides is None:
        device.copy(buffer.address, address, source.nbytes)
    else:
        copy = conversion(source, source.dense(), device.name)
        run_once(copy, {"x": address, "out": buffer.address}, request.context)
    return buffer
