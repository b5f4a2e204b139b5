"""The op case table on every CPU back end."""

import inspect
import re

import known_answers
import ml_dtypes
import numpy as np
import pytest
from known_answers import CASES
from support import CPU_BACKENDS, backends_of, built, error, run, slots

import hetu_bn as ht

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@each_case
@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_float32_value_and_back_end(case, backend):
    node, feeds, _, expected = built(case, np.float32)
    (value,), executor = run([node], feeds, inference=False, backends=[backend])
    assert value.dtype == node.dtype
    assert error(value, expected) < 2e-6
    step = [step for step in executor.plan().steps if node in step.nodes][-1]
    if backend in case.fast:
        assert step.backend == backend
    elif case.name not in MIXED:
        assert step.backend == "numpy"
        assert backend == "numpy" or step.fallback_reason.startswith(f"{backend}: ")


# Several steps, whose last one's back end depends on the oneDNN build.
MIXED = {"instance_norm", "batch_norm_with_stats"}


@each_case
@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.slow
def test_other_types(case, dtype):
    node, feeds, _, expected = built(case, dtype)
    (value,), _ = run([node], feeds, inference=False)
    assert value.dtype == node.dtype
    assert error(value, expected) < max(2 * float(ml_dtypes.finfo(dtype).eps), 1e-14)


@each_case
@pytest.mark.slow
def test_gradients_to_third_order_match_finite_differences(case):
    node, feeds, wrt, _ = built(case, np.float64)
    if wrt:
        ht.testing.check_gradients(node**3, feeds, wrt, order=3)
    else:
        grads, _ = run(ht.gradients(node, list(feeds)), feeds)
        assert not any(grad.any() for grad in grads)


@each_case
@pytest.mark.parametrize("backend", ["numba", "onednn"])
@pytest.mark.slow
def test_float32_first_and_second_derivatives_match_float64(case, backend):
    results = []
    for dtype, name in [(np.float32, backend), (np.float64, "numpy")]:
        node, feeds, _, expected = built(case, dtype)
        weights = np.random.default_rng(1).standard_normal(expected.shape)
        first = ht.gradients(node**3 * weights, list(feeds))
        second = ht.gradients([grad * grad for grad in first], list(feeds))
        values, executor = run([node, *first, *second], feeds, inference=False, backends=[name])
        results.append(values)
        assert name not in case.fast or name in {step.backend for step in executor.plan().steps}
    for got, exact in zip(*results, strict=True):
        assert error(got, exact) < 1e-4


def test_every_op_function_has_a_row():
    table = inspect.getsource(known_answers)
    # Hetu's spellings have a table of their own, in tests/interop/test_hetu_ops.py.
    elsewhere = {
        "assign_op",
        "placeholder_op",
        "dataloader_op",
        "concat_op",
        *vars(ht.interop.hetu.ops),
    }
    names = {name for name in ht.__all__ if name.endswith("_op") and "_gradient_o" not in name}
    assert [name for name in names - elsewhere if f"ht.{name}" not in table] == []


def test_a_loss_near_zero_keeps_its_digits():
    (logits, labels), feeds = slots(np.float32([[30, 0], [1, 1]]), np.float32([0, 0]))
    (loss,), _ = run([ht.softmaxcrossentropy_sparse_op(logits, labels)], feeds)
    np.testing.assert_allclose(loss, [np.exp(-30), np.log(2)], rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_loss_kernels_treat_extreme_logits_as_numpy_does(dtype):
    inf, nan = np.inf, np.nan
    rows = [[1e4, -1e4, 0], [2, 2, 2], [-inf, 1, 2], [inf, 1, 2], [1, nan, 2], [-inf] * 3]
    logits = np.array(rows * 1000, dtype)  # enough for three threads
    labels = np.repeat(np.array([0, 1, 2, -1], dtype), 1500)
    (x, y), feeds = slots(logits, labels)
    loss = ht.softmaxcrossentropy_sparse_op(x, y)
    nodes = [loss, *ht.gradients(loss, [x])]
    got, executor = run(nodes, feeds, num_threads=3)
    for kind in ("SparseLabelsOp", "SoftmaxCrossEntropyOp", "SoftmaxCrossEntropyGradientOp"):
        assert backends_of(executor, kind) == {"numba"}
    for value, want in zip(got, run(nodes, feeds, backends=["numpy"])[0], strict=True):
        np.testing.assert_allclose(value, want, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("label", [3, -2, 0.5, np.nan, np.inf, 1e30])
def test_the_label_kernel_names_a_bad_label_and_then_goes_on(label):
    (x, y), feeds = slots(np.zeros((2, 3), np.float32), np.float32([1, 2]))
    executor = ht.Executor([ht.softmaxcrossentropy_sparse_op(x, y)])
    with pytest.raises(ht.LabelError, match=re.escape(f"from 0 to 2, got {label:g}")):
        executor.run(feed_dict={**feeds, y: [1, label]})
    np.testing.assert_allclose(executor.run(feed_dict=feeds)[0], np.log(3), rtol=1e-6)
    assert backends_of(executor, "SparseLabelsOp") == {"numba"}
