"""Every op of the case table, with its gradients, against the NumPy reference.

Each seed draws the sizes (axes of size 1, and one long enough for several threads), the order of
each input's axes in memory, where special values go, and the number of threads.
"""

import math
import zlib

import ml_dtypes
import numpy as np
import pytest
from support import run, slots

import hetu_bn as ht
from hetu_bn.testing import variants
from hetu_bn.testing.backends import default_tolerance
from hetu_bn.testing.cases import CASES
from hetu_bn.testing.settings import SETTINGS

pytestmark = [
    pytest.mark.filterwarnings("ignore::hetu_bn.errors.BatchNormWarning"),
    pytest.mark.filterwarnings("ignore::hetu_bn.errors.BackendWarning"),
]
each_case = pytest.mark.parametrize("case", [*CASES, *SETTINGS], ids=lambda case: case.name)
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]
LARGE = 70_000  # values; enough for four threads


def sizes(rng, case):
    shapes = [array.shape for array in case.arrays(np.float32)]
    axes = [(i, axis) for i, shape in enumerate(shapes) for axis in range(len(shape))]
    for index, axis in rng.permutation(axes)[: rng.integers(3)].tolist():
        if shapes[index][axis] > 1:
            shapes = variants._with_size(case, shapes, (index, axis), 1)
    if rng.random() < 0.5:
        index = max(range(len(shapes)), key=lambda i: math.prod(shapes[i]))
        axis = int(rng.integers(len(shapes[index])))
        longer = shapes[index][axis] * (LARGE // math.prod(shapes[index]) | 1)
        shapes = variants._with_size(case, shapes, (index, axis), longer)
    return shapes


def scrambled(rng, arrays):
    """Nodes for the arrays whose axes lie in memory in a random order, and their feeds."""
    orders = [rng.permutation(array.ndim) for array in arrays]
    fed, feeds = slots(*map(np.transpose, arrays, orders))
    return [x.transpose(*np.argsort(order)) for x, order in zip(fed, orders, strict=True)], feeds


def problem(rng, case, dtype, odd_values):
    """The result and its gradients, their feeds, and what NumPy makes of them.

    Three elements of one input, or of the result's gradient, are drawn from `odd_values`.
    """
    shapes = sizes(rng, case)
    shaped = case.build(*(ht.placeholder_op("x", shape=shape) for shape in shapes))
    arrays = [*variants.filled(case, shapes, dtype), rng.normal(size=shaped.shape).astype(dtype)]
    spoiled = arrays[rng.choice([*variants.free_inputs(case), len(shapes)])]
    spoiled.flat[rng.integers(spoiled.size, size=3)] = rng.choice(odd_values, 3)
    (*inputs, dy), feeds = scrambled(rng, arrays)
    y = case.build(*inputs)
    nodes = [y, *ht.gradients(y, inputs, dy.astype(y.dtype))]
    try:
        return nodes, feeds, run(nodes, feeds, False, backends=["numpy"], optimize=False, seed=0)[0]
    except ht.LabelError:  # an axis has become too short for the case's indices
        return problem(rng, case, dtype, odd_values)


def check(case, backends, seed, dtype=np.float32, odd_values=SPECIAL):
    """Returns the back ends that ran."""
    rng = np.random.default_rng([seed, zlib.crc32(case.name.encode())])
    nodes, feeds, wanted = problem(rng, case, dtype, odd_values)
    threads = int(rng.choice([1, 2, 3, 7]))
    values, executor = run(nodes, feeds, False, backends=backends, num_threads=threads, seed=0)
    terms = max(array.size for array in [*feeds.values(), *wanted])
    for index, pair in enumerate(zip(values, wanted, strict=True)):
        got, want = (array.astype(np.float64) for array in pair)
        # A sum may cancel, and its error is then still that of a typical one.
        scale = max(np.abs(want[np.isfinite(want)]).max(initial=0), (terms / want.size) ** 0.5)
        message = f"seed {seed}, result {index}, inputs {[x.shape for x in feeds.values()]}"
        limit = default_tolerance([np.dtype(dtype)]) * scale
        np.testing.assert_allclose(got, want, 0, limit, err_msg=message)
        # oneDNN adds these gradients up in another way, and 0 + -0 is 0.
        summed = backends and index and case.name.startswith(("batch_norm", "mean_image"))
        if not summed and pair[0].itemsize > 2:  # in half precision, rounding errors become zeros
            zeros = (got == 0) & (want == 0)
            np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]), message)
    return {step.backend for step in executor.plan().steps}


@each_case
def test_the_default_back_ends(case):
    assert check(case, None, 0) - {"numpy"}  # one seed, since each layout may need new kernels


@each_case
def test_onednn(case):
    ran = set().union(*(check(case, ("onednn", "numpy"), seed) for seed in range(3)))
    assert "onednn" in ran or "onednn" not in case.fast


@pytest.mark.slow
@each_case
@pytest.mark.parametrize("backends", [None, ("onednn", "numpy")], ids=["default", "onednn"])
@pytest.mark.parametrize("seed", [3, 4])
def test_huge_and_tiny_values_too(case, backends, seed):
    check(case, backends, seed, odd_values=[*SPECIAL, 1e25, -1e25, 1e-25, -1e-25, 200, -200])


@pytest.mark.slow
@each_case
@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_other_types(case, dtype):
    check(case, None, 5, dtype)
