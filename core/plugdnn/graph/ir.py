"""The graph: immutable nodes, each of which is also its own result, and how to rewrite them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from numpy.typing import NDArray

from plugdnn import DType
from plugdnn.backend import Layout, Operand, cached_property, unpack
from plugdnn.graph.sizes import Shape, Size, product

MAX_NODES = 100_000
LEAVES = ("input", "constant", "sizes", "arange")
VIEWS = ("reshape", "permute", "slice", "broadcast", "reinterpret")
PRODUCTS = ("conv", "conv_transpose", "inner_product", "matmul")
CONVOLUTIONS = ("conv", "conv_transpose", "conv_pair", "conv_pool")
AUXILIARY = (
    "elementwise",
    "pool",
    "reduce",
    "resize",
    "normalize",
    "softmax",
    "attention",
    "gather",
)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A tensor, and how it is computed. Make one with `ops`, which works out its shape.

    A node that runs an operator has that operator's names for its inputs and attributes. Whatever
    it computes is rounded or quantised to `dtype`. `name` is the model's own name for the layer.
    """

    op: str
    inputs: Mapping[str, Node]
    attributes: Mapping[str, Any]
    shape: Shape
    dtype: DType
    name: str = ""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def x(self) -> Node:
        """The first input, whatever its name."""
        return next(iter(self.inputs.values()))

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def array(self) -> NDArray[Any]:
        """A constant as it is held: 4-bit values lie two to a byte along the last axis."""
        array: NDArray[Any] = self.attributes["data"]
        return array

    @property
    def data(self) -> NDArray[Any]:
        """A constant's stored values. They may be shared, and must not be changed."""
        if self.dtype.bits == 4 and self.rank:
            shape = cast(tuple[int, ...], self.shape)
            return unpack(self.array, Operand(shape, self.dtype, Layout.logical(self.rank)))
        return self.array

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def with_inputs(self, **changed: Node) -> Node:
        """With other inputs of the same shapes, or with more."""
        if all(self.inputs.get(name) is node for name, node in changed.items()):
            return self
        return replace(self, inputs={**self.inputs, **changed})

    def with_attributes(self, **changed: Any) -> Node:
        """With other attributes, which leave its shape as it is."""
        return replace(self, attributes={**self.attributes, **changed})

    def with_dtype(self, dtype: DType) -> Node:
        return self if dtype == self.dtype else replace(self, dtype=dtype)

    def __repr__(self) -> str:
        return f"<{self.op} {self.name!r}: {self.dtype} {self.shape}>"


class Requirement(NamedTuple):
    """The input sizes must make `margin` at least 0. If they do not, the error says `reason`."""

    margin: Size
    reason: str


@dataclass(frozen=True, eq=False)
class Graph:
    """The nodes that its outputs need.

    A foreign node, which its framework runs, may have results whose sizes depend on data. Those
    sizes are new symbols, and `size_sources` holds the results that give them, in order.
    """

    inputs: tuple[Node, ...]
    outputs: Mapping[str, Node]
    requirements: tuple[Requirement, ...] = ()
    size_sources: tuple[Node, ...] = ()

    @cached_property
    def nodes(self) -> list[Node]:
        """Each after its inputs."""
        return in_order([*self.inputs, *self.size_sources, *self.outputs.values()])

    @cached_property
    def users(self) -> Mapping[Node, list[Node]]:
        """The nodes that read each node, once for each time that they do."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for each in node.inputs.values():
                users[each].append(node)
        return users

    def use_counts(self) -> Counter[Node]:
        """Being an output counts as a use."""
        counts = Counter({node: len(users) for node, users in self.users.items()})
        counts.update([*self.size_sources, *self.outputs.values()])
        return counts


def in_order(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they need, each after its inputs. Depth is no limit."""
    done: dict[Node, None] = {}
    for root in roots:
        stack = [(root, iter(root.inputs.values()))]
        while stack:
            node, inputs = stack[-1]
            waiting = next((each for each in inputs if each not in done), None)
            if waiting is None:
                done[node] = None
                stack.pop()
            else:
                stack.append((waiting, iter(waiting.inputs.values())))
    return list(done)


def transform(graph: Graph, change: Callable[[Node, Node], Node]) -> Graph:
    """Rebuild a graph from its inputs on, or give the same graph if nothing changes.

    `change(old, node)` gets each node, and its copy that reads the new inputs. It gives the node
    to use in its place.
    """
    new: dict[Node, Node] = {}
    for old in graph.nodes:
        new[old] = change(old, old.with_inputs(**{k: new[v] for k, v in old.inputs.items()}))
    if all(node is old for old, node in new.items()):
        return graph
    return replace(
        graph,
        outputs={name: new[node] for name, node in graph.outputs.items()},
        size_sources=tuple(new[node] for node in graph.size_sources),
    )


# rule(node, is_only_use) gives a node of the same shape and dtype to take its place, or None.
# is_only_use(other) says whether just one node reads `other`. Nodes have no side effects, so a
# wrong answer could make work happen twice, but never change a result.
IsOnlyUse = Callable[[Node], bool]
Rule = Callable[[Node, IsOnlyUse], Node | None]


def rewrite(graph: Graph, *rules: Rule) -> Graph:
    """Apply to each node the first rule that matches it."""
    old_counts = graph.use_counts()
    counts: Counter[Node] = Counter()

    def is_only_use(node: Node) -> bool:
        return counts[node] <= 1

    def change(old: Node, node: Node) -> Node:
        matches = (rule(node, is_only_use) for rule in rules)
        result = next((match for match in matches if match is not None), node)
        counts[result] += old_counts[old] - (result in node.inputs.values() and counts[result] > 0)
        return result

    return transform(graph, change)
