"""Integer ops, whole quotients, the inverse functions and float64's range in CUDA C."""

import numpy as np
import pytest
from integer_cases import ELEMENTWISE, OTHERS, POWERS, assert_exact, same, values
from support import quick_first, run, slots

import hetu_bn as ht
from hetu_bn.kernels.ir import INVERSES

GPU = ht.gpu(0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32", "int8", "uint16"])
def test_integer_ops_are_numpys(gpu, dtype):
    arrays = values(dtype, 6), values(dtype, 7)
    executor = assert_exact(ELEMENTWISE | POWERS | OTHERS, arrays, ctx=GPU)
    assert {step.backend for step in executor.plan().steps} == {"cupy"}


@pytest.mark.parametrize("dtype", quick_first(["float32", "float64"], 1))
def test_functions_of_floats(gpu, dtype):
    a, b = np.array(
        [[-2.5, -1, -0.3, 0, 1e-20, 1, 7, 1e30], [0.1, -3, -1, 2, 0, 0.1, -2, 7]], dtype
    )
    cases = {"quotient": same(lambda a, b: a // b), "remainder": same(lambda a, b: a % b)}
    assert_exact(cases, [a, b], ctx=GPU)
    nodes, feeds = slots(a, b)
    results = [getattr(ht, f"{name}_op")(*nodes[: 1 + (name == "atan2")]) for name in INVERSES]
    got, executor = run(results, feeds, ctx=GPU)
    assert {step.backend for step in executor.plan().steps} == {"cupy"}
    np.testing.assert_allclose(
        got, run(results, feeds, backends=["numpy"])[0], 4 * np.finfo(dtype).eps
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hetu_bn.core.errors.BatchNormWarning")
def test_norms_of_huge_float64(gpu):
    (x, dy), feeds = slots(*np.random.default_rng(0).standard_normal((2, 3, 4, 5)))
    for norm in ht.batch_normalization_op, lambda x, *rest: ht.group_normalization_op(x, 2, *rest):
        huge, usual = (norm(x * size, None, None) for size in (2.0**600, 2.0**50))
        nodes = [huge, *ht.gradients(huge, [x], dy), usual, *ht.gradients(usual, [x], dy)]
        got, _ = run(nodes, feeds, inference=False, ctx=GPU)
        np.testing.assert_allclose(got[:2], got[2:], 0, 1e-12)
