"""Padding is skipped, not multiplied: an infinite weight or gradient beside it gives no NaN."""

import numpy as np
import pytest
from support import backends_of, run, slots

import hetu_bn as ht

CASES = {  # input, filter, settings
    "plain": ((2, 16, 6, 6), (16, 16, 3, 3), {}),
    "few channels": ((2, 3, 6, 6), (5, 3, 3, 3), {}),
    "groups": ((2, 6, 6, 6), (10, 3, 3, 3), {"groups": 2}),
    "depthwise": ((2, 16, 6, 6), (16, 1, 3, 3), {"groups": 16}),
    "dilated depthwise": ((2, 4, 6, 6), (8, 1, 3, 3), {"groups": 4, "dilation": 2}),
    "1-D": ((2, 6, 9), (4, 3, 3), {"groups": 2, "stride": 2}),
    "3-D": ((1, 4, 4, 4, 4), (6, 2, 3, 3, 3), {"groups": 2}),
    "wider than the filter": ((2, 4, 5, 5), (4, 4, 1, 1), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_padding_beside_infinity(case):
    *shapes, settings = CASES[case]
    rng = np.random.default_rng(0)
    image, weight = (rng.uniform(1, 2, shape).astype(np.float32) for shape in shapes)
    (x, w, dy), feeds = slots(image, weight, image)
    y = ht.conv_op(x, w, padding=1, **settings)
    feeds[dy] = np.ones_like(run([y], feeds, backends=["numpy"])[0][0])
    nodes = [y, *ht.gradients(y, [x, w], dy)]
    fast, slow = (ht.Executor(nodes, backends=[name]) for name in ("onednn", "numpy"))
    for corner in (1, np.inf, 2):
        feeds[w].flat[0] = feeds[dy].flat[0] = corner
        for got, exact in zip(fast.run(feed_dict=feeds), slow.run(feed_dict=feeds), strict=True):
            np.testing.assert_allclose(got.asnumpy(), exact.asnumpy(), rtol=1e-5)
    assert {s.backend for s in fast.plan().steps if s.op_type.startswith("Conv")} == {"onednn"}


@pytest.mark.parametrize(
    ("depth", "kernel", "stride", "padding"), [(12, 7, 2, 3), (2, 4, 2, 3), (4, 7, 1, (5, 1))]
)
def test_a_3d_filter_gradient_with_wide_padding(depth, kernel, stride, padding):
    rng = np.random.default_rng(0)
    shapes = (2, 16, depth, 4, 4), (16, 16, kernel, 2, 2)
    (x, w), feeds = slots(*(rng.standard_normal(shape, np.float32) for shape in shapes))
    nodes = ht.gradients(ht.conv_op(x, w, stride=stride, padding=(padding, 0, 0)), [w])
    (got,), executor = run(nodes, feeds, backends=["onednn"])
    assert backends_of(executor, "Conv2dGradientOfFilterOp") == {"onednn"}
    np.testing.assert_allclose(got, run(nodes, feeds, backends=["numpy"])[0][0], atol=1e-4)
