"""Layers."""

import ml_dtypes
import numpy as np
import pytest
from against_pytorch import assert_agrees
from support import error, run, slots

import hetu_bn as ht
from hetu_bn import init, layers

X = np.random.default_rng(0).normal(1, 2, (4, 3, 6, 8)).astype(np.float32)


@pytest.mark.parametrize("bias", [True, False])
def test_conv2d(bias):
    (x,), feeds = slots(X)
    layer = layers.Conv2d(3, 5, (3, 2), (2, 1), (0, 1), bias=bias, activation="relu", name="c")
    executor = ht.Executor([layer(x)])
    assert list(executor.state_dict()) == ["c_weight", "c_bias"][: 1 + bias]
    if bias:
        executor.load_dict({"c_bias": np.arange(5)}, strict=False)
    padded = np.pad(X, [(0, 0), (0, 0), (0, 0), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::2]
    exact = np.einsum("nchwij,ocij->nohw", windows, executor.state_dict()["c_weight"])
    exact += bias * np.arange(5).reshape(5, 1, 1)
    assert error(executor.run(feed_dict=feeds)[0], np.maximum(exact, 0)) < 1e-5


@pytest.mark.parametrize("bias", [True, False])
def test_linear_shares_its_variables_between_calls(bias):
    (x,), feeds = slots(X[0, 0])
    layer = layers.Linear(8, 8, init.GenHeNormal(), bias, ht.tanh_op)
    executor = ht.Executor([layer(layer(x))])
    assert list(executor.state_dict()) == ["linear_weight", "linear_bias"][: 1 + bias]
    if bias:
        executor.load_dict({"linear_bias": np.ones(8)}, strict=False)
    w = executor.state_dict()["linear_weight"]
    exact = np.tanh(np.tanh(X[0, 0] @ w + bias) @ w + bias)
    assert error(executor.run(feed_dict=feeds)[0], exact) < 1e-5


def test_a_given_weight_is_in_by_out():
    (x,), feeds = slots(X[0, 0])
    (y,), _ = run([layers.Linear(8, 2, ht.Variable("w", np.eye(8, 2)))(x)], feeds)
    np.testing.assert_array_equal(y, X[0, 0, :, :2])


def test_batch_norm_keeps_one_set_of_statistics_and_takes_the_ops_keywords():
    (x,), feeds = slots(X)
    layer = layers.BatchNorm(8, bias=False, name="bn", momentum=0.5, eps=1, data_format="NHWC")
    (y, _), executor = run([layer(x), layer(x + 4)], feeds, inference=False)
    mean, var = X.mean((0, 1, 2)), X.var((0, 1, 2))
    assert error(y, (X - mean) / np.sqrt(var + 1)) < 1e-5
    state = executor.state_dict()
    assert set(state) == {"bn_weight", "bn_running_mean", "bn_running_var"}
    assert error(state["bn_running_mean"], mean / 4 + (mean + 4) / 2) < 1e-5
    (frozen,), _ = run([layer(x, training=False)], feeds, inference=False)
    assert error(frozen, X / 2**0.5) < 1e-6


def test_batch_norm_statistics_do_not_depend_on_where_it_was_first_used():
    layer = layers.BatchNorm(3, scale=False, bias=False, momentum=None)
    layer(ht.placeholder_op("unused"))
    (x,), feeds = slots(X)
    _, executor = run([layer(x)], feeds, inference=False)
    assert error(executor.state_dict()["batchnorm_running_mean"], X.mean((0, 2, 3))) < 1e-5


@pytest.mark.parametrize("dtype, kept", [(np.float64, np.float64), (ml_dtypes.bfloat16, "f4")])
def test_batch_norm_statistics_suit_the_data(dtype, kept):
    layer = layers.BatchNorm(3)
    assert layer(ht.placeholder_op("x", dtype=dtype)).dtype == dtype
    assert layer.running_var.dtype == kept


def test_layers_without_variables():
    (x,), feeds = slots(X)
    chain = layers.Sequence(layers.Relu(), layers.Identity(), layers.Reshape((4, -1)), ht.sqrt_op)
    pools = layers.MaxPool2d(2, 2), layers.AvgPool2d((3, 2), (3, 2))
    (flat, highest, mean), _ = run([layer(x) for layer in (chain, *pools)], feeds)
    assert error(flat, np.maximum(X, 0).reshape(4, -1) ** 0.5) < 1e-6
    assert error(highest, X.reshape(4, 3, 3, 2, 4, 2).max((3, 5))) == 0
    assert error(mean, X.reshape(4, 3, 2, 3, 4, 2).mean((3, 5))) < 1e-6


def test_dropout_takes_the_share_to_drop():
    (x,), feeds = slots(np.ones(4000, np.float32))
    (y,), _ = run([layers.DropOut(0.2)(x)], feeds, inference=False, seed=0)
    assert set(y) == {0, 1.25} and np.mean(y == 0) == pytest.approx(0.2, abs=0.03)
    assert layers.DropOut(0)(x) is x


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: layers.Conv2d(0, 1, 1), "in_channels must be"),
        (lambda: layers.Linear(1, 1, activation="gelu"), "activation must be"),
        (lambda: layers.Linear(1, 1, initializer=0.1), "initializer must be"),
        (lambda: layers.Linear(1, 2, init.ones((2, 1))), r"must be of shape \(1, 2\)"),
        (lambda: layers.GroupNorm(4, 6), "num_groups must be a divisor of 6"),
        (lambda: layers.Embedding(3, 2, init.ones((2, 3))), r"must be of shape \(3, 2\)"),
        (lambda: layers.MultiHeadAttention(6, 4, 5), "num_heads must be a divisor"),
        (lambda: layers.LayerNorm(3, 1e-5), "scale must be True or False"),
        (lambda: layers.MSELoss("average"), "reduction must be"),
        (lambda: layers.SumLayers([]), "layers must be"),
        (lambda: layers.SumLayers([ht.relu_op])([init.ones(1)] * 2), "one for each of 1 layers"),
        (lambda: layers.DropOut(1), "p must be below 1"),
        (lambda: layers.Sequence(layers.Relu), "each layer must be"),
    ],
)
def test_bad_arguments_point_at_the_users_line(make, message):
    with pytest.raises(ht.GraphError, match=f"(?s){message}.*test_layers.py"):
        make()


def test_a_misspelt_batch_norm_keyword_fails_at_once():
    with pytest.raises(TypeError, match="momentun"):
        layers.BatchNorm(3, momentun=0.5)


@pytest.mark.parametrize(
    ("name", "axes", "settings"),
    [
        ("Conv1d", 1, {"padding": "same", "dilation": 2}),
        ("Conv2d", 2, {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}),
        ("Conv3d", 3, {"stride": 2, "padding": (0, 1, 2)}),
        ("ConvTranspose2d", 2, {"stride": 2, "padding": 1, "output_padding": (1, 0), "groups": 2}),
    ],
)
def test_convolutions_take_pytorchs_weights(name, axes, settings):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs, image = getattr(torch.nn, name)(4, 6, 3, **settings), torch.randn(2, 4, *[7] * axes)
    x = ht.placeholder_op("x")
    executor = ht.Executor([getattr(ht.layers, name)(4, 6, 3, name="c", **settings)(x)])
    executor.load_dict({f"c_{key}": value.numpy() for key, value in theirs.state_dict().items()})
    (got,) = executor.run("default", None, {x: image.numpy()}, True)
    np.testing.assert_allclose(got, theirs(image).detach(), atol=1e-5)


def test_parameters_are_the_trainable_variables_each_once():
    layers = ht.layers
    shared, frozen = layers.Linear(2, 2, name="a"), ht.init.ones((2, 2), trainable=False)
    inner = layers.Sequence(layers.BatchNorm(2, bias=False, name="b"), shared, layers.Relu())
    tied = layers.Linear(2, 2, ht.transpose_op(ht.init.ones((2, 2), name="c")), bias=False)
    last = layers.Linear(2, 2, frozen, name="d")
    model = layers.Sequence(shared, inner, ht.tanh_op, layers.DropOut(), tied, last)
    model(ht.placeholder_op("x"))
    names = [variable.name for variable in model.parameters()]
    assert names == ["a_weight", "a_bias", "b_weight", "c", "d_bias"]
    assert layers.MaxPool2d(2, 2).parameters() == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": 4}, "divisor"),
        ({"padding": (2, 0)}, "low, high"),
        ({"stride": (1, 2)}, "stride"),
    ],
)
def test_a_convolution_checks_its_arguments_when_it_is_made(settings, message):
    with pytest.raises(ht.GraphError, match=message):
        ht.layers.Conv1d(4, 6, 3, **settings)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("GroupNorm", (3, 3), {}),
        ("LayerNorm", (8,), {"eps": 0.1}),
        ("Linear", (8, 2), {"weight_transpose": True}),
    ],
)
def test_layers_take_pytorchs_weights(name, arguments, options):
    torch = pytest.importorskip("torch")
    data = X[0, 0] if name == "Linear" else X
    theirs = getattr(torch.nn, name)(*arguments, **options if name != "Linear" else {})
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, generator=torch.Generator().manual_seed(0))
    (x,), feeds = slots(data)
    layer = getattr(layers, name)(*arguments, name="n", **options)
    executor = ht.Executor([layer(x)], backends=["numpy"])
    executor.load_dict({f"n_{key}": value.numpy() for key, value in theirs.state_dict().items()})
    assert error(executor.run(feed_dict=feeds)[0], theirs(torch.tensor(data)).detach()) < 1e-5
    assert [variable.name for variable in layer.parameters()] == ["n_weight", "n_bias"]


def test_which_variables_a_normalization_has_and_trains():
    model = layers.Sequence(
        layers.BatchNorm(2, "a"), layers.LayerNorm(2, False, name="b"), layers.GroupNorm(1, 2, 1, 0)
    )
    assert [variable.name for variable in model.parameters()] == ["a_weight", "a_bias", "b_bias"]
    state = ht.Executor([model(ht.placeholder_op("x"))]).state_dict()
    assert {name for name in state if name[0] != "a"} == {"b_weight", "b_bias"}


def test_an_embedding_table_can_be_a_linear_layers_weight():
    embed = layers.Embedding(5, 3, name="words")
    model = layers.Sequence(
        embed, layers.Linear(3, 5, embed.embedding_table, bias=False, weight_transpose=True)
    )
    (ids,), feeds = slots(np.float32([4, 0]))
    (scores,), executor = run([model(ids)], feeds, backends=["numpy"])
    (table,) = executor.state_dict().values()
    assert error(scores, table[[4, 0]] @ table.T) < 1e-6
    assert [variable.name for variable in model.parameters()] == ["words"]


@pytest.mark.parametrize("causal", [False, True])
def test_attention_agrees_with_pytorch(causal):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    arrays = [*rng.normal(size=(3, 2 * 5, 6)), rng.normal(size=(2, 1, 1, 5))]

    def theirs(q, k, v, mask):
        q, k, v = (x.reshape(2, 5, 3, 2).transpose(1, 2) for x in (q, k, v))
        scores = q @ k.mT / 2**0.5 + mask + torch.full((5, 5), -1e4).triu(1) * causal
        return (scores.softmax(-1) @ v).transpose(1, 2).reshape(10, 6)

    attention = layers.MultiHeadAttention(6, 3, 5, 0.5, causal)
    assert_agrees(attention, theirs, arrays, inference=True, backends=["numpy"])


@pytest.mark.parametrize("padding", [-1e4, -1e9, np.finfo(np.float32).min])
def test_causal_attention_never_sees_the_future(padding):
    data = np.float32(np.random.default_rng(0).normal(size=(5, 6)))
    (x, mask), feeds = slots(data, np.float32([[[[padding, padding, 0, 0, 0]]]]))
    y = layers.MultiHeadAttention(6, 3, 5, causal_mask=True)(x, x, x, mask)
    (before,), executor = run([y], feeds, backends=["numpy"], check_numerics=True)
    data[3:] *= 1e5
    np.testing.assert_array_equal(executor.run(feed_dict=feeds)[0].asnumpy()[:3], before[:3])


def test_hetus_containers():
    (x,), feeds = slots(a := X[0, 0])
    dense = layers.Linear(8, 8, init.GenZeros())
    branches = [layers.Relu(), layers.BatchSplitOnlyLayer(dense)]
    expected = {
        layers.Slice((1, 2), (3, -1))(x): a[1:4, 2:],
        layers.Concatenate(1)(x, -x): np.hstack([a, -a]),
        layers.Concatenate(0)([x]): a,
        layers.ConcatenateLayers(branches)(x): np.vstack([a.clip(0), 0 * a]),
        layers.SumLayers(branches)(x): a.clip(0),
        layers.SumLayers([ht.relu_op] * 2)([x, -x]): abs(a),
        layers.ReserveSplitLayer(layers.Mish())(x): a * np.tanh(np.logaddexp(a, 0)),
    }
    values, _ = run(list(expected), feeds, backends=["numpy"])
    assert max(map(error, values, expected.values())) < 1e-6
    assert layers.SumLayers(branches).parameters() == dense.parameters() != []


def test_hetus_losses_reduce_over_the_first_axis_only():
    p, t = np.random.default_rng(0).uniform(0.1, 0.9, (2, 4, 3))
    (x, y, labels), feeds = slots(p, t, np.array([2, 0, 1, 1]))
    logs = p - np.log(np.exp(p).sum(1, keepdims=True))
    expected = {
        layers.MSELoss()(x, y): ((p - t) ** 2).mean(0),
        layers.MSELoss("none")(x[:, :1], y[:, 0]): (p - t)[:, :1] ** 2,
        layers.MAELoss("sum")(x, y): abs(p - t).sum(0),
        layers.BCELoss(None)(x, y): -t * np.log(p) - (1 - t) * np.log(1 - p),
        layers.BCEWithLogitsLoss()(x, y): (np.logaddexp(p, 0) - p * t).mean(0),
        layers.SoftmaxCrossEntropyLoss()(x, labels): [-logs[range(4), feeds[labels]].mean()],
        layers.SoftmaxCrossEntropyLoss("sum", sparse=False)(x, y): [-(t * logs).sum()],
    }
    values, _ = run(list(expected), feeds, backends=["numpy"])
    assert max(map(error, values, expected.values())) < 1e-10
