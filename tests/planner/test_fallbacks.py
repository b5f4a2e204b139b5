"""Fallbacks in a plan's table, and the warning about heavy work on NumPy."""

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn.planner.fallbacks import flops


def network(dtype):
    x = ht.placeholder_op("x")
    odd = ht.Variable("odd", np.ones((16, 16, 3, 3)), dtype=dtype)
    y = ht.conv2d_op(ht.conv2d_op(x, odd, 1), ht.init.ones((16, 16, 3, 3)), 1)
    loss = ht.reduce_mean_op(y, None)
    return x, {"train": [loss, ht.optim.SGDOptimizer().minimize(loss)], "test": [y]}


def test_one_float64_weight_gets_one_warning_that_names_it():
    x, groups = network(np.float64)
    executor = ht.Executor(groups)
    with pytest.warns(ht.BackendWarning) as caught:
        for name, batch in [("train", 8), ("train", 9), ("test", 8)]:
            executor.run(name, feed_dict={x: np.zeros((batch, 16, 32, 32))})
    (warning,) = caught
    assert warning.filename == __file__
    assert all(text in str(warning.message) for text in ("NumPy", "'odd'", "dtype=dtype"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "size", "backends"),
    [(np.float32, 32, None), (np.float64, 4, None), (np.float64, 32, ["numpy"])],
)
def test_fast_light_or_chosen_work_gets_no_warning(dtype, size, backends):
    x, groups = network(dtype)
    plan = ht.Executor(groups, backends=backends).plan("train", {x: (8, 16, size, size)})
    used = {step.backend for step in plan.steps if step.op_type == "Conv2dOp"}
    assert used and used <= ({"numba", "onednn"} if dtype == np.float32 else {"numpy"})


@pytest.mark.filterwarnings("error")
def test_float64_throughout_gets_a_footnote_but_no_warning():
    x, w = (ht.placeholder_op(name, dtype=np.float64, shape=(512, 512)) for name in "xw")
    assert "float64 is not supported" in str(ht.Executor([x @ w]).plan())


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_every_pass_of_a_transposed_convolution_counts_the_same_work(axes):
    x = ht.placeholder_op("x", shape=(2, 4, *[5] * axes))
    weight = ht.init.ones((4, 3, *[2] * axes))
    y = ht.conv_transpose_op(x, weight, stride=2, groups=2)
    plan = ht.Executor([y, *ht.gradients(y * y, [x, weight])]).plan()
    assert list(filter(None, map(flops, plan.steps))) == [2 * 2 * 4 * 3 * 10**axes] * 3


def test_the_table_shows_only_fallbacks_that_cost_something():
    def plan(dtype):
        x, groups = network(dtype)
        executor = ht.Executor(groups, backends=["onednn", "numba"])
        return executor.plan("train", {x: (8, 16, 4, 4)})

    fast, slow = plan(np.float32), plan(np.float64)
    assert any("no kernel for this op" in (step.fallback_reason or "") for step in fast.steps)
    assert "fallback" not in str(fast)
    assert "numpy [1]" in str(slow) and "no kernel" not in str(slow)
    assert any(line.startswith("[1] ") and "float64" in line for line in str(slow).splitlines())


def test_a_product_or_convolution_with_an_epilogue_counts_its_own_work():
    x = ht.placeholder_op("x", shape=(6, 6))
    y = ht.conv2d_op(ht.array_reshape_op(x, (1, 4, 3, 3)), ht.init.ones((5, 4, 1, 1)))
    plan = ht.Executor([ht.relu_op(x @ x), ht.relu_op(y)]).plan()
    assert sorted(filter(None, map(flops, plan.steps))) == [2 * 5 * 4 * 9, 2 * 6**3]
