"""`from_torch`: modes, state, the free batch, and what it says when it cannot convert."""

import copy
import subprocess
import sys

import numpy as np
import pytest
from support import backends_of, error, run

import hetu_bn as ht

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch_checks import NUMPY, Net, assert_close, check_module, feeds_for  # noqa: E402


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def small(**norm):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3), nn.BatchNorm1d(3, **norm)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, **norm), nn.ReLU(True), *head)


def test_batch_norm_arrives_as_batch_norm_and_is_folded_in_inference():
    module = small(momentum=0.3, eps=1e-3)
    model, executor = check_module(module, torch.randn(5, 3, 6, 6))
    assert backends_of(executor, "BatchNormOp", "train") == {"numba"}
    assert backends_of(executor, "Conv2dOp", "train") in ({"numba"}, {"onednn"})
    assert [step.op_type for step in executor.plan().steps].count("BatchNormOp") == 0
    assert executor.state_dict().keys() == module.state_dict().keys() <= model.nodes.keys()
    assert (model.inputs[0].shape, model.outputs[0].shape) == ((None, 3, None, None), (None, 3))


@pytest.mark.parametrize(
    "norm", [{"momentum": None}, {"affine": False, "track_running_stats": False}], ids=str
)
def test_batch_norms_options(norm):
    module = small(**norm)
    module(torch.randn(4, 3, 6, 6))
    check_module(module, torch.randn(5, 3, 6, 6), **NUMPY)


def test_padding_before_a_convolution_costs_no_copy():
    module = nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(3, 4, 3, 2, (0, 1)))
    _, executor = check_module(module, torch.randn(3, 3, 6, 6), **NUMPY)
    assert "PadOp" not in [step.op_type for step in executor.plan().steps]


def test_frozen_batch_norm_keeps_its_state():
    module, x = small(), torch.randn(4, 3, 6, 6)
    module(x + 1)
    model = ht.from_torch(module, (x,), freeze_batch_norm=True)
    results, executor = run(model.outputs, feeds_for(model, x), inference=False, **NUMPY)
    assert_close(results, module.eval()(x), 1e-5)
    for name, value in executor.state_dict().items():
        assert np.array_equal(value, module.state_dict()[name])


def test_the_module_is_left_as_it_was_and_shares_no_memory():
    module, x = small(momentum=None), torch.randn(1, 3, 6, 6)
    module[1].eval()
    before, state = copy.deepcopy(module), torch.get_rng_state()
    model = ht.from_torch(module, (x,))
    assert [(m.training, getattr(m, "momentum", 0)) for m in module.modules()] == [
        (m.training, getattr(m, "momentum", 0)) for m in before.modules()
    ]
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), before.state_dict(), atol=0, rtol=0)
    nn.init.zeros_(module[0].weight)
    for batch in x, torch.randn(3, 3, 6, 6):
        results, _ = run(model.outputs, feeds_for(model, batch), **NUMPY)
        assert_close(results, before.eval()(batch), 1e-5)


def test_tied_weights_stay_tied_and_frozen_ones_frozen():
    def forward(self, x):
        return self.norm(self.b(self.norm(self.c(self.a(x)))))

    linears = {name: nn.Linear(4, 4) for name in ("a", "b", "c", "unused")}
    module = Net(forward, norm=nn.BatchNorm1d(4), **linears)
    module.b.weight = module.a.weight
    module.c.requires_grad_(False)
    model, executor = check_module(module, torch.randn(6, 4), **NUMPY)
    assert model.nodes["a.weight"] is model.nodes["b.weight"]
    assert not {"c.weight", "b.weight"} & {node.name for node in executor.param_nodes}


def test_code_that_branches_on_the_mode_runs_only_its_own_branch():
    def forward(self, x):
        y = self.first(x)
        y = self.norm(y).tanh() if self.training else self.other(y).abs().sqrt() * 0 + y
        y = self.last(y)
        return (y, self.extra(y)) if self.training else y.softmax(1)[:, :2]

    linears = {name: nn.Linear(4, 4) for name in ("first", "other", "last", "extra")}
    nn.init.zeros_(linears["other"].weight), nn.init.zeros_(linears["other"].bias)
    _, executor = check_module(
        Net(forward, norm=nn.BatchNorm1d(4), **linears), torch.randn(6, 4), optimize=False, **NUMPY
    )
    kinds = [step.op_type for step in executor.plan("train").steps]
    assert not {"SoftmaxOp", "SqrtOp"} & set(kinds)


def test_a_modules_own_train_method_counts():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    check_module(Frozen(*small()), torch.randn(5, 3, 6, 6), **NUMPY)


def test_random_layers_follow_the_run_unless_they_are_always_on():
    def forward(self, x):
        keep = x.new_empty(x.shape[0], 1, 1, 1).bernoulli_(0.5) / 0.5 if self.training else 1
        return self.plain(x), self.planes(x), x * keep, F.dropout(x, 0.5), torch.randn_like(x)

    x = torch.ones(400, 4, 2, 2)
    model = ht.from_torch(Net(forward, plain=nn.Dropout(0.75), planes=nn.Dropout2d()), (x[:2],))
    (*off, always, noise), executor = run(model.outputs, feeds_for(model, x), seed=0, **NUMPY)
    assert np.all(np.array(off) == 1) and set(always.flat) == {0, 2}
    assert abs(noise.std() - 1) < 0.05
    plain, planes, samples, _, again = map(
        np.asarray, executor.run(feed_dict=feeds_for(model, x), inference=False)
    )
    assert set(plain.flat) == {0, 4} and abs(plain.mean() - 1) < 0.1
    assert planes.std((2, 3)).max() == 0 < planes.std(1).max()
    assert samples.std((1, 2, 3)).max() == 0 < samples.std()
    assert not np.array_equal(noise, again)


def test_random_integers_and_ranges():
    module = Net(lambda self, x: (torch.randint(2, 5, x.shape), x.clone().uniform_(-3, -2)))
    model = ht.from_torch(module, (torch.ones(2, 3),))
    (whole, real), _ = run(model.outputs, {model.inputs[0]: np.ones((50, 3))}, seed=0, **NUMPY)
    assert set(whole.flat) == {2, 3, 4} and whole.dtype == np.int64
    assert -3 <= real.min() < -2.9 and -2.1 < real.max() < -2


def test_writes_through_views_and_behind_autograds_back():
    def forward(self, x):
        y = self.a(x) * 1
        early, row = y[:, :2], y[:, 1]
        y[:, 1:3] += x[:, :2]
        y.t()[::2].mul_(3)
        y.view(-1, 2, 2)[:, 1].sub_(1)
        with torch.no_grad():
            scale, view = y.abs().mean(), self.a.weight.t()
            y[:, 0].clamp_(-0.5, 0.5)
        z = (y * 1).detach()
        z += self.a.bias
        canvas = x.new_zeros(x.shape[0], 6)
        canvas[:, 1:5] = y
        return early * 1, row * 1, y * scale, z, x @ view + y, canvas

    check_module(Net(forward, a=nn.Linear(4, 4)), torch.randn(5, 4), **NUMPY)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_buffers_that_the_module_updates():
    def forward(self, x):
        y = self.instance(self.new(self.old(self.weighted(x))))
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * y.detach().abs().mean()
            self.peak.data = y.data.max()
            self.peak.data.mul_(2)
        return (y - self.mean) / self.peak / self.instance.weight.data.sum()

    module = Net(
        forward,
        weighted=nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 1)),
        old=nn.utils.spectral_norm(nn.Conv1d(4, 4, 1)),
        new=nn.utils.parametrizations.spectral_norm(nn.Conv1d(4, 4, 3)),
        instance=nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    )
    module.register_buffer("peak", torch.tensor(3.0))
    module.register_buffer("mean", torch.tensor(0.5))
    check_module(module, torch.randn(5, 3, 8), **NUMPY)


def test_sizes_that_follow_from_the_batch():
    def forward(self, x, pair):
        y = self.a(x.view(len(x), -1)) / x.size(0) ** 0.5 + pair["offset"]
        first, second = y.chunk(2)
        picked = y[torch.arange(y.size(0)), pair["index"]]
        return {"halves": torch.cat([second, first]), "none": None, "rest": [y[:3], y[-1], picked]}

    pair = {"offset": torch.randn(7, 4), "index": torch.arange(7) % 4}
    check_module(Net(forward, a=nn.Linear(6, 4)), torch.randn(7, 2, 3), pair, **NUMPY)


@pytest.mark.parametrize(("condition", "refused"), [(lambda n: n == 1, 1), (lambda n: n > 4, 5)])
@pytest.mark.filterwarnings("ignore:.*only batches of 1")
def test_a_batch_that_would_take_another_path_is_refused(condition, refused):
    module = Net(lambda self, x: x + 1 if condition(x.size(0)) else x * 2)
    model = ht.from_torch(module, (torch.ones(2, 3),))
    assert run(model.outputs, {model.inputs[0]: np.full((3, 3), 2)}, **NUMPY)[0][0].min() == 4
    with pytest.raises(ht.ShapeError, match="traced for .*batch"):
        run(model.outputs, {model.inputs[0]: np.ones((refused, 3))}, **NUMPY)
    model = ht.from_torch(module, (torch.ones(refused, 3),))
    assert run(model.outputs, {model.inputs[0]: np.full((refused, 3), 2)}, **NUMPY)[0][0].max() == 3


def test_one_error_names_every_unsupported_op_and_its_module():
    spectrum, gamma = Net(lambda self, x: torch.fft.rfft(x).abs()), Net(lambda self, x: x.digamma())
    module = nn.Sequential(nn.Linear(4, 4), nn.Sequential(spectrum, nn.ReLU()), gamma)
    with pytest.raises(ht.UnsupportedError, match=r"(?s)fft_rfft: .*'1\.0', a Net.*digamma: .*'2'"):
        ht.from_torch(module, (torch.ones(2, 4),))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "cannot be traced in inference mode"),
        (lambda self, x: x * np.random.rand(), "NumPy's random numbers"),
        (lambda self, x: x[x > 0], "depends on the values"),
        (
            lambda self, x: self.norm(x) + self.norm.running_mean,
            "read after batch norm has updated",
        ),
    ],
)
def test_what_a_trace_cannot_follow_is_refused(function, message):
    module = Net(function, norm=nn.BatchNorm1d(3)).eval()
    with pytest.raises(ht.UnsupportedError, match=message):
        ht.from_torch(module, (torch.ones(2, 3),))
    assert not module.training


def test_a_module_that_can_be_traced_only_in_inference_serves_only_for_that():
    module = Net(lambda self, x: x * np.random.rand() if self.training else x * 2)
    with pytest.warns(UserWarning, match="only inference will run"):
        model = ht.from_torch(module, (torch.ones(2, 3),))
    feeds = {model.inputs[0]: np.ones((1, 3))}
    assert run(model.outputs, feeds, **NUMPY)[0][0].sum() == 6
    with pytest.raises(ht.UnsupportedError, match="training mode: .*NumPy's random numbers"):
        run(model.outputs, feeds, inference=False, **NUMPY)


def test_copy_to_tells_two_models_apart_and_writes_all_or_nothing():
    modules, x = [nn.Linear(3, 2), nn.Linear(3, 2)], torch.ones(2, 3)
    first, second = (ht.from_torch(module, (x,)) for module in modules)
    executor = ht.Executor(first.outputs + second.outputs)
    target = nn.Linear(3, 2)
    second.copy_to(target, executor)
    assert torch.equal(target.weight, modules[1].weight)
    wider = nn.Linear(4, 2)
    with pytest.raises(ht.StateError, match=r"'weight' has shape \(2, 3\), but \(2, 4\)"):
        second.copy_to(wider, executor)
    assert not torch.equal(wider.bias, modules[1].bias)
    with pytest.raises(ht.StateError, match="no variable of this model"):
        second.copy_to(target, ht.Executor(first.outputs))
    with pytest.raises(ht.GraphTypeError, match="a torch.nn.Module"):
        ht.from_torch(print, (x,))
    with pytest.raises(ht.GraphTypeError, match="a tuple of tensors"):
        ht.from_torch(target, (x.numpy(),))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_types_go_in_and_come_back(dtype):
    module, x = small().to(dtype).eval(), torch.randn(3, 3, 6, 6).to(dtype)
    model = ht.from_torch(module, (x,))
    (y,), executor = run(model.outputs, feeds_for(model, x.double()), **NUMPY)
    assert f"torch.{y.dtype}" == str(dtype)
    assert error(y, module(x).double().detach()) < (1e-12 if dtype == torch.float64 else 3e-2)
    model.copy_to(other := small().to(dtype), executor)
    torch.testing.assert_close(other.state_dict(), module.state_dict(), atol=0, rtol=0)


def test_autocast_reaches_the_converted_layers():
    module, x = small().eval(), torch.randn(3, 3, 6, 6)
    with ht.autocast("bfloat16"):
        model = ht.from_torch(module, (x,))
    (y,), _ = run(model.outputs, feeds_for(model, x), **NUMPY)
    assert y.dtype.name == "bfloat16" and error(y, module(x).detach()) < 3e-2


def test_a_converted_module_exports_to_onnx(tmp_path):
    ort = pytest.importorskip("onnxruntime", reason="needs onnxruntime")

    def forward(self, x):
        y = self.body(x)
        y = y * 2 if self.training or x.size(0) > 8 else y
        return torch.cat([y, self.token.expand(x.size(0), -1)], 1)[: x.size(0) // 2 + 1] / x.size(0)

    module, x = (
        Net(forward, body=small(), token=nn.Parameter(torch.randn(1, 2))),
        torch.randn(9, 3, 6, 6),
    )
    model = ht.from_torch(module, (x[:2],))
    ht.onnx.export(ht.Executor(model.outputs), model.inputs, model.outputs, tmp_path / "model.onnx")
    session = ort.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert_close(
        session.run(None, {model.inputs[0].name: x[:5].numpy()}), module.eval()(x[:5]), 1e-5
    )
    with pytest.raises(Exception, match="Reshape"):
        session.run(None, {model.inputs[0].name: x.numpy()})


def test_importing_hetu_bn_does_not_import_pytorch():
    code = "import sys, hetu_bn; hetu_bn.from_torch; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_sparse_tensor_is_refused():
    with pytest.raises(ht.UnsupportedError, match="'example 0' is sparse"):
        ht.from_torch(nn.ReLU(), (torch.eye(2).to_sparse(),))
    with pytest.raises(ht.UnsupportedError, match="to_sparse"):
        ht.from_torch(Net(lambda _, x: x.to_sparse()), (torch.eye(2),))


def test_another_release_of_pytorch_gets_a_message(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ht.UnsupportedError, match=r"needs PyTorch 2.13 or 2.14, got 2.9.1"):
        ht.from_torch(nn.ReLU(), (torch.ones(2, 3),))
