"""Which tensors of an ONNX file train, and which share a variable."""

import copy
from pathlib import Path

import numpy as np
import pytest
from support import error

import hetu_bn as ht

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)


def merged_model():
    """As a tool that stores equal tensors once writes it. The later branch is added first."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 19]> model (float[N,4] x) => (float[N,1] y) {
            raised = Add(x, one)
            a = Gemm(raised, tied, zeros) b = BatchNormalization(a, ones, zeros, zeros, ones)
            c = Gemm(raised, other, zeros) d = BatchNormalization(c, ones, zeros, zeros, ones)
            e = Mul(d, b) f = MatMul(e, tied) g = Add(f, three) h = PRelu(g, slope)
            i = MatMul(h, head) y = Add(i, offset)
        }""")  # fmt: skip
    rng = np.random.default_rng(1)
    tensors = {"tied": rng.normal(size=(4, 4)), "other": rng.normal(size=(4, 4)), "one": [1]}
    tensors |= {"ones": np.ones(4), "zeros": np.zeros(4), "head": rng.normal(size=(4, 1))}
    for name, value in (tensors | {"three": [3], "slope": [0.25], "offset": [0]}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    return model


def trainer():
    loaded = ht.onnx.load(merged_model())
    (y,) = loaded.outputs
    step = ht.optim.AdamOptimizer(0.1).minimize((y * y).mean())
    executor = ht.Executor({"train": [step], "default": [y]}, backends=["numpy"])
    return executor, {loaded.inputs[0]: ROWS}


def test_each_norm_and_bias_has_its_own_variable_and_lone_constants_do_not_train():
    executor, _ = trainer()
    copies = {"ones", "ones#1", "zeros", "zeros#1", "zeros#2", "zeros#3"}
    others = {"tied", "other", "slope", "head", "offset"}
    assert {node.name for node in executor.param_nodes} == copies | others


@pytest.mark.parametrize("how", ["load", "load_dict"])
def test_a_checkpoint_from_when_they_were_one_variable_loads_whole(how):
    """Commit b48e2d3 saved it after three steps of `trainer()`, and then gave these results."""
    executor, feeds = trainer()
    saved = ht.checkpoint.read(FIXTURES / "merged_weights_v1.safetensors")
    if how == "load":
        executor.load(FIXTURES, "merged_weights_v1.safetensors")
    else:
        executor.load_dict(saved)
    expected = [0.033219, -0.382345, 3.488629, 0.34139, -0.696108, -0.531763]
    assert error(executor.run(feed_dict=feeds)[0].asnumpy()[:, 0], expected) < 1e-5
    state = executor.state_dict()
    assert [value for name, value in state.items() if name.endswith("/steps")] == [3]
    for name in ("ones#1", "zeros#3", "zeros#2/m", "tied/v", "one", "zeros:1", "ones:2"):
        former = name.replace("#1", "").replace("#2", "").replace("#3", "")
        np.testing.assert_array_equal(state[name], saved[former])
    executor.run("train", feed_dict=feeds)
    state = executor.state_dict()
    assert state["one"] == saved["one"] != 1
    assert not np.array_equal(state["ones"], state["ones#1"])


def test_a_checkpoint_of_today_must_have_every_copy():
    executor, _ = trainer()
    state = executor.state_dict()
    del state["zeros#2"]
    with pytest.raises(ht.StateError, match="'zeros#2' is missing"):
        executor.load_dict(state)


def test_a_constant_after_a_layer_without_a_bias_stays_one():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 19]> model (float[N,2] x) => (float[N,2] y)
        <float[2,2] w = {1, 2, 3, 4}> {
            places = Constant<value_floats=[0.0, 1.0]>() a = MatMul(x, w) y = Add(a, places)
        }""")  # fmt: skip
    assert list(ht.Executor(ht.onnx.load(model).outputs).state_dict()) == ["w"]


def test_our_own_export_keeps_what_is_shared_and_what_is_lone(tmp_path):
    x, scale = ht.placeholder_op("x", shape=(None, 4)), ht.init.ones((4,), name="scale")
    y = x
    for _ in range(2):
        y = ht.batch_normalization_op(y, scale, None) * ht.init.ones((1,), name="gain")
    ht.onnx.export(ht.Executor([y]), [x], [y], tmp_path / "model.onnx")
    trained = ht.Executor(ht.onnx.load(tmp_path / "model.onnx").outputs).param_nodes
    assert {node.name for node in trained} == {"scale", "gain", "gain:1"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_what_pytorch_exports_trains_as_the_module_does(dynamo, tmp_path):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    pytest.importorskip("onnxscript", reason="PyTorch's newer exporter needs onnxscript")
    nn = torch.nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
            self.equal, self.tied.weight = copy.deepcopy(self.first), self.first.weight
            self.twice, self.once = nn.LayerNorm(4), nn.LayerNorm(4)
            self.bare = nn.LayerNorm(4, elementwise_affine=False)
            self.groups = nn.ModuleList(nn.GroupNorm(2, 4) for _ in range(2))
            self.slopes = nn.ModuleList(nn.PReLU() for _ in range(2))
            self.gate, self.power = (nn.Parameter(torch.ones(1)) for _ in range(2))
            self.gain = nn.Parameter(torch.ones(4))
            self.register_buffer("mean", torch.rand(4))

        def forward(self, x):
            x = self.tied(self.equal(self.first(x - self.mean)).tanh())
            x = self.twice(self.once(self.twice(x).sin()).tanh())
            x = (self.bare(x.sin()) * self.gain)[:, :, None] * torch.tensor([1.0, 2.0, -1.0])
            for norm, slope in zip(self.groups, self.slopes, strict=True):
                x = slope(norm(x))
            return (x.sigmoid() * self.gate + torch.tensor([1.0])) ** self.power

    torch.manual_seed(0)
    module, x = Net().eval(), torch.tensor(ROWS)
    torch.onnx.export(module, (x,), tmp_path / "model.onnx", dynamo=dynamo)
    loaded = ht.onnx.load(tmp_path / "model.onnx")
    (y,), feeds = loaded.outputs, {loaded.inputs[0]: ROWS}
    # The older exporter does not say what is a buffer.
    trained = [node for node in ht.Executor([y]).param_nodes if dynamo or node.name != "mean"]
    step = ht.optim.SGDOptimizer(0.5).minimize((y * y).mean(), var_list=trained)
    executor = ht.Executor([y, step], backends=["numpy"])
    for _ in range(3):
        module.zero_grad()
        (expected := module(x)).square().mean().backward()
        torch.optim.SGD(module.parameters(), 0.5).step()
        assert error(executor.run(feed_dict=feeds)[0], expected.detach()) < 1e-5
