"""Group norm and ghost batch norm, which share their kernels."""

import numpy as np
import pytest
from against_pytorch import assert_agrees
from support import error, run, slots

import hetu_bn as ht

NUMPY = {"backends": ["numpy"]}


def spatial(rng):
    return tuple(rng.integers(1, 5, rng.integers(4)))


@pytest.mark.parametrize("seed", range(24))
def test_group_norm_to_second_order_against_pytorch(seed):
    functional = pytest.importorskip("torch.nn.functional")
    rng = np.random.default_rng(seed)
    groups, width = (int(size) for size in rng.integers([1, 3], 6))
    x = rng.normal(3, 2, (rng.integers(2, 4), groups * width, *spatial(rng)))
    roles = [role for role in ("scale", "bias") if rng.random() < 0.7]
    assert_agrees(
        lambda x, *rest: ht.group_normalization_op(
            x, groups, eps=0.1, **dict(zip(roles, rest, strict=True))
        ),
        lambda x, *rest: affine(functional.group_norm(x, groups, eps=0.1), roles, rest),
        [x, *(rng.normal(size=groups * width) for _ in roles)],
        optimize=bool(seed % 4),
        **NUMPY,
    )


def affine(y, roles, vectors):
    for role, vector in zip(roles, vectors, strict=True):
        vector = vector.reshape(-1, *[1] * (y.ndim - 2))
        y = y * vector if role == "scale" else y + vector
    return y


def test_group_norm_stays_channels_last_between_convolutions():
    x = ht.placeholder_op("x", shape=(2, 16, 9, 9))
    scale, bias = ht.init.ones((16,)), ht.init.zeros((16,))
    first, second = (ht.layers.Conv2d(16, 16, 1, bias=False) for _ in range(2))
    y = second(ht.relu_op(ht.group_normalization_op(first(x), 4, scale, bias)))
    step = ht.optim.SGDOptimizer().minimize((y * y).mean())
    steps = ht.Executor([step]).plan().steps
    assert "numpy" not in {step.backend for step in steps}
    large = [s.op_type for s in steps if any(v.size >= 2 * 16 * 81 for v in s.inputs)]
    assert large.count("ReorderOp") == 1  # of the feed
    assert [kind for kind in large if "Plane" in kind or "Relu" in kind] == [
        "PlaneMomentsOp",
        "PlaneNormalizeOp",
        "PlaneSumsOp",
        "PlaneGradientOp",
    ]


@pytest.mark.parametrize(("mean", "deviation"), [(1e4, 0.01), (0, 1e25), (0, 1e-25)])
def test_group_norm_keeps_its_digits_on_hard_data(mean, deviation):
    rng = np.random.default_rng(0)
    arrays = np.float32([rng.normal(mean, deviation, (2, 6, 50)), rng.normal(size=(2, 6, 50))])
    results = []
    for dtype, options in (np.float32, {"backends": ["numba"]}), (np.float64, NUMPY):
        (x, dy), feeds = slots(*arrays.astype(dtype))
        y = ht.group_normalization_op(x, 2, eps=0)
        results.append(run([y, *ht.gradients(y, [x], dy)], feeds, **options)[0])
    for got, exact in zip(*results, strict=True):
        assert error(got, exact) < 3e-7


@pytest.mark.parametrize(
    ("shape", "groups", "scale", "message"),
    [
        ((2, 6, 3), 4, None, "num_groups=4 must divide the 6 channels"),
        ((6,), 2, None, r"x must have shape \(N, C, ...\)"),
        ((2, 6, 3), 2, (3,), r"scale must have shape \(6,\)"),
        ((2, 6), 0, None, "num_groups must be 1 or more"),
    ],
)
def test_group_norm_names_what_is_wrong(shape, groups, scale, message):
    x = ht.placeholder_op("x", shape=shape)
    with pytest.raises(ht.GraphError, match=f"(?s){message}.*group_normalization_op"):
        ht.group_normalization_op(x, groups, scale and ht.init.ones(scale))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_ghost_batch_norm_to_second_order_against_pytorch(seed, training):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(seed)
    runs, size, channels = (int(size) for size in rng.integers([1, 3, 1], 5))
    axis, data_format = [(1, "NCHW"), (-1, "NHWC")][seed % 2]
    x = rng.normal(3, 2, (runs * size + (not training), channels, *spatial(rng)))
    running = torch.zeros(channels).double(), torch.ones(channels).double()

    def theirs(x, scale, bias):
        statistics = (None, None) if training else running
        normed = [
            torch.nn.functional.batch_norm(part, *statistics, scale, bias, training, eps=0.1)
            for part in x.movedim(axis, 1).split(size)
        ]
        return torch.cat(normed).movedim(1, axis)

    options = {"eps": 0.1, "data_format": data_format, "virtual_batch_size": size}
    assert_agrees(
        lambda *inputs: ht.batch_normalization_op(*inputs, **options),
        theirs,
        [np.moveaxis(x, 1, axis), *rng.normal(size=(2, channels))],
        inference=not training,
        **NUMPY,
    )


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("fetched", ["output", "gradient", "both"])
def test_the_running_statistics_move_once_by_the_average_of_the_runs(fetched, optimize):
    data = np.random.default_rng(0).normal(np.arange(6)[:, None, None], 2, (6, 3, 5))
    (x,), feeds = slots(data)
    y = ht.batch_normalization_op(x, None, None, 0.25, virtual_batch_size=2, name="bn")
    (dx,) = ht.gradients(y, [x])
    nodes = {"output": [y], "gradient": [dx], "both": [y, dx]}[fetched]
    state = run(nodes, feeds, inference=False, optimize=optimize, **NUMPY)[1].state_dict()
    runs = data.reshape(3, 2, 3, 5)
    np.testing.assert_allclose(state["bn_running_mean"], 0.25 * data.mean((0, 2)))
    variance = runs.var((1, 3), ddof=1).mean(0)
    np.testing.assert_allclose(state["bn_running_var"], 0.75 + 0.25 * variance)


def test_a_virtual_batch_must_divide_a_training_batch_only():
    (x,), feeds = slots(np.ones((5, 3), np.float32))
    executor = ht.Executor([ht.layers.BatchNorm(3, virtual_batch_size=2)(x)])
    with pytest.raises(ht.ShapeError, match=r"(?s)virtual_batch_size=2 must divide.*BatchNorm\(3"):
        executor.run(feed_dict=feeds, inference=False)
    np.testing.assert_allclose(executor.run(feed_dict=feeds)[0], 1, rtol=1e-5)
    for options in {"sync": True}, {"mask": x}:
        with pytest.raises(ht.GraphError, match="virtual_batch_size must be None"):
            ht.batch_normalization_op(x, None, None, virtual_batch_size=2, **options)
