"""Optimised plans against plain ones, and what the ResNet's plan looks like."""

import numpy as np
import pytest
from image_graphs import random_graph
from resnet import resnet
from support import error, quick_first

import hetu_bn as ht


@pytest.mark.parametrize("seed", quick_first(range(40), 4))
@pytest.mark.parametrize(
    ("dtype", "backends", "tolerance"),
    [(np.float32, None, 1e-4), (np.float32, ["onednn"], 1e-4), (np.float64, None, 1e-10)],
)
def test_random_graphs_agree_with_optimize_off(seed, dtype, backends, tolerance):
    rng = np.random.default_rng(seed)
    x, groups = random_graph(rng, dtype)
    feeds = {x: rng.standard_normal((4, 12, 12, 12))}
    results = []
    for optimize in (True, False):
        executor = ht.Executor(groups, seed=seed, backends=backends, optimize=optimize)
        runs = [executor.run(name, None, feeds, True) for name in ["test", "train"] * 2]
        results.append([value for values in runs for value in values if value is not None])
        fast = {"onednn"} if backends else {"numba"}
        assert fast <= {step.backend for step in executor.plan("train").steps}
        state = executor.state_dict()
        results[-1].append(np.concatenate([value.ravel() for value in state.values()]))
    for got, want in zip(*results, strict=True):
        assert error(got, want) < tolerance


def resnet20_plan(**options):
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels")
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(resnet(x), labels), [0])
    executor = ht.Executor([loss, ht.optim.MomentumOptimizer().minimize(loss)], **options)
    return executor.plan(feed_shapes={x: (128, 3, 32, 32), labels: (128,)})


@pytest.mark.parametrize("backends", [None, ("onednn", "numpy")])
def test_resnet20_keeps_activations_on_the_fast_path(backends):
    def is_large(step):
        return any(value.size >= 128 * 3 * 32 * 32 for value in (*step.inputs, *step.outputs))

    large = [step for step in resnet20_plan(backends=backends).steps if is_large(step)]
    assert "numpy" not in {step.backend for step in large}
    assert [step.op_type for step in large].count("ReorderOp") == 1  # the images, once
    norms = {step.backend for step in large if step.op_type.startswith("BatchNorm")}
    assert norms == {"onednn" if backends else "numba"}
    if not backends:
        assert not {"ReluOp", "ReluGradientOp", "AddOp"} & {step.op_type for step in large}


def test_buffers_are_reused():
    assert resnet20_plan().peak_bytes < resnet20_plan(optimize=False).peak_bytes / 3


def test_the_plan_says_why_a_faster_back_end_declined():
    x = ht.placeholder_op("x", dtype=np.float64)
    product = ht.matmul_op(x, x)
    plan = ht.Executor([product]).plan(feed_shapes={x: (3, 3)})
    (step,) = plan.steps
    assert (step.op_type, step.backend, step.nodes) == ("MatMulOp", "numpy", [product])
    assert "onednn: float64 is not supported" in step.fallback_reason
    assert "float64 is not supported" in str(plan)
