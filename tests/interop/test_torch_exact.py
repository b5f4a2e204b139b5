"""Values and gradients that PyTorch's own samples do not reach, and the way on to ONNX."""

import numpy as np
import pytest
from support import error, run

import hetu_bn as ht

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch_checks import assert_close, feeds_for  # noqa: E402

NUMPY = {"backends": ["numpy"]}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def computed(function, *inputs):
    model = ht.from_torch(Function(function), inputs)
    return run(model.outputs, feeds_for(model, inputs), **NUMPY)[0]


def gradient_of(model, x):
    """Of the sum of all outputs' sines, by the first input."""
    floats = [y for y in model.outputs if y.dtype.kind == "f"]
    wanted = ht.gradients(ht.sum_op([ht.sin_op(y).sum() for y in floats]), model.inputs[:1])
    return run(wanted, {model.inputs[0]: x.numpy()}, **NUMPY)[0][0]


def gradient_in_pytorch(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(sum(y.sin().sum() for y in function(x) if y.requires_grad), x)[0]


def test_integers_are_exact():
    def function(n):
        at = torch.tensor([1, 0, 2])
        return [
            *(n % 1000, n // 10**9, n.fmod(-7), n**39, n.int() ** 7, 3 ** (n % 40), n.cumsum(0)),
            *(torch.zeros_like(n).index_put((at,), n), n.index_add(0, at // 2, n), n >> 3 ^ n),
            *(F.pad(n, (1, 1), value=2**53), F.max_pool2d(n[None, None], (1, 2)), *n.topk(2)),
        ]

    n = torch.tensor([2**63 - 1, 2**53 + 1, -(2**60) - 77])
    for got, expected in zip(computed(function, n), function(n), strict=True):
        np.testing.assert_array_equal(got, expected.numpy(), strict=True)


def test_a_convolution_of_integers_is_refused():
    with pytest.raises(ht.UnsupportedError, match="conv1d: integers would be rounded"):
        computed(lambda n: F.conv1d(n, n), torch.ones(2, 2, 3, dtype=torch.int64))


def test_of_two_writes_to_one_place_the_last_stays():
    places, values = torch.tensor([[1, 1], [0, 0]]), torch.tensor([[2.0, 6.0], [np.inf, 3.0]])
    (got,) = computed(lambda at, new: torch.ones_like(new).scatter(1, at, new), places, values)
    assert got.tolist() == [[1, 6], [3, 1]]


def test_ops_that_we_decompose_also_write_in_place():
    def function(x):
        y, places = x * 1, torch.tensor([2, 0])
        y.index_fill_(1, places, 5)
        y.put_(places + 1, x[0, :2])
        return y

    assert_close(computed(function, normal(2, 3)), function(normal(2, 3)), 1e-7)


@pytest.mark.parametrize("dim", [-3, -2, -1, 1])
def test_weight_norm_takes_any_dim(dim):
    torch.manual_seed(0)
    layer, x = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 3, 2), dim=dim), normal(2, 4, 5)
    assert_close(computed(layer, x), layer(x), 1e-5)


def test_circular_padding_wraps_what_cropping_has_left():
    (got,) = computed(lambda x: F.pad(x, (-1, 2), "circular"), torch.arange(8.0).view(2, 1, 4))
    assert got[0, 0].tolist() == [1, 2, 3, 1, 2]


def test_float16_does_not_overflow_between_an_ops_steps():
    def function(x):
        rows = x[None, :, :200] * 3
        attended = F.scaled_dot_product_attention(rows, rows, rows)
        return x.var(1), x.std(), (x * 0).logsumexp(1), attended

    x = (normal(2, 70_000) * 10).half()
    assert_close(computed(function, x), [y.half() for y in function(x.float())], 2e-3)


def test_binary_cross_entropy_of_a_saturated_sigmoid():
    def function(x):
        labels = torch.tensor([1.0, 0.0, 0.0, 1.0, 0.0])
        return [F.binary_cross_entropy(x.sigmoid(), labels, reduction="none")]

    x = torch.tensor([20.0, 20.0, -200.0, -200.0, 1.0])
    got = gradient_of(ht.from_torch(Function(function), (x,)), x)
    assert error(got, gradient_in_pytorch(function, x)) < 1e-6


def test_distances_between_wide_rows_far_from_the_origin():
    def function(x):
        return [torch.cdist(x, x)]

    x = normal(2, 30, 40) + 100
    (got,), exact = computed(function, x), (x[:, :, None] - x[:, None]).norm(dim=-1)
    assert np.abs(got - exact.numpy()).max() < 1e-4
    expected = gradient_in_pytorch(lambda x: [(x[:, :, None] - x[:, None]).norm(dim=-1)], x)
    assert error(gradient_of(ht.from_torch(Function(function), (x,)), x), expected) < 1e-4


def test_sizes_stay_free_where_they_are_an_ops_arguments():
    def function(x):
        height, width = x.shape[2:]
        return [
            F.interpolate(x[..., ::2, ::2], (height, width), mode="bilinear"),
            *(x.roll(width // 2, 3), x.unfold(2, 2, 2), x.var((2, 3)), x.topk(width // 2)[0]),
            F.pad(x, (-1, width // 2, height // 2, 0), "circular"),
            F.pad(x, (1, width // 2, height // 2, 0), "reflect"),
        ]

    model, x = ht.from_torch(Function(function), (normal(2, 3, 6, 8),)), normal(3, 3, 9, 7)
    assert_close(run(model.outputs, {model.inputs[0]: x.numpy()}, **NUMPY)[0], function(x), 1e-5)


def point_cloud(x):
    """What both of PyTorch's exporters can write, but for `cdist`, which only the older one can."""
    unit = x.tanh() * 0.9
    return [
        *(*x.topk(2, 1), *x.topk(3, -1, largest=False), *x.sort(1, descending=True), x.argsort()),
        *(unit.asin(), unit.acos(), x.atan(), x.atan2(x.flip(1)), torch.cdist(x, unit + 3)),
    ]


def more_ops(x):
    nearest = torch.cdist(x, x, 1).topk(2, largest=False)[1]
    return [
        *(*point_cloud(x), x.asinh(), (x.abs() + 1).acosh(), (x / 9).atanh(), x.cumsum(1)),
        *(x.scatter(2, nearest % 3, 5.0), x.scatter_add(2, nearest % 3, x[..., :2])),
        *(*F.max_pool1d(x, 2, return_indices=True), *F.adaptive_max_pool2d(x, 2, True)),
        F.binary_cross_entropy(x.sigmoid(), x.detach().cos().abs()),
    ]


@pytest.mark.slow
def test_they_are_exported_with_free_sizes(tmp_path):
    pytest.importorskip("onnx", reason="needs the onnx extra")
    ort = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    model, x = ht.from_torch(Function(more_ops), (normal(2, 6, 3),)), normal(3, 30, 3)
    ht.onnx.export(ht.Executor(model.outputs), model.inputs, model.outputs, tmp_path / "m.onnx")
    session = ort.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    assert_close(session.run(None, {model.inputs[0].name: x.numpy()}), more_ops(x), 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_they_load_from_onnx_with_gradients(tmp_path):
    pytest.importorskip("onnx", reason="needs the onnx extra")
    x = normal(2, 6, 3)
    torch.onnx.export(Function(point_cloud), (x,), tmp_path / "m.onnx", dynamo=False)
    model = ht.onnx.load(tmp_path / "m.onnx")
    assert_close(run(model.outputs, {model.inputs[0]: x.numpy()}, **NUMPY)[0], point_cloud(x), 1e-5)
    assert error(gradient_of(model, x), gradient_in_pytorch(point_cloud, x)) < 1e-5
