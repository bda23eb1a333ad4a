"""The form in which the generator's kernels want a problem's operands."""

from __future__ import annotations

import math

from plugdnn.backend import Layout, Native, Operand
from plugdnn_cuda.igemm.descriptors.config import PATCH_WIDTH
from plugdnn_cuda.igemm.gemm import CHUNK_BYTES, Gemm, has_narrow_images, has_vectors, is_loadable
from plugdnn_cuda.igemm.schedule import patch_shape
from plugdnn_cuda.runtime.device import Hardware

SMALLEST_PATCH = 64, 32  # pixels and output channels: the catalogue always has such a kernel
_MOST_PATCH_BYTES, _FEWEST_PATCH_OUTPUTS = 64 << 10, 8
_MOST_RAGGED_USES = 256  # of each input. With more, wgmma's speed repays a padded copy.
_WORTH_TRANSPOSING = 1 << 14  # outputs of one image


def wants_patch(gemm: Gemm, hardware: Hardware) -> bool:
    """Whether x has so few channels that a K tile for each tap would be mostly zeros."""
    if gemm.prop == "bwd_w" or gemm.window.groups > 1 or gemm.x.dtype.bits < 8:
        return False
    if 4 * gemm.pixel_words > CHUNK_BYTES or math.prod(gemm.x.shape[2:]) >= 1 << 27:
        return False
    # TMA loads each such pixel once, and is faster than a patch though it pads them.
    is_chunk = gemm.inputs >= 8 and gemm.inputs * gemm.x.itemsize == CHUNK_BYTES
    if is_chunk and all(axis.stride == 1 or axis.taps == 1 for axis in gemm.passes[0].axes):
        return False
    if math.prod(gemm.y.shape[2:]) < _FEWEST_PATCH_OUTPUTS:  # A patch lies within one image.
        return False
    pixels, outputs = SMALLEST_PATCH
    words = max(
        math.prod(patch_shape(pixels, PATCH_WIDTH, which)[1]) + (outputs + 1) * which.taps
        for which in gemm.passes
    )
    return 4 * gemm.pixel_words * words <= min(_MOST_PATCH_BYTES, hardware.shared_bytes * 2 // 3)


def patch_tag(x: Operand) -> str:
    """How a patch loads x: by words, by groups of pixels that fill words, or by elements."""
    if not x.is_plain or x.itemsize >= 4:
        return "any"
    if has_vectors(x, 4) and x.shape[1] * x.itemsize % 4 == 0:
        return "axb4"
    image, channel, *outer, pixel = x.logical_strides
    is_dense = (x.shape[1], channel, pixel) == (3, x.itemsize, 3 * x.itemsize)
    has_words = math.gcd(x.alignment, image, *outer, x.shape[-1] * pixel) % 4 == 0
    if x.shape[1] == pixel == 1 and has_words:
        return "grey"
    return "rgb" if is_dense and has_words else "any"


def ragged_alignment(x: Operand) -> int:
    """The bytes, short of a whole chunk, to which both ends of each pixel are aligned."""
    image, _, *space = x.logical_strides
    return math.gcd(x.alignment, image, *space, x.shape[1] * x.itemsize, CHUNK_BYTES // 2)


def reads_ragged_pixels(gemm: Gemm) -> bool:
    """Whether channels that are no whole chunks are read as they lie, which TMA cannot do.

    That is where groups rule out a padded copy, or where one would be much of the layer's work.
    """
    x = gemm.x
    if gemm.prop == "bwd_w" or gemm.inputs * x.itemsize % CHUNK_BYTES == 0:
        return False
    if not (x.is_plain and x.is_element_aligned and has_vectors(x, 1)):
        return False
    if gemm.window.groups > 1:
        return gemm.group_inputs > 1 or gemm.group_outputs > 1
    uses = math.prod(gemm.window.kernel) * gemm.outputs
    has_long_pieces = gemm.inputs * x.itemsize % 8 == 0
    return uses <= _MOST_RAGGED_USES and (has_long_pieces or uses <= 4 * gemm.inputs)


def native_form(gemm: Gemm, hardware: Hardware) -> Native:
    operands, last = gemm.problem.operands, Layout.channels_last(gemm.x.rank)
    layouts, wider = _form_of_nibbles(gemm, hardware)
    in_channels = out_channels = 1
    if wants_patch(gemm, hardware):
        layouts |= {} if gemm.x.is_plain and has_narrow_images(gemm.x) else {"x": last}
    elif "x" in wider or not (is_loadable(gemm.x) or reads_ragged_pixels(gemm)):
        layouts["x"], in_channels = last, CHUNK_BYTES // gemm.x.itemsize
        if gemm.prop != "bwd_w" and not gemm.problem.padded_channels(in_channels, 1):
            in_channels = 1
    if gemm.prop != "bwd_w":
        # Where there is converting to do anyway, a transpose beats storing channels one by one.
        converts = "x" in layouts and math.prod(gemm.y.shape[1:]) >= _WORTH_TRANSPOSING
        for name in {"out", "z"} & set(operands):
            operand = operands[name]
            if not operand.is_plain or (converts and not has_vectors(operand, operand.itemsize)):
                layouts[name] = last
    elif not is_loadable(gemm.y):
        layouts["dy"], out_channels = last, CHUNK_BYTES // gemm.y.itemsize
    return Native(layouts, wider, CHUNK_BYTES, in_channels, out_channels)


def _form_of_nibbles(gemm: Gemm, hardware: Hardware) -> tuple[dict[str, Layout], dict[str, str]]:
    """The layouts of the 4-bit operands that stay packed, and the wider dtypes of the others."""
    operands, last = gemm.problem.operands, Layout.channels_last(gemm.x.rank)
    layouts, wider = {}, {}
    for name, operand in operands.items():
        if operand.dtype.bits > 4:
            continue
        if name == "w":
            plain = Layout(operand.layout.order)
            layouts[name] = Layout.logical(operand.rank) if operand.layout.grouped else plain
        elif _takes_nibbles(name, operand, gemm, hardware):
            layouts[name] = last
        else:
            wider[name] = operand.dtype.name.replace("4", "8")
    if {"out", "z"} & set(layouts):  # Nibbles are stored as vectors, and so then is their partner.
        layouts |= dict.fromkeys({"out", "z"} & set(operands), last)
    return layouts, wider


def _takes_nibbles(name: str, operand: Operand, gemm: Gemm, hardware: Hardware) -> bool:
    if gemm.prop != "fwd" or not gemm.x.dtype.holds_integers:
        return False
    if operand.rank < 3 or operand.shape[1] % 32 or name.startswith("binary"):
        return False
    if name != "x":
        return gemm.y.itemsize <= 2 and not wants_patch(gemm, hardware)
    weights = gemm.problem.operands["w"].dtype
    return (
        hardware.is_hopper
        and gemm.passes[0].suits_tma(halo=False)
        and not (weights.bits == 8 and weights.has_zero_point)
    )
