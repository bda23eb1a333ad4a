"""Layers on which a kernel might multiply by padded zeros, and a check that nothing spreads."""

import numpy as np

import plugdnn as dnn

# Channels in and out, the image's side, the filter's side, and the rest of the window.
LAYERS = {
    "dense": (32, 32, 13, 3, {"padding": 1}),
    "pointwise": (40, 24, 13, 1, {}),
    "strided": (32, 32, 14, 3, {"padding": 1, "stride": 2}),
    "skipping": (16, 32, 14, 1, {"stride": 2}),
    "stem": (3, 64, 30, 7, {"padding": 3, "stride": 2}),
    "one channel": (1, 16, 20, 5, {"padding": 2}),
    "dilated": (16, 16, 13, 3, {"padding": 2, "dilation": 2}),
    "grouped": (32, 32, 13, 3, {"padding": 1, "groups": 8}),
    "depthwise": (16, 16, 18, 5, {"padding": 2, "groups": 16}),
    "depthwise strided": (16, 16, 18, 3, {"groups": 16, "stride": 2}),
}
OUTLIERS = (np.nan, np.inf, 6e4)


def _is_close(got, clean):
    """A kernel may add up again in another order, which can move a sum by one rounding."""
    return np.isclose(got.astype("f4"), clean.astype("f4"), rtol=1e-2, atol=1e-3)


def spreading(operator, layer, dtype, layout, variants=1, algo=None, **options):
    """For each candidate, how many outputs an outlier changes though their windows lack it."""
    inputs, outputs, side, taps, window = LAYERS[layer]
    rng = np.random.default_rng(0)
    x_shape, w_shape = (
        (2, inputs, side, side),
        (outputs, inputs // window.get("groups", 1), taps, taps),
    )
    x, w = rng.standard_normal(x_shape), rng.standard_normal(w_shape) / taps
    dy = rng.standard_normal(dnn.conv(x, w, **window).shape)
    factors, rest = {
        "conv": ((x, w), ()),
        "conv_backward_data": ((dy, w), (x_shape,)),
        "conv_backward_weights": ((x, dy), (w_shape,)),
    }[operator]
    function = dnn.operator(operator)

    # One pixel lies inside the first image, and one in the last corner of the last.
    marks = np.zeros_like(factors[0])
    marks[0, 0, 5, 4] = marks[-1, -1, -1, -1] = 1
    untouched = function(marks, np.ones_like(factors[1]), *rest, **window) == 0

    def upload(values):
        return dnn.relayout(dnn.Tensor(values), layout, dtype=dtype).to("cuda")

    images = [upload(np.where(marks, outlier, factors[0])) for outlier in (0, *OUTLIERS)]
    others, found = (upload(factors[1]), *rest), {}
    for candidate in function.explain(images[0], *others, **window, **options, algo=algo).ranking:
        for label in candidate.variants[:variants]:
            clean, *spoilt = (
                function(image, *others, **window, **options, algo=label).numpy()[untouched]
                for image in images
            )
            found[label] = sum(int((~_is_close(each, clean)).sum()) for each in spoilt)
    return found
