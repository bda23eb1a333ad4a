"""The Algorithm contract: what a plugin implements to run a Problem."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from plugdnn.extension.device import Device
from plugdnn.extension.options import Options
from plugdnn.operators.base import Problem
from plugdnn.tensors.arrays import Launch
from plugdnn.tensors.dtypes import DType
from plugdnn.tensors.layouts import Layout

# The kind of Problem that an algorithm takes, as in Algorithm[Convolution]. It may be left out.
if TYPE_CHECKING:
    import typing_extensions

    P = typing_extensions.TypeVar("P", bound=Problem, default=Any)
else:
    P = TypeVar("P", bound=Problem)


class Context(NamedTuple):
    device: Device
    options: Options


@dataclass(frozen=True)
class Native:
    """The form in which an algorithm wants its operands.

    The core objects on its behalf to any other, and generic.*.relayout converts to it.
    An operand without an entry in `layouts` has any strides, but no blocks and no nibbles.
    """

    layouts: Mapping[str, Layout | str] = field(default_factory=dict)  # dense in these
    dtypes: Mapping[str, str] = field(default_factory=dict)  # wider types, as {"x": "qint8"}
    alignment: int = 1  # of the operands in `layouts`, at most 16
    in_channels: int = 1  # multiples to which a convolution's channels are padded
    out_channels: int = 1


class Setup(NamedTuple, Generic[P]):
    """What a kernel is built from. Here the problem has its real scales and zero points."""

    problem: P
    variant: str
    context: Context
    constants: Mapping[str, int]  # the addresses of the constant operands, which hold their data


class JoinableLaunch:
    """A launch that a model may join with its neighbours of the same class, to save host time."""

    __slots__ = ()
    names: Sequence[str]  # of the pointers that it reads

    def __call__(self, pointers: Mapping[str, int], workspace: int, stream: int) -> object:
        raise NotImplementedError

    @staticmethod
    def join(launches: Sequence[Any], pointers: Sequence[int], workspaces: Sequence[int]) -> Launch:
        """One launch that makes these in turn. `pointers` has those that each names, in order.

        It is given no pointers or workspace itself. The caller keeps the launches alive.
        """
        raise NotImplementedError


class Bound(NamedTuple):
    launch: Launch
    workspace: int  # bytes


# rebind(batch, dtypes) binds a problem at another batch size, or at its own if that is None, and
# with these dtypes for some inputs. If it gives None, the problem is checked and bound in full.
Rebind = Callable[[int | None, Mapping[str, DType]], Bound | None]


class Kernel(ABC, Generic[P]):
    """An algorithm, compiled and packed for one problem. Many threads may use it at once."""

    # Constants of which it keeps a copy. The plan frees those, and leaves them out of `pointers`.
    packed: Collection[str] = ()

    @abstractmethod
    def bind(self, problem: P) -> Launch:
        """The function that runs this problem. The plan keeps it for later calls.

        The problem is never empty, and the algorithm has no objection to it. It may differ from
        the one built for in its batch size, in the strides and alignment of operands that are not
        constant, and in their scales and zero points, though not the weights': a zero point of 0
        may become any other.
        """

    def rebinder(self, problem: P) -> Rebind | None:
        """A quick way to bind problems that differ from this one only in batch size and scales.

        The algorithm is not asked about them, so it gives None where that would object. Both batch
        sizes are at least 2, and the strides stay the same. Each new dtype has the old one's form,
        and is that of a product's first factor, z or a post-op's operand.
        """
        return None

    def shortener(self, problem: P, axes: Mapping[str, int]) -> Callable[[int], Launch] | None:
        """A quick way to bind this problem with a shorter axis, if its algorithm `takes_any_sizes`.

        `axes` has that axis of each operand that has it. Its new length is at least 2, and the
        strides and the workspace stay the same.
        """
        return None


class Algorithm(ABC, Generic[P]):
    """One way to run one operator. Until `build`, it sees only the form of a problem."""

    name: str  # <plugin>.<operator>.<technique>
    summary = ""
    device: str | None = "cpu"  # a kind of device, or None for any
    priority = 50  # the reference has 0, general fallbacks about 20, and tuned kernels 50 and up
    reproducible = True
    exact = True
    # FP8 dtypes are quantised and have 8 bits, but hold no integers. The core objects to them on
    # behalf of any algorithm that does not set this.
    takes_float8 = False
    # The tuner passes over it, unless it ranks first or all others fail. If it is a kernel and not
    # a wrapper, a large problem also gets a PerformanceWarning.
    last_resort = False
    # Whether it reads dtypes with a group_size. If not, the core objects to them on its behalf.
    takes_group_scales = False
    # Whether it never objects to a size or a stride. Only for an operator that has `any_shape`.
    takes_any_sizes = False

    @property
    def operator(self) -> str:
        return self.name.split(".")[1]

    def unavailable(self) -> str | None:
        """Why this machine cannot run it. Must not load a GPU or framework library."""
        return None

    def native(self, problem: P, context: Context) -> Native | None:
        """The form that it needs, or None if it reads every layout, stride and alignment."""
        return Native()

    def preferred_layouts(
        self, problem: P, free: Collection[str], context: Context
    ) -> Mapping[str, Layout | str]:
        """Layouts for the operands in `free`, which were given as "any"."""
        native = self.native(problem, context)
        return native.layouts if native else {}

    def objections(self, problem: P, context: Context) -> Iterator[str]:
        """Every reason, beyond `native`, why it cannot run this problem, with the value seen."""
        yield from ()

    def rank(self, problem: P, context: Context) -> float:
        """How well it suits this problem, at most `priority`. Untuned, the highest is chosen."""
        return self.priority

    def variants(self, problem: P, context: Context) -> Iterable[str]:
        """Its tiles or engines for this problem, best guess first."""
        return ("",)

    def variant_objections(self, problem: P, variant: str, context: Context) -> Iterator[str]:
        """Why a variant that was named or stored cannot run this problem; for "", why none can."""
        offered = list(self.variants(problem, context))
        if variant not in offered:
            listed = ", ".join(filter(None, offered)) or "none"
            yield f"has no variant {variant!r} here; it offers {listed}"

    def workspace(self, problem: P, variant: str, context: Context) -> int:
        """Bytes of scratch memory for one run."""
        return 0

    def remark(self, problem: P, variant: str, context: Context) -> str:
        """What `explain` should add about how it would run this problem."""
        return ""

    def precompile(self, problem: P, variants: Sequence[str], context: Context) -> None:
        """The tuner is about to build all these variants: a chance to compile in parallel."""
        return

    @abstractmethod
    def build(self, setup: Setup[P]) -> Kernel[P]:
        """Compile and pack. The core synchronises the device before and after."""


class Wire(NamedTuple):
    """Where a stage's operand lies. A `source` that is not an operand names a scratch buffer."""

    source: str
    offset: int = 0


@dataclass(frozen=True)
class Stage:
    """One sub-problem of a Wrapper. An operand without a wire is the wrapper's of that name.

    A stage whose inputs are all constant runs once, when the plan is built.
    """

    key: str  # the same whatever the batch size and strides; stages that share one share a form
    problem: Problem
    wires: Mapping[str, Wire] = field(default_factory=dict)
    main: bool = False  # the wrapper ranks by what runs its main stages
    algo: str | None = None

    @property
    def is_constant(self) -> bool:
        return all(operand.constant for _, operand in self.problem.inputs)

    def wire(self, name: str) -> Wire:
        return self.wires.get(name) or Wire(name)


class Wrapper(Algorithm[P]):
    """An algorithm made of sub-problems, which are selected and tuned like any other."""

    device: str | None = None
    priority = 10
    # Whether it takes any batch size and scales, and hands them to its stages as they are.
    passes_batch = False

    def penalty(self, problem: P) -> float:
        """How far it ranks below its main stage."""
        return 5

    def distinct_stages(self, problem: P, variant: str, context: Context) -> Sequence[Stage]:
        """One stage for each key: enough for selection, where `stages` would be very many."""
        return self.stages(problem, variant, context)

    @abstractmethod
    def stages(self, problem: P, variant: str, context: Context) -> Sequence[Stage]:
        """The sub-problems, in order. Called with the problem's form, and with its real scales."""

    def build(self, setup: Setup[P]) -> Kernel[P]:
        raise TypeError(f"{self.name} is built from its stages")
