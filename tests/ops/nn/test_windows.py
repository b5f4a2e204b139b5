"""Convolution and pooling in 1 to 3 axes, against PyTorch and on special values."""

import numpy as np
import pytest
from support import backends_of, error, run, slots

import hetu_bn as ht

torch = pytest.importorskip("torch")

import window_cases as cases  # noqa: E402

each_kind = pytest.mark.parametrize("kind", cases.KINDS)


@each_kind
@pytest.mark.parametrize("seed", range(36))
def test_to_second_order_against_pytorch(kind, seed):
    problem = kind(seed)
    for dtype, backends, limit in [(np.float64, ["numpy"], 1e-12), (np.float32, ["onednn"], 2e-5)]:
        nodes, feeds, expected = cases.to_second_order(problem, dtype)
        values, executor = run(nodes, feeds, backends=backends)
        for got, want in zip(values, expected, strict=True):
            assert error(got, want) < limit, problem.settings
    steps = cases.window_steps(executor)
    assert steps or backends_of(executor, "ReduceMeanOp") == {"onednn"}
    for step in steps:
        assert step.backend == "onednn" or cases.crops(step), step.fallback_reason


@each_kind
@pytest.mark.parametrize("seed", range(18))
def test_special_values_agree_with_the_reference(kind, seed):
    problem, rng = kind(seed), np.random.default_rng(seed)
    arrays = cases.arrays_for(problem, np.float32)
    arrays.append(np.float32(problem.theirs(*map(torch.tensor, arrays))))  # as the gradient
    for array in (arrays[0], arrays[-1]):
        places = rng.integers(array.size, size=3)
        array.flat[places] = rng.choice([np.nan, np.inf, -np.inf], 3)
    (*inputs, dy), feeds = slots(*arrays)
    y = problem.ours(*inputs)
    # In a filter's gradient, 0 * inf from the padding is NaN in some of oneDNN's kernels alone.
    padded = problem.settings.get("padding") != "valid"
    nodes = [y, *ht.gradients(y, inputs[:1] + inputs[1 + padded :], dy)]
    with np.errstate(invalid="ignore"):
        wanted, _ = run(nodes, feeds, backends=["numpy"])
        values, executor = run(nodes, feeds, backends=["onednn"])
    assert "onednn" in {step.backend for step in executor.plan().steps}
    for got, want in zip(values, wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("backend", ["onednn", "numpy"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("odd", [np.nan, -np.inf, np.finfo(np.float32).min, np.inf, -0.0])
def test_max_pooling_picks_what_pytorch_picks(backend, rank, odd):
    image = np.random.default_rng(0).choice(np.float32([odd, odd, 0, -1]), (2, 3, *[6] * rank))
    image[0] = odd
    (x,), feeds = slots(image)
    y = ht.max_pool_op(x, 3, stride=2, padding=1)
    (got, grad), executor = run([y, *ht.gradients(y, [x])], feeds, backends=[backend])
    assert {step.backend for step in cases.window_steps(executor)} == {backend}
    tensor = torch.tensor(image, requires_grad=True)
    want = getattr(torch.nn.functional, f"max_pool{rank}d")(tensor, 3, 2, 1)
    want.sum().backward()
    np.testing.assert_array_equal(got, want.detach())
    np.testing.assert_array_equal(np.signbit(got), np.signbit(want.detach().numpy()))
    np.testing.assert_array_equal(grad, tensor.grad)


def test_a_dilated_window_that_misses_the_input_has_no_maximum():
    (x,), feeds = slots(np.ones((1, 1, 1), np.float32))
    y = ht.max_pool_op(x, 2, padding=1, dilation=2)
    (got, grad), _ = run([y, *ht.gradients(y, [x])], feeds)
    assert (got.item(), grad.item()) == (-np.inf, 0)


@pytest.mark.parametrize("kind", [cases.conv, cases.conv_transpose])
@pytest.mark.parametrize("seed", range(12))
def test_frozen_batch_norm_folds_into_the_filter(kind, seed):
    problem, rng = kind(seed), np.random.default_rng(seed)
    image, *parameters = cases.arrays_for(problem, np.float32)
    convolved = problem.theirs(*(torch.tensor(np.float64(a)) for a in (image, *parameters)))
    mean, var, scale, bias = vectors = rng.uniform(0.5, 2, (4, convolved.shape[1]))
    want = torch.nn.functional.batch_norm(convolved, *torch.tensor(vectors))
    (x,), feeds = slots(image)
    y = problem.ours(x, *(ht.Variable(f"p{i}", p) for i, p in enumerate(parameters)))
    y = ht.batch_normalization_op(
        y,
        ht.Variable("scale", scale),
        ht.Variable("bias", bias),
        running_mean=ht.Variable("mean", mean, trainable=False),
        running_var=ht.Variable("var", var, trainable=False),
        training=False,
    )
    (got,), executor = run([y], feeds)
    assert not backends_of(executor, "BatchNormOp")
    assert error(got, want) < 1e-5


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_network_stays_channels_last(rank):
    def weight(*shape):
        return ht.init.he_normal((*shape, *[3] * rank))

    (x,), feeds = slots(np.ones((2, 3, *[10] * rank), np.float32))
    h = ht.conv_op(x, weight(8, 3), ht.init.ones((8,)), padding="same")
    h = ht.relu_op(ht.batch_normalization_op(h, ht.init.ones((8,)), ht.init.zeros((8,))))
    h = ht.conv_transpose_op(ht.max_pool_op(h, 2), weight(8, 6), ht.init.ones((6,)), stride=2)
    h = ht.adaptive_avg_pool_op(ht.avg_pool_op(h, 2, ceil_mode=True), 4)
    loss = ht.reduce_mean_op(ht.adaptive_avg_pool_op(h, 1), None)
    executor = ht.Executor([loss, ht.optim.SGDOptimizer(0.1).minimize(loss)])
    executor.run(feed_dict=feeds)
    assert {step.backend for step in cases.window_steps(executor)} == {"numba"}
    copied = [step.inputs[0].shape for step in executor.plan().steps if step.op_type == "ReorderOp"]
    assert [shape for shape in copied if shape[0] == 2] == [feeds[x].shape]


def test_a_transposed_convolution_may_use_winograd():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(s, np.float32) for s in [(8, 64, 16, 16), (64, 32, 3, 3), (32,)]]
    inputs, feeds = slots(*arrays)
    (got,), executor = run([ht.conv_transpose_op(*inputs, padding=1)], feeds)
    assert "winograd" in cases.window_steps(executor)[0].implementation.lower()
    want = torch.conv_transpose2d(*(torch.tensor(np.float64(a)) for a in arrays), padding=1)
    assert error(got, want) < 2e-5


def test_same_padding_follows_each_feed():
    x, weight = ht.placeholder_op("x"), ht.init.ones((1, 1, 4, 4))
    executor = ht.Executor([ht.conv2d_op(x, weight, "same", 2)])
    for size, first_row in [(4, [9, 9]), (5, [9, 12, 6])]:
        (y,) = executor.run("default", None, {x: np.ones((1, 1, size, size))}, True)
        assert y[0, 0, 0].tolist() == first_row


def test_free_sizes_stay_free():
    x, weight = ht.placeholder_op("x", shape=(None, 2, None, 9)), ht.init.ones((2, 2, 3, 3))
    assert ht.conv_op(x, weight, stride=2, padding="same").static_shape == (None, 2, None, 5)
    assert ht.conv_transpose_op(x, weight, stride=2).static_shape == (None, 2, None, 19)
    assert ht.max_pool_op(x, 2, ceil_mode=True).static_shape == (None, 2, None, 5)
    assert ht.adaptive_avg_pool_op(x, (4, None)).static_shape == (None, 2, 4, 9)


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda x, w: ht.conv_op(x, w, padding="full"), ht.GraphError, '"same", "valid".*\'full\''),
        (lambda x, w: ht.conv_op(x, w, padding=-1), ht.GraphError, "padding must be 0 or more"),
        (lambda x, w: ht.conv_op(x, w, padding=(2, 0)), ht.ShapeError, r"\[\(low, high\)\]"),
        (lambda x, w: ht.conv_op(x, w, padding=[(1, 2, 3)]), ht.GraphError, "padding must be"),
        (lambda x, w: ht.conv_op(x, w, stride="same"), ht.GraphTypeError, "stride.*'same'"),
        (lambda x, w: ht.conv_op(x, w, stride=(1,) * 4), ht.GraphError, "1 to 3 spatial axes"),
        (lambda x, w: ht.conv_op(x, w, stride=(1, 1), dilation=(1,) * 3), ht.GraphError, "stride"),
        (lambda x, w: ht.conv_op(x, w, dilation=9), ht.ShapeError, "must fit"),
        (lambda x, w: ht.conv_op(x, w, groups=3), ht.ShapeError, "3 groups must divide"),
        (lambda x, w: ht.conv_op(x, w, groups=2), ht.ShapeError, "expects 8 input channels"),
        (lambda x, w: ht.conv_op(x, w, w), ht.ShapeError, r"bias must have shape \(4,\)"),
        (lambda x, w: ht.conv_op(x, None), ht.GraphTypeError, "must be a node"),
        (lambda x, w: ht.conv_op(x, ht.init.ones((4, 4, 1, 1))), ht.ShapeError, "rank 3"),
        (lambda x, w: ht.conv2d_op(x, w), ht.ShapeError, "rank 4"),
        (lambda x, w: ht.conv_transpose_op(x, w, output_padding=1), ht.GraphError, "less than"),
        (lambda x, w: ht.conv_transpose_op(x, w, padding=5), ht.ShapeError, "leave no output"),
        (
            lambda x, w: ht.conv_transpose_op(x, w, stride=2, padding="same", output_padding=1),
            ht.GraphError,
            "output_padding must be 0",
        ),
        (lambda x, w: ht.max_pool_op(x, 2, padding=2), ht.GraphError, "smaller than the kernel"),
        (lambda x, w: ht.max_pool_op(x, 0), ht.GraphError, "kernel_size must be 1 or more"),
        (lambda x, w: ht.max_pool_op(x, (2, 2)), ht.ShapeError, "rank 4"),
        (lambda x, w: ht.max_pool_op(x, 2, ceil_mode="no"), ht.GraphTypeError, "ceil_mode"),
        (lambda x, w: ht.avg_pool_op(ht.init.ones((4, 4)), 2), ht.ShapeError, r"\(N, C, L\)"),
        (lambda x, w: ht.adaptive_avg_pool_op(x, 0), ht.GraphError, "output_size must be 1"),
        (lambda x, w: ht.adaptive_avg_pool_op(x, (2, 2)), ht.ShapeError, "rank 4"),
    ],
)
def test_bad_arguments(build, kind, message):
    with pytest.raises(kind, match=message) as caught:
        build(ht.placeholder_op("x", shape=(None, 4, 8)), ht.init.ones((4, 4, 3)))
    assert "test_windows.py" in str(caught.value)
