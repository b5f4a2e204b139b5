"""Each of PyTorch's ops that `from_torch` takes, against PyTorch: values and gradients.

Tracing is the cost, so one module computes all the functions of a group.
"""

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch_checks import check_module  # noqa: E402

pytestmark = pytest.mark.slow
STEPS = torch.tensor([2, 0, 3])


def index_of(x):
    return x.detach().argmax(-1, keepdim=True)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


# Each function gets (N, 4, 6, 6).
GROUPS = {
    "arithmetic": lambda x: [
        *(x.add(x.cos(), alpha=2), 1 - x, 2 / (x * x + 1), x.div(0.7, rounding_mode="floor")),
        *(x.div(0.7, rounding_mode="trunc"), x % 0.7, x.fmod(0.7), x**3, 2**x, x.abs() ** x),
        *(x.lerp(x.sin(), 0.3), x.addcmul(x, x, value=2), -x, x.sign(), x.floor(), x.ceil()),
        *(x.round(), x.exp(), x.expm1(), x.abs().log1p(), x.abs().log2(), x.abs().log10()),
        *((x / 4).tan(), x.erf(), x.abs().rsqrt(), x.maximum(x.flip(1)), torch.min(x, x.flip(0))),
        *(x.clamp(-1, 0.5), x.clamp(max=x.flip(2)), x.clamp_min(0),
            (1 / x.relu().detach()).nan_to_num(0, 1)),
    ],
    "types": lambda x: [
        x + (n := (x * 3).long()),
        *(n // 2, n % 3, n / 2, n * 3 - 1, n * 0.5, -n, n.abs(), n > 0.5, n**2, n.clamp(-1, 2)),
        *(n + 2**60, n.sum(), (x > 0).sum(1), n.cumsum(1), x.double().mean(1), x.float() * n),
        *((x > 0) & (x < 1), (x > 0) ^ (n != 1), ~(x >= 0), x.logical_or(n), (x > 0) * x),
        *((x > 2).any(1), (x > -2).all(), torch.where(x > 0, x, 2), x.masked_fill(n == 0, -3)),
        *(x.sum(1, dtype=torch.float64), torch.cat([n, x], 1), x.isfinite(), x.type_as(n)),
    ],
    "activations": lambda x: [
        *(f(4 * x) for f in (F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.logsigmoid, F.gelu)),
        *(f(4 * x) for f in (F.silu, F.mish, F.hardswish, F.hardsigmoid, F.softplus, F.elu,
            F.selu)),
        *(f(x) for f in (F.softsign, F.tanhshrink, F.softshrink, F.hardshrink, F.glu)),
        *(F.celu(x, 2), F.elu(x, 0.5), F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1)),
        *(F.threshold(x, 0.5, 2), F.prelu(x, x[0, :, 0, 0]), x.softmax(1), x.log_softmax(-2)),
        *(F.hardtanh(x.round(), -1, 1) * x, F.relu6(x * 1, inplace=True), F.softmin(x, 0)),
    ],
    "reductions": lambda x: [
        *(x.sum(), x.mean((0, 2), True), x.amax((2, 3)), x.max(), *x.max(1), *x.min(2, True)),
        *(x.argmin(), x.argmax(1), x.prod(1), x.logsumexp(1), x.var(), x.var(0),
            x.std((2, 3), False)),
        *(*torch.var_mean(x, 1, correction=0), x.norm(), x.norm(1, 1), F.normalize(x), x.cumsum(2)),
        *(F.cosine_similarity(x, x.flip(2)), F.mse_loss(x, x.sin()), F.l1_loss(x, x.cos())),
        *(F.cross_entropy(x[..., 0, 0], x[..., 1, 1].argmax(1)), F.smooth_l1_loss(x, -x)),
        *(F.binary_cross_entropy_with_logits(x, x.detach().sigmoid()), F.one_hot(x.argmax(1), 4)),
    ],
    "shapes": lambda x: [
        *(x.permute(3, 0, 2, 1), x.mT, x.movedim(1, -1), x.flatten(0, 1), x.unflatten(1, (2, 2))),
        *(x[:, 1:, ::2, -3:-1], x[..., None, 2], x.narrow(2, 1, 3), *x.split([1, 3], 1),
            *x.unbind(1)),
        *(*x.chunk(4, 3), torch.stack([x, -x], 2), x.repeat(2, 1, 2, 1, 1), x.tile(2),
            x.roll(2, 0)),
        *(x.roll((1, -2), (2, 3)), x.roll(5), x.repeat_interleave(2, 1), x.unfold(2, 3, 2),
            x.tril()),
        *(x[:, :1].expand(-1, 3, -1, -1), x.triu(1), x.rot90(1, (2, 3)), x.diagonal(0, 2, 3)),
        *(F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2),
            x.new_ones(len(x))),
        *(F.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "replicate",
            "circular")),
        *(F.pad(x, (-1, 2), value=3), F.unfold(x, 3, 1, 1, 2), F.fold(x.flatten(2), 7, 2)),
    ],
    "indexing": lambda x: [
        *(x[:, STEPS], x[:, STEPS, :, STEPS - 1], x[:, :, STEPS, STEPS]),
        *(x.index_select(2, STEPS), x.gather(3, index_of(x)), x.scatter(3, index_of(x), 5.0)),
        *(x.scatter_add(3, index_of(x), x[..., :1]), assigned(x, x > 0, 2),
            assigned(x, (..., STEPS), x[..., :3])),
        *(F.embedding(index_of(x), x[0, 0], padding_idx=1), x.diagonal(-1, 3, 1)),
    ],
    "windows": lambda x: [
        F.conv2d(x, (w := x[:2, :2, :3, :2]), padding="same", dilation=2, groups=2),
        *(F.conv1d(x[:, 0], x[:2, 0, :, :2], stride=2), F.conv3d(x[:, None], w[:, None],
            padding=1)),
        *(F.conv_transpose2d(x[:, :2], w, w[0, :, 0, 0], 2, 1, 1), F.conv2d(x[0, :2], w)),
        *(F.max_pool2d(x, 3, 2, ceil_mode=True), F.max_pool1d(x[:, 0], 2), F.avg_pool3d(x, 2)),
        *(F.avg_pool2d(x, 3, 2, 1, False, False), F.avg_pool2d(x, 2, divisor_override=3)),
        *(F.adaptive_avg_pool2d(x, (4, None)), F.adaptive_max_pool2d(x, (1, 4)),
            F.lp_pool2d(x, 2, 2)),
        *(F.adaptive_max_pool1d(x[:, 0], 1), *F.max_pool2d(x, 3, 2, 1, return_indices=True)),
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        *(F.interpolate(x, (9, 4), mode=m) for m in ("nearest", "nearest-exact", "bicubic",
            "area")),
        F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
        F.interpolate(x[:, 0], scale_factor=0.7, mode="linear"),
        F.interpolate(x, 4, mode="bilinear", antialias=True),
        F.grid_sample(x, F.affine_grid(x[:, 0, :2, :3], x.shape, False), align_corners=False),
    ],
    "products": lambda x: [
        *(x @ x.mT, x @ x[0, 0, 0], torch.baddbmm(x[:, 0], x[:, 1], x[:, 2], beta=2, alpha=3)),
        *(torch.einsum("bchw,bdhw->bcd", x, x), torch.outer(x[0, 0, 0], x[1, 1, 1]),
            F.linear(x, x[0, 0])),
        *(F.layer_norm(x, (6, 6), x[0, 0], x[0, 1]), F.group_norm(x, 2, x[0, :, 0, 0]),
            F.rms_norm(x, (6,))),
        *(F.instance_norm(x), F.local_response_norm(x, 3)),
        F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], x > 1, scale=0.3, enable_gqa=True),
    ],
}  # fmt: skip


class Each(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain = function, nn.Parameter(torch.rand(4, 6, 6) + 0.5)

    def forward(self, x):
        return self.function(x * self.gain)


@pytest.mark.parametrize("group", GROUPS)
def test_functions(group):
    torch.manual_seed(0)
    x = torch.randn(3, 4, 6, 6, dtype=torch.float64)
    check_module(Each(GROUPS[group]).double(), x, tolerance=1e-6, backends=["numpy"])


def test_an_op_that_fixes_the_batch():
    module, x = Each(lambda x: x.take_along_dim(index_of(x)[:1], 3)), torch.randn(3, 4, 6, 6)
    with pytest.warns(UserWarning, match="only batches of 3"):
        model, _ = check_module(module, x, examples=(x,), backends=["numpy"])
    assert model.inputs[0].shape == x.shape


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True),
        lambda: nn.LSTM(4, 3, batch_first=True, bidirectional=True),
        lambda: nn.GRU(4, 3, 2, batch_first=True),
        lambda: nn.SyncBatchNorm(3),
    ],
    ids=["attention", "lstm", "gru", "sync_batch_norm"],
)
def test_layers_that_pytorch_spells_out(make):
    torch.manual_seed(0)
    check_module(make(), torch.randn(5, 3, 4), backends=["numpy"])
