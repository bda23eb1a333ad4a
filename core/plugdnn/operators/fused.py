"""What operators that sum products share: the bias, the fused tail, and the dtype rules."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plugdnn.errors import ArgumentError, DTypeError, LayoutError, ShapeError
from plugdnn.operators import arithmetic
from plugdnn.operators.accuracy import FLOAT8_TOLERANCE, TOLERANCES
from plugdnn.operators.base import Operator, Problem, batched, named, sample_scales
from plugdnn.operators.post_ops import Binary, Eltwise, PostOp, defined_steps
from plugdnn.tensors import dtypes
from plugdnn.tensors.dtypes import DType, Values
from plugdnn.tensors.operand import Operand


@dataclass(frozen=True, kw_only=True)
class Fused(Problem):
    """A sum of products, then bias, z and post_ops (the activation first among them).

    A bias has one axis if it is per channel. Any other bias, and each binary operand, has the
    output's rank, with size 1 where it broadcasts. z has the output's shape.
    """

    post_ops: tuple[PostOp, ...] = ()

    @property
    def defined_post_ops(self) -> tuple[PostOp, ...]:
        """The post_ops that give the defined bits. They depend on out's scale, so ask in `bind`.

        A GELU or SiLU may have become one of COARSE, such as "coarse_silu" or "medium_gelu".
        """
        return defined_steps(self.post_ops, self.out.dtype)

    @property
    def has_defined_epilogue(self) -> bool:
        """Whether equal sums give equal bits on every device."""
        is_approximate = self.out.dtype.is_float and any(s.is_transcendental for s in self.post_ops)
        return not (is_approximate or self.has_float8)

    @property
    def factor_dtype(self) -> DType:
        """The dtype in which x is multiplied."""
        return self.x.dtype

    @property
    def w(self) -> Operand:
        """The second factor, whatever its name."""
        return self.inputs[1][1]

    @property
    def bias(self) -> Operand | None:
        return self.operands.get("bias")

    @property
    def z(self) -> Operand | None:
        return self.operands.get("z")

    @property
    def channel_axis(self) -> int:
        """The output's axis that a per-channel bias or scale runs along."""
        return 1

    @property
    def out_channels(self) -> int:
        return self.out.shape[self.channel_axis] if self.out.rank else 1

    @property
    def terms(self) -> int:
        """Products in one sum."""
        return self.w.size // max(self.out_channels, 1)

    @property
    def operations(self) -> int:
        return 2 * self.out.size * self.terms

    @property
    def is_integer(self) -> bool:
        """Whether it accumulates in int32."""
        return self.factor_dtype.holds_integers

    @property
    def is_raw(self) -> bool:
        """Whether the output is the int32 accumulator itself, after ReLU if there is a post-op."""
        return not self.out.dtype.is_float and self.out.dtype.bits == 32

    @property
    def sum_scales(self) -> Values:
        """sx * sw for each output channel, in float32. Scales for groups are inside the sums."""
        if self.w.dtype.per_group:
            return self.per_channel(self.x.dtype.scale)
        return self.per_channel(self.factor_dtype.scale * self.w.dtype.scale)

    def per_channel(self, parameter: Any) -> Values:
        """A weight scale or zero point, as one value for each output channel."""
        channels, values = self.out_channels, np.asarray(parameter)
        # The weights of a transposed convolution have the channels of only one group.
        return values.repeat(channels) if values.size == 1 else np.resize(values, channels)

    def sum_dtype(self) -> DType:
        """The dtype that holds the accumulators with no loss."""
        if not self.is_integer:
            return dtypes.float64 if self.x.dtype.bits == 64 else dtypes.float32
        if not self.w.dtype.per_channel:
            scale = self.factor_dtype.scale * self.w.dtype.scale
            return replace(dtypes.qint32.unscaled, scale=scale)
        zeros = np.zeros(self.out_channels, np.int32)
        return replace(
            dtypes.qint32.unscaled, scale=self.sum_scales, zero_point=zeros, axis=self.channel_axis
        )


def default_output(x: Operand, w: Operand, shape: tuple[int, ...]) -> Operand:
    if x.dtype.is_float:
        return x.like(shape)
    quantised = x.dtype.is_quantised or w.dtype.is_quantised
    return x.like(shape, dtypes.float32 if quantised else dtypes.int32)


def fuse(
    factors: Mapping[str, Operand],
    out: Operand,
    channel_axis: int,
    bias: Operand | None,
    z: Operand | None = None,
    activation: Any = None,
    post_ops: object = None,
) -> dict[str, Any]:
    """The inputs, outputs and post_ops of a Fused problem."""
    operands = dict(factors)
    if bias is not None:
        operands["bias"] = _bias(bias, out, channel_axis)
    if z is not None:
        if z.shape != out.shape:
            raise ShapeError(
                f"z has shape {z.shape}, but the output has {out.shape}. A residual must match "
                'the output; to broadcast, use post_ops=[dnn.Binary("add", z)].'
            )
        operands["z"] = z.replace(batched=out.batched)
    if isinstance(activation, Binary | list | tuple):
        raise ArgumentError(
            "activation takes one name or Eltwise. Put the others in post_ops=[...]."
        )
    steps: list[PostOp] = []
    for item in [activation, *as_list(post_ops)]:
        if isinstance(item, Binary):
            name = binary_name(sum(step.operand is not None for step in steps))
            operands[name] = _broadcast(item.tensor, out, f"the tensor of Binary({item.name!r})")
            steps.append(item.step(name))
        elif item is not None:
            steps += (item if isinstance(item, Eltwise) else Eltwise(item)).steps()
    return {"inputs": named(**operands), "outputs": named(out=out), "post_ops": tuple(steps)}


def as_list(post_ops: object) -> list[Any]:
    return list(post_ops) if isinstance(post_ops, list | tuple) else [post_ops]


def binary_name(index: int) -> str:
    """The operand name of a tail's index-th Binary."""
    return f"binary{index}"


def _bias(bias: Operand, out: Operand, channel_axis: int) -> Operand:
    channels = out.shape[channel_axis] if out.rank else 1
    if bias.rank == 1 and bias.size == channels:
        return bias
    if bias.rank <= 1:
        raise ShapeError(
            f"the bias has {bias.size} values, but there are {channels} output channels. "
            f"Give it shape ({channels},), or the output's shape {out.shape}."
        )
    full = _broadcast(bias, out, "the bias")
    full = replace(full, dtype=full.dtype.along(channel_axis))
    if full.is_plain and full.size == channels == full.shape[channel_axis]:
        vector = full.viewed((channels,), (full.logical_strides[channel_axis],))
        return replace(vector, dtype=full.dtype.along(0), batched=False)
    return full


def _broadcast(operand: Operand, out: Operand, what: str) -> Operand:
    shape = (1,) * (out.rank - operand.rank) + operand.shape
    if len(shape) > out.rank or any(
        n not in (1, to) for n, to in zip(shape, out.shape, strict=True)
    ):
        example = (1, *out.shape[1:2], *(1,) * (out.rank - 2))
        raise ShapeError(
            f"{what} has shape {operand.shape}, which does not broadcast to the output's "
            f"{out.shape}. For one value per channel, reshape it to {example}."
        )
    if shape != operand.shape:
        if not operand.is_plain:
            raise LayoutError(f"{what} is blocked or 4-bit, so give it the output's rank: {shape}.")
        operand = operand.with_unit_axes(0, out.rank - operand.rank)
    return batched(operand) if out.batched and shape[0] != 1 else operand


class FusedOperator(Operator):
    inputs: tuple[str, ...] = ("x", "w", "bias", "z")
    constants: tuple[str, ...] = ("w", "bias")
    weights: tuple[str, ...] = ("w",)
    takes_half_weights = False  # float32 data with 16-bit float weights
    takes_group_scales = False  # float data with integer weights that have scales for groups

    @abstractmethod
    def sums(self, problem: Any, x: Values, w: Values) -> Values:
        """The sums of products of two float64 arrays."""

    def weight_channel_axis(self, problem: Any) -> int:
        """The weights' axis that may have a scale for each index."""
        return 0

    def output_dtype(self, problem: Fused, wanted: DType) -> DType:
        return wanted.along(problem.channel_axis)

    def validate(self, problem: Fused) -> None:
        self._validate_factors(problem)
        (w_name, w), out, bias = problem.inputs[1], problem.out.dtype, problem.bias
        if w.dtype.axis not in (None, axis := self.weight_channel_axis(problem)):
            raise DTypeError(
                f"{w_name} has scales along axis {w.dtype.axis}, but its output channels are "
                f"axis {axis}. Quantise it with axis={axis}."
            )
        for name, operand in problem.operands.items():
            holds_sums = name in ("bias", "out") and operand.dtype.name == "qint32"
            if holds_sums and problem.is_integer:
                _check_sum_scale(name, operand.dtype, problem)
            elif operand.dtype.per_channel and name != w_name:
                raise DTypeError(
                    f"{name} has a scale per channel, which only weights may have. Give it one."
                )
        if bias and not bias.dtype.is_float:
            if not problem.is_integer:
                raise DTypeError(
                    f"the bias is {bias.dtype.name}, but the data is float. Use a float bias of "
                    "16 or 32 bits."
                )
            if bias.dtype.is_quantised and bias.dtype.bits != 32:
                raise DTypeError(
                    f"the bias is {bias.dtype.name}. Use int32, qint32 or a float type."
                )
        if problem.is_raw:
            extras = problem.z or (bias and bias.dtype.is_float)
            if not problem.is_integer or extras or not all(s.is_relu for s in problem.post_ops):
                raise DTypeError(
                    f"a {out.name} output is the integer sum itself, so it takes only integer "
                    "inputs, an integer bias and ReLU. Set out_dtype to a float or 8-bit type."
                )

    def _validate_factors(self, problem: Fused) -> None:
        (x_name, x), (w_name, w) = ((name, operand.dtype) for name, operand in problem.inputs[:2])
        if w.per_group:
            if not self.takes_group_scales or not x.is_float:
                raise DTypeError(
                    f"{w_name} has scales for groups, which need inner_product and float data; "
                    f"got {self.name} with {x_name} in {x.name}. Convert one with "
                    "dnn.relayout(..., dtype=...)."
                )
        elif x.is_float or w.is_float:
            halves = self.takes_half_weights and x.name == "float32" and w.is_float and w.bits == 16
            if x != w and not halves:
                may_group = self.takes_group_scales and w.is_quantised and not w.is_float8
                cure = " Integer weights with a group_size take float data." * may_group
                raise DTypeError(
                    f"{x_name} is {x.name} but {w_name} is {w.name}. Both must be one float type, "
                    "both FP8 or both integers: convert one with dnn.relayout(..., dtype=...)."
                    + cure
                )
        elif x.is_float8 != w.is_float8:
            raise DTypeError(
                f"{x_name} is {x.name} but {w_name} is {w.name}. FP8 multiplies only FP8: "
                "convert one with dnn.relayout(..., dtype=...)."
            )
        elif max(x.bits, w.bits) > 8:
            raise DTypeError(
                f"{x_name} is {x.name} and {w_name} is {w.name}, but integer factors have at most "
                "8 bits. Convert them with dnn.relayout(..., dtype=...)."
            )

    def reference(self, problem: Fused, values: Mapping[str, Values]) -> Mapping[str, Values]:
        x, w = (_factor(values[name], o.dtype) for name, o in problem.inputs[:2])
        return {"out": apply_tail(problem, self.sums(problem, x, w), values)}

    def with_sample_scales(self, problem: Fused, rng: np.random.Generator) -> Problem:
        sampled = problem.map(lambda o: sample_scales(o, rng, 4 / 2**o.dtype.bits))
        x, w = sampled.inputs[0][0], sampled.inputs[1][0]
        # Sums of about unit size, so that outputs neither vanish nor all saturate.
        small = sample_scales(
            problem.w, rng, 4 / 2**problem.w.dtype.bits / math.sqrt(problem.terms)
        )
        sampled = sampled.with_operands(**{x: sampled.x, w: small})
        sums = sampled.sum_dtype()
        return sampled.with_operands(
            **{
                name: replace(operand, dtype=sums.along(0) if operand.rank == 1 else sums)
                for name, operand in sampled.operands.items()
                if name in ("bias", "out") and operand.dtype.name == "qint32"
            }
        )

    def allowed_levels(self, problem: Fused) -> int:
        return int(not (problem.is_integer and problem.has_defined_epilogue))

    def allowed_error(self, problem: Fused) -> float:
        if problem.has_group_scales:  # The weights may be rounded to the data's type.
            return TOLERANCES[problem.x.dtype.name]
        return FLOAT8_TOLERANCE * problem.x.dtype.is_float8


def _factor(values: Values, dtype: DType) -> Values:
    if dtype.per_group:
        return arithmetic.dequantise(values, dtype, np.float64)
    return arithmetic.centred(values, dtype)


def apply_tail(problem: Fused, sums: Values, values: Mapping[str, Values]) -> Values:
    rank = problem.out.rank
    along_channels = [-1 if axis == problem.channel_axis else 1 for axis in range(rank)]
    if problem.bias and problem.bias.rank == 1:
        values = {**values, "bias": values["bias"].reshape(along_channels)}
    scales = problem.sum_scales.reshape(along_channels)
    types = {name: operand.dtype for name, operand in problem.operands.items()}
    return arithmetic.epilogue(sums, scales, problem.post_ops, values, types, problem.is_integer)


def _check_sum_scale(name: str, dtype: DType, problem: Fused) -> None:
    wanted, given = problem.sum_scales, problem.per_channel(dtype.scale)
    # A product that was rounded once, from float64, may be a few units in the last place away.
    wrong = ~np.isclose(given, wanted, rtol=5e-7, atol=0)
    if wrong.any():
        raise DTypeError(
            f"a qint32 {name} must have the scale sx * sw = {wanted[wrong][0]:.8g}; got "
            f"{given[wrong][0]:.8g}. Quantise it with that scale, or use a float type."
        )
    if dtype.has_zero_point:
        raise DTypeError(f"a qint32 {name} must have zero point 0; got {dtype.zero_point}.")


def check_gradient_dtypes(problem: Problem) -> None:
    found = {name: operand.dtype for name, operand in problem.operands.items()}
    first, second = (operand.dtype for _, operand in problem.inputs)
    if first != second or not all(dtype.is_float for dtype in found.values()):
        listed = ", ".join(f"{name} is {dtype.name}" for name, dtype in found.items())
        raise DTypeError(
            f"{problem.operator} takes two inputs of one float type, and gives floats; {listed}. "
            "Convert them with dnn.relayout(..., dtype=...)."
        )
