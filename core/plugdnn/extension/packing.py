"""A kernel that reads its weights in a form of its own."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from plugdnn.extension.algorithm import Kernel, P, Setup
from plugdnn.extension.device import Buffer
from plugdnn.operators.base import Problem
from plugdnn.tensors.arrays import Launch


class PackingKernel(Kernel[P]):
    """Packs constant weights once, and others into the start of the workspace on each run.

    The weights are the problem's second input. `nbytes` is their packed size, or 0 if the kernel
    reads them as they lie. A subclass calls `__init__` last, since that may call `packers`.
    """

    packs_itself = False  # whether `launches` pack weights that are not constant, as they go

    def __init__(self, setup: Setup[P], nbytes: int) -> None:
        name, problem = setup.problem.inputs[1][0], setup.problem
        self.weights: Buffer | None = None
        if nbytes and name in setup.constants:
            self.weights, self.packed = setup.context.device.allocate(nbytes), (name,)
            # Zeros in the gaps make equal weights equal bytes, so that plans can share them.
            setup.context.device.zero(self.weights)
            pointers = dict.fromkeys(problem.operands, 0) | dict(setup.constants)
            in_sequence(self.packers(problem))(pointers, self.weights.address, 0)

    @abstractmethod
    def packers(self, problem: P) -> Sequence[Launch]:
        """Launches that write the packed weights into the workspace that they are given."""

    @abstractmethod
    def launches(self, problem: P, weights: int) -> Sequence[Launch]:
        """The work itself. `weights` is the address of those that were packed once, or else 0."""

    def bind(self, problem: P) -> Launch:
        if self.weights is not None:
            return in_sequence(self.launches(problem, self.weights.address))
        packers = () if self.packs_itself else self.packers(problem)
        return in_sequence([*packers, *self.launches(problem, 0)])


def packing_workspace(problem: Problem, nbytes: int) -> int:
    """The workspace that a PackingKernel needs for weights of this packed size."""
    return 0 if problem.inputs[1][1].constant else nbytes


def in_sequence(launches: Sequence[Launch]) -> Launch:
    """One launch that makes these in turn, with the same pointers, workspace and stream."""
    if len(launches) == 1:
        return launches[0]

    def launch(pointers: Mapping[str, int], workspace: int, stream: int) -> None:
        for each in launches:
            each(pointers, workspace, stream)

    return launch
