"""The sums of a convolution and of its gradients, in NumPy.

Each is one matrix product for each tap or, where those are fewer, for each output position.
Data is held as (G, N, space..., C / G), and weights as (G, OC / G, taps..., C / G).
"""

import math

import numpy as np

from plugdnn.operators.window import Sizes, Window
from plugdnn.tensors.dtypes import Values


def forward(x: Values, w: Values, window: Window, shape: Sizes) -> Values:
    source, filters, sums = _data(x, window), _weights(w, window), _data(np.zeros(shape), window)
    if _has_few_outputs(window, shape):
        for position, inputs, taps in window.positions(x.shape[2:], shape[2:]):
            sums[:, :, *position] = _flat(source[:, :, *inputs]) @ _flat(filters[:, :, *taps]).mT
    else:
        for tap, inputs, outputs in window.taps(x.shape[2:], shape[2:]):
            _add(sums[:, :, *outputs], _rows(source[:, :, *inputs]), filters[:, :, *tap].mT)
    return np.moveaxis(sums, (0, -1), (1, 2)).reshape(shape)


def transposed(dy: Values, w: Values, window: Window, shape: Sizes) -> Values:
    source, filters, sums = _data(dy, window), _weights(w, window), _data(np.zeros(shape), window)
    if _has_few_outputs(window, dy.shape):
        for position, inputs, taps in window.positions(shape[2:], dy.shape[2:]):
            _add(sums[:, :, *inputs], source[:, :, *position], _flat(filters[:, :, *taps]))
    else:
        for tap, inputs, outputs in window.taps(shape[2:], dy.shape[2:]):
            _add(sums[:, :, *inputs], _rows(source[:, :, *outputs]), filters[:, :, *tap])
    return np.moveaxis(sums, (0, -1), (1, 2)).reshape(shape)


def weight_gradient(x: Values, dy: Values, window: Window, shape: Sizes) -> Values:
    source, gradient, dw = _data(x, window), _data(dy, window), np.zeros(shape)
    sums = _weights(dw, window)  # a view
    if _has_few_outputs(window, dy.shape):
        for position, inputs, taps in window.positions(x.shape[2:], dy.shape[2:]):
            _add(sums[:, :, *taps], gradient[:, :, *position].mT, _flat(source[:, :, *inputs]))
    else:
        for tap, inputs, outputs in window.taps(x.shape[2:], dy.shape[2:]):
            sums[:, :, *tap] = _rows(gradient[:, :, *outputs]).mT @ _rows(source[:, :, *inputs])
    return dw


def _has_few_outputs(window: Window, shape: Sizes) -> bool:
    return math.prod(shape[2:]) < math.prod(window.kernel)


def _data(values: Values, window: Window) -> Values:
    batch, channels, *space = values.shape
    split = values.reshape(batch, window.groups, channels // window.groups, *space)
    return np.ascontiguousarray(np.moveaxis(split, (1, 2), (0, -1)))


def _weights(w: Values, window: Window) -> Values:
    return np.moveaxis(w.reshape(window.groups, -1, *w.shape[1:]), 2, -1)


def _rows(values: Values) -> Values:
    return values.reshape(len(values), -1, values.shape[-1])


def _flat(values: Values) -> Values:
    return values.reshape(*values.shape[:2], -1)


def _add(target: Values, left: Values, right: Values) -> None:
    target += (left @ np.ascontiguousarray(right)).reshape(target.shape)
