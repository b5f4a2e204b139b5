"""A convolution's three passes against float64, with each result judged by its own window."""

import numpy as np
from support import run, slots

import hetu_bn as ht


def three_passes(arrays, settings, **options):
    """From the input, the filter and the result's gradient: the values, and their steps."""
    (x, weight, dy), feeds = slots(*arrays)
    y = ht.conv_op(x, weight, **settings)
    with np.errstate(invalid="ignore"):
        values, executor = run([y, *ht.gradients(y, [x, weight], dy)], feeds, **options)
    return values, [step for step in executor.plan().steps if "Conv" in step.op_type]


def exact(arrays, settings):
    return three_passes(
        [array.astype(np.float64) for array in arrays], settings, backends=["numpy"]
    )[0]


def assert_within_windows(values, arrays, settings, tolerance, by_pixel=False):
    """Each error is within `tolerance` of the sum of its result's absolute products.

    `by_pixel` is Winograd's bound: a pixel counts as its largest channel, and a weight as the mean.
    """
    x, weight, dy = (np.nan_to_num(np.abs(array), posinf=0) for array in arrays)
    if by_pixel:
        x, dy = (np.broadcast_to(image.max(1, keepdims=True), image.shape) for image in (x, dy))
        weight = np.full_like(weight, weight.mean(dtype=np.float64))
    wanted, scales = exact(arrays, settings), exact([x, weight, dy], settings)
    for got, want, scale in zip(values, wanted, scales, strict=True):
        finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite])
        excess = np.abs(got[finite] - want[finite]) - tolerance * scale[finite]
        assert excess.max(initial=0) <= 0
