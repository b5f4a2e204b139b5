"""Our own back ends in the conformance table, and the signs of zeros, which it leaves open."""

import numpy as np
import pytest
from known_answers import CASES
from support import run, slots

import hetu_bn as ht
from hetu_bn.testing import check_backend

pytestmark = [
    pytest.mark.filterwarnings("ignore::hetu_bn.core.errors.BatchNormWarning"),
    pytest.mark.filterwarnings("ignore::hetu_bn.core.errors.BackendWarning"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "dtype", "effort"),
    [
        (None, "float32", 0.15),
        (None, "float64", 0),
        (None, "float16", 0),
        (None, "bfloat16", 0),
        ("onednn", "float32", 0.15),
    ],
)
def test_the_back_ends_pass_the_conformance_table(backend, dtype, effort):
    report = check_backend(backend, dtype=dtype, effort=effort)
    assert {"batch_norm", "relu"} <= set(report)
    assert report.ops["BatchNormGradientOp"].ran
    assert "conv" in report or dtype == "float64"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("backends", [None, ["onednn"]], ids=["default", "onednn"])
def test_a_zero_has_the_sign_that_numpy_gives_it(case, backends):
    rng, arrays = np.random.default_rng(0), case.arrays(np.float32)
    arrays.append(np.float32(rng.normal(size=case.expected(*map(np.float64, arrays)).shape)))
    for index in (0, -1):
        if index or not callable(case.inputs[0]):  # labels and indices keep their values
            arrays[index].flat[rng.integers(arrays[index].size, size=6)] = [0.0, -0.0] * 3
    (*inputs, dy), feeds = slots(*arrays)
    y = case.build(*inputs)
    nodes = [y, *ht.gradients(y, inputs, dy.astype(y.dtype))]
    wanted, _ = run(nodes, feeds, False, backends=["numpy"], optimize=False, seed=0)
    values, executor = run(nodes, feeds, False, backends=backends, seed=0)
    ran = {step.backend for step in executor.plan().steps}
    assert ran - {"numpy"} or (backends and "onednn" not in case.fast)
    # oneDNN adds these gradients up in another way, and 0 + -0 is 0.
    summed = backends and case.name.startswith(("batch_norm", "mean_image"))
    for got, want in [*zip(values, wanted, strict=True)][: 1 if summed else None]:
        zeros = (got == 0) & (want == 0)
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))


@pytest.mark.parametrize("backend", ["numba", "numpy"])
def test_a_frozen_scales_gradient_does_not_depend_on_the_scale_even_at_nan(backend):
    (x, scale, dy), feeds = slots(np.ones((4, 3)), np.ones(3), np.full((4, 3), np.nan))
    (slope,) = ht.gradients(ht.batch_normalization_op(x, scale, None, training=False), [scale], dy)
    (got,), executor = run(ht.gradients(slope.sum(), [scale]), feeds, backends=[backend])
    steps = [s for s in executor.plan().steps if s.op_type == "BatchNormDoubleGradientOp"]
    assert [step.backend for step in steps] == [backend]
    assert got.tolist() == [0, 0, 0]
