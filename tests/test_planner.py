"""Optimised plans against plain ones, and what the ResNet's plan looks like."""

import numpy as np
import pytest
from resnet import resnet
from support import error

import hetu_bn as ht


def random_graph(rng, dtype):
    """Image ops wired at random, so that values have several readers and are fetched anywhere."""
    x = ht.placeholder_op("x", dtype=dtype)
    nodes, weights = [x], []

    def pick():
        return nodes[-min(len(nodes), rng.geometric(0.6))]

    def weight(*shape, mean=0.0):
        weights.append(ht.init.random_normal(shape, mean, 0.2, dtype=dtype))
        return weights[-1]

    def batch_norm():
        keywords = {
            "data_format": rng.choice(["NCHW", "NCHW", "NHWC"]),
            "training": rng.choice([None, None, False]),
            "inplace": rng.random() < 0.5,
        }
        return ht.batch_normalization_op(pick(), weight(12, mean=1), weight(12), **keywords)

    builders = [
        batch_norm,
        batch_norm,
        lambda: ht.conv2d_op(pick(), weight(12, 12, 3, 3), padding=1),
        lambda: ht.conv2d_add_bias_op(pick(), weight(12, 12, 1, 1), weight(12)),
        lambda: ht.relu_op(pick()),
        lambda: ht.leaky_relu_op(pick(), 0.3),
        lambda: pick() + pick(),
        lambda: pick() + pick(),
        lambda: pick() * ht.tanh_op(pick()),
        lambda: pick() - ht.conv2d_broadcastto_op(weight(12), pick()),
        lambda: ht.transpose_op(pick(), (0, *rng.permutation([1, 2, 3]))),
        lambda: ht.array_reshape_op(ht.array_reshape_op(pick(), (-1, 36)), (-1, 12, 12, 12)),
        lambda: ht.avg_pool2d_op(pick(), 3, 3, 1, 1),
        lambda: pick() * ht.reduce_mean_op(pick(), [2, 3], keepdims=True),
        lambda: ht.batch_matmul_op(pick(), ht.tanh_op(pick()), *rng.random(2) < 0.5) * 0.2,
    ]
    for _ in range(rng.integers(3, 14)):
        nodes.append(builders[rng.integers(len(builders))]())
    last = nodes[-1] * weight(4, 12, 12, 12)
    loss = ht.reduce_mean_op(last * last, None)
    extra = [node for node in nodes if rng.random() < 0.15]
    train = [loss, *extra, *ht.gradients(loss, [x]), ht.optim.MomentumOptimizer().minimize(loss)]
    return x, {"train": train, "test": [nodes[-1], *extra]}


@pytest.mark.parametrize("seed", range(40))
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
