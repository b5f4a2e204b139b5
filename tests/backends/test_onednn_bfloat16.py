"""oneDNN's bfloat16 products on infinities, NaN and awkward shapes, against NumPy."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import error, has_amx, run, slots

import hetu_bn as ht
from hetu_bn.backends.onednn import bfloat16


def passes(rng, shapes, spoiled=None, value=np.inf, **settings):
    """Checks the convolution and its gradients, with `value` in one operand. Gives their steps."""
    arrays = [rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in shapes]
    if spoiled is not None:
        arrays[spoiled].flat[rng.integers(arrays[spoiled].size)] = value
    (x, weight, dy, *bias), feeds = slots(*arrays)
    y = ht.conv_op(x, weight, *bias, **settings)
    nodes = [y, *ht.gradients(y, [x, weight], dy)]
    return products(nodes, feeds, 3)


def products(nodes, feeds, count):
    """Checks the nodes, and gives the steps that multiply."""
    results, executor = run(nodes, feeds)
    wanted, _ = run(nodes, feeds, backends=["numpy"])
    for got, exact in zip(results, wanted, strict=True):
        finite = np.isfinite(exact)
        assert_array_equal(np.float32(got[~finite]), np.float32(exact[~finite]))
        assert error(got[finite], exact[finite]) < 1e-2
    steps = [step for step in executor.plan().steps if re.search("Conv|MatMul", step.op_type)]
    assert len(steps) == count and all(step.backend != "numpy" for step in steps)
    return steps


@pytest.mark.parametrize("seed", range(75))
def test_an_infinity_reaches_only_its_own_sums(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    kernel, stride = rng.integers(1, 5, rank), rng.integers(1, 3, rank)
    if seed % 4 == 0:
        kernel = stride = np.ones(rank, int)
    padding, size = rng.integers(2, size=rank) * (kernel > 1), kernel + rng.integers(4, size=rank)
    channels, filters = rng.choice([3, 5, 8, 16, 17, 64], 2).tolist()
    groups = 1
    if seed >= 60:
        groups = filters = channels
    outputs = (size + 2 * padding - kernel) // stride + 1
    shapes = (3, channels, *size), (filters, channels // groups, *kernel), (3, filters, *outputs)
    settings = {"stride": stride.tolist(), "padding": padding.tolist(), "groups": groups}
    for spoiled in range(3):
        passes(rng, shapes, spoiled, **settings)


@pytest.mark.parametrize("channels", [7, 33, 48, 130])
@pytest.mark.parametrize("kind", ["pointwise", "matmul"])
def test_an_infinity_does_not_reach_the_row_before_its_own(kind, channels):
    rng = np.random.default_rng(0)
    x, weight = (rng.uniform(1, 2, (n, channels)).astype(ml_dtypes.bfloat16) for n in (247, 16))
    x[100] = np.inf
    if kind == "matmul":
        (a, b), feeds = slots(x, weight.T.copy())
        products([a @ b], feeds, 1)
    else:
        (a, b), feeds = slots(x.T[None].copy(), weight[..., None])
        products([ht.conv_op(a, b)], feeds, 1)


@pytest.mark.parametrize(
    ("shapes", "settings"),
    [
        ([(1, 72, 303), (16, 72, 4), (1, 16, 75)], {"stride": 4}),
        ([(2, 48, 6, 6, 3), (32, 48, 1, 3, 1), (2, 32, 3, 2, 3)], {"stride": (2, 2, 1)}),
        ([(5, 72, 1, 7), (5, 72, 4, 4), (5, 5, 1, 6)], {"padding": (3, 4), "dilation": (2, 3)}),
    ],
    ids=["a long stride", "a stride past the filter", "a dilation past the image"],
)
def test_windows_that_amx_kernels_get_wrong(shapes, settings):
    passes(np.random.default_rng(0), shapes, **settings)


@pytest.mark.skipif(not has_amx(), reason="needs AMX")
@pytest.mark.parametrize("spoiled", [None, 0, 1, 2])
def test_amx_is_repeated_in_float32_only_where_it_gave_nan(spoiled, monkeypatch):
    repeated, recompute = [], bfloat16._recompute
    monkeypatch.setattr(bfloat16, "_recompute", lambda *a: repeated.append(recompute(*a)))
    shapes = (2, 24, 7, 9), (40, 24, 3, 3), (2, 40, 7, 9), (40,)
    steps = passes(np.random.default_rng(0), shapes, spoiled, np.nan, padding=1)
    assert all("amx" in step.implementation for step in steps)
    assert len(repeated) == (0 if spoiled is None else 2)  # two passes read each operand


def test_nan_is_found_whatever_its_sign_and_place():
    bits = np.arange(2**16, dtype=np.uint16)
    is_nan = np.isnan((bits.astype(np.uint32) << 16).view(np.float32))
    others = np.tile(bits[~is_nan], 9)
    assert others.size > 2 * bfloat16._CACHED and not bfloat16._has_nan(others)
    for index, nan in enumerate(bits[is_nan]):
        assert bfloat16._has_nan(np.insert(others, others.size * index // 253, nan))
