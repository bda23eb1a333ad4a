"""Finding the runs of graph nodes that one int8 kernel can compute."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

import plugdnn as dnn
from plugdnn.torch.training.operators import own_operators

aten = torch.ops.aten
_LAYERS = {
    **dict.fromkeys([aten.conv1d, aten.conv2d, aten.conv3d], "conv"),
    **dict.fromkeys(
        [aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d], "conv_transpose"
    ),
    aten.linear: "inner_product",
    **{getattr(own_operators, name): name for name in ("conv", "conv_transpose")},
    own_operators.linear: "inner_product",
}
_GEOMETRY = ("stride", "padding", "output_padding", "dilation", "groups")
_PLAIN_ACTIVATIONS = {
    getattr(aten, name): name
    for name in ("relu", "relu6", "hardswish", "hardsigmoid", "sigmoid", "tanh", "silu", "mish")
}


@dataclass(eq=False)
class Fusion:
    """A layer, with all that follows it up to the last of `nodes`. Weights are float64."""

    operator: str
    nodes: list[fx.Node]
    x: fx.Node
    weight: Tensor
    bias: Tensor
    keywords: dict[str, Any]
    z: fx.Node | None = None
    activation: dnn.Eltwise | None = None
    order: tuple[int, ...] = ()  # a permutation of the layer's axes, in which z has them too

    @property
    def last(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def channel_axis(self) -> int:
        own = len(shape_of(self.last)) - 1 if self.operator == "inner_product" else 1
        return self.order.index(own) if self.order else own

    def fold(self, gain: Tensor, shift: Tensor | float) -> None:
        """Take in `output * gain + shift`, with a value of each for each channel."""
        weight = self.weight
        if self.operator == "conv_transpose":
            groups = self.keywords["groups"]
            gain_by_weight = gain.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
        else:
            gain_by_weight = gain
        trailing = (1,) * (weight.dim() - gain_by_weight.dim())
        self.weight = weight * gain_by_weight.view(*gain_by_weight.shape, *trailing)
        self.bias = self.bias * gain + shift


def family(node: fx.Node) -> Any:
    """The ATen operator that a node calls, whichever its overload."""
    return getattr(node.target, "overloadpacket", None)


def arguments(node: Any) -> dict[str, Any]:
    """An ATen call's arguments by name and in order, with the defaults filled in."""
    schema = node.target._schema.arguments
    positional = {a.name: value for a, value in zip(schema, node.args, strict=False)}
    return {a.name: a.default_value for a in schema} | positional | dict(node.kwargs)


def plain(value: Any) -> Any:
    """With tuples for FX's own kind of list, which torch.compile cannot pass on."""
    return tuple(value) if isinstance(value, list) else value


def shape_of(node: fx.Node) -> list[str]:
    """As text, since comparing symbolic sizes would add guards."""
    value = node.meta.get("val")
    return [str(size) for size in value.shape] if isinstance(value, Tensor) else []


def readers(node: fx.Node) -> list[fx.Node]:
    """The users that need its values, and not just its shape."""
    return [user for user in node.users if family(user) != aten.sym_size]


def find_fusions(
    graph: fx.Graph, constants: Mapping[fx.Node, Any], kept: set[str]
) -> Iterator[Fusion]:
    """Of all layers but those inside the modules named in `kept`."""
    taken: set[fx.Node] = set()
    for node in graph.nodes:
        owners = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
        if (
            node not in constants
            and kept.isdisjoint(owners)
            and (fusion := _layer(node, constants))
        ):
            _extend(fusion, constants, taken)
            taken.update(fusion.nodes)
            yield fusion


def _layer(node: fx.Node, constants: Mapping[fx.Node, Any]) -> Fusion | None:
    if not (name := _LAYERS.get(family(node))):
        return None
    given = arguments(node)
    x, w, *_ = given.values()
    others = set(node.all_input_nodes) - {x, given.get("z")}
    if w not in constants or not all(other in constants for other in others):
        return None
    weight = constants[w]
    is_unbatched = name != "inner_product" and len(shape_of(x)) < weight.dim()
    if is_unbatched or weight.dim() < 2 or not weight.is_floating_point() or not weight.numel():
        return None
    keywords = {key: plain(given[key]) for key in _GEOMETRY if key in given}
    channels = weight.shape[1] * given["groups"] if name == "conv_transpose" else len(weight)
    bias = weight.new_zeros(channels) + constants.get(given["bias"], 0)
    fusion = Fusion(name, [node], x, weight.double(), bias.double(), keywords, given.get("z"))
    if given.get("activation"):
        fusion.activation = dnn.Eltwise(given["activation"], given["alpha"], given["beta"])
    if "w" in given and "padding" in given:  # plugdnn's own, with before and after in one list
        keywords["padding"] = tuple(zip(given["padding"][::2], given["padding"][1::2], strict=True))
    return fusion


def _extend(fusion: Fusion, constants: Mapping[fx.Node, Any], taken: set[fx.Node]) -> None:
    """Any number of scalings, shifts and permutations, then a residual, then an activation."""
    while len(users := list(fusion.last.users)) == 1 and (node := users[0]) not in taken:
        if fusion.activation:
            return
        if activation := _activation(node):
            fusion.activation = activation
            fusion.nodes.append(node)
        elif fusion.z:
            return
        elif nodes := _fold_batch_norm(fusion, node, constants):
            fusion.nodes += nodes
        elif (
            _take_permutation(fusion, node)
            or _fold_constant(fusion, node, constants)
            or _take_residual(fusion, node)
        ):
            fusion.nodes.append(node)
        else:
            return


def _activation(node: fx.Node) -> dnn.Eltwise | None:
    kind = family(node)
    if kind is None or len(node.all_input_nodes) != 1:
        return None
    _, *parameters = arguments(node).values()
    if kind in _PLAIN_ACTIVATIONS:
        return dnn.Eltwise(_PLAIN_ACTIVATIONS[kind])
    if kind in (aten.hardtanh, aten.clamp):
        return dnn.Eltwise("clip", *parameters)
    if kind == aten.leaky_relu:
        return dnn.Eltwise("leaky_relu", *parameters)
    if kind == aten.gelu:
        return dnn.Eltwise("gelu_tanh" if parameters == ["tanh"] else "gelu")
    if kind == aten.elu and parameters[1:] == [1, 1]:
        return dnn.Eltwise("elu", parameters[0])
    return None


def _fold_batch_norm(
    fusion: Fusion, node: fx.Node, constants: Mapping[fx.Node, Any]
) -> list[fx.Node]:
    if family(node) != aten._native_batch_norm_legit_no_training or fusion.channel_axis != 1:
        return []
    results = list(node.users)
    if [(r.target, r.args[1:]) for r in results] != [(operator.getitem, (0,))]:
        return []
    if not all(source in constants for source in node.all_input_nodes if source is not fusion.last):
        return []
    given = arguments(node)
    mean, variance = (constants[given[n]].double() for n in ("running_mean", "running_var"))
    gain = constants.get(given["weight"], 1) / (variance + given["eps"]).sqrt()
    fusion.fold(gain, constants.get(given["bias"], 0) - mean * gain)
    return [node, *results]


def _other_operand(fusion: Fusion, node: fx.Node) -> Any:
    """Of a plain sum or product that keeps the layer's shape and dtype."""
    if (
        node.target not in (aten.add.Tensor, aten.mul.Tensor)
        or arguments(node).get("alpha", 1) != 1
    ):
        return None
    others = [operand for operand in node.args[:2] if operand is not fusion.last]
    is_alike = node.meta["val"].dtype == fusion.last.meta["val"].dtype
    return others[0] if others and is_alike and shape_of(node) == shape_of(fusion.last) else None


def _fold_constant(fusion: Fusion, node: fx.Node, constants: Mapping[fx.Node, Any]) -> bool:
    """A scale or shift for each channel, such as ConvNeXt's layer scale or a frozen batch norm."""
    other = _other_operand(fusion, node)
    if not isinstance(other, int | float) and other not in constants:
        return False
    value = torch.as_tensor(constants.get(other, other), dtype=torch.float64).to(fusion.bias.device)
    axis = value.dim() - len(shape_of(node)) + fusion.channel_axis
    if value.numel() != (value.shape[axis] if axis >= 0 else 1) or not value.isfinite().all():
        return False
    vector = value.flatten().expand_as(fusion.bias).contiguous()
    if node.target == aten.mul.Tensor:
        fusion.fold(vector, 0)
    else:
        fusion.bias = fusion.bias + vector
    return True


def _take_permutation(fusion: Fusion, node: fx.Node) -> bool:
    """A linear layer on pixels is usually turned back to NCHW before its scale and residual."""
    axes = list(fusion.order or range(len(shape_of(node))))
    given: Any = node.args[1:]
    if node.target == aten.permute.default:
        axes = [axes[axis] for axis in given[0]]
    elif node.target == aten.transpose.int:
        axes[given[0]], axes[given[1]] = axes[given[1]], axes[given[0]]
    else:
        return False
    fusion.order = tuple(axes)
    return True


def _take_residual(fusion: Fusion, node: fx.Node) -> bool:
    other = _other_operand(fusion, node)
    if node.target != aten.add.Tensor or not isinstance(other, fx.Node):
        return False
    if shape_of(other) != shape_of(node) or other.meta["val"].dtype != node.meta["val"].dtype:
        return False
    fusion.z = other
    return True
