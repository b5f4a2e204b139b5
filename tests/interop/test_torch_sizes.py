"""`from_torch`: which sizes are free, here and in an exported file, and the guards on them."""

import copy

import pytest
from support import run

import hetu_bn as ht

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch_checks import NUMPY, Net, assert_close, feeds_for  # noqa: E402

Dim = torch.export.Dim


class UNet(nn.Module):
    def __init__(self):
        def block(inputs, outputs):
            conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(True))

        super().__init__()
        self.top, self.middle, self.bottom = block(3, 4), block(4, 8), block(8, 8)
        self.up, self.joined, self.head = nn.ConvTranspose2d(8, 4, 2, 2), block(12, 4), block(8, 2)

    def forward(self, image):
        top = self.top(image)
        middle = self.middle(F.max_pool2d(top, 2))
        y = self.up(self.bottom(F.max_pool2d(middle, 2)))
        rows, columns = middle.size(2) - y.size(2), middle.size(3) - y.size(3)
        y = F.pad(y, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
        y = F.interpolate(self.joined(torch.cat([middle, y], 1)), top.shape[2:], mode="bilinear")
        return {"mask": self.head(torch.cat([top, y], 1))}


SHAPES = (2, 3, 16, 16), (3, 3, 24, 12), (1, 3, 19, 22)


def exported(model, path):
    ort = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    ht.onnx.export(ht.Executor(model.outputs), model.inputs, model.outputs, path / "model.onnx")
    return ort.InferenceSession(path / "model.onnx", providers=["CPUExecutionProvider"])


@pytest.mark.slow
def test_a_u_net_trains_at_three_sizes_in_one_executor():
    torch.manual_seed(0)
    module = UNet()
    model, result = ht.from_torch(module, (torch.zeros(1, 3, 16, 16),)), copy.deepcopy(module)
    assert model.inputs[0].shape == (None, 3, None, None)
    loss = ((model.nodes["mask"] - 1) ** 2).mean()
    executor = ht.Executor([loss, ht.optim.SGDOptimizer(0.1, momentum=0.9).minimize(loss)])
    optimizer = torch.optim.SGD(module.parameters(), 0.1, 0.9)
    for x in map(torch.randn, SHAPES * 2):
        theirs = ((module(x)["mask"] - 1) ** 2).mean()
        optimizer.zero_grad(), theirs.backward(), optimizer.step()
        assert_close(executor.run(feed_dict=feeds_for(model, x))[:1], theirs, 1e-5)
    model.copy_to(result, executor)
    torch.testing.assert_close(result.state_dict(), module.state_dict(), atol=2e-5, rtol=2e-5)


def test_a_u_net_keeps_its_free_sizes_and_its_names_in_onnx(tmp_path):
    module = UNet().eval()
    session = exported(ht.from_torch(module, (torch.zeros(2, 3, 16, 16),)), tmp_path)
    for x in map(torch.randn, SHAPES):
        assert_close(session.run(["mask"], {"image": x.numpy()}), module(x), 1e-5)


def test_a_sequence_has_any_length_up_to_its_table_of_positions(tmp_path):
    def forward(m, tokens):
        length = tokens.size(1)
        mask = torch.ones(length, length, dtype=torch.bool).triu(1)
        return m.layer(m.embed(tokens) + m.positions[:length], mask)

    layer = nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True)
    positions = nn.Parameter(torch.randn(9, 8))
    module = Net(forward, embed=nn.Embedding(5, 8), positions=positions, layer=layer).eval()
    model = ht.from_torch(module, (torch.zeros(2, 4, dtype=torch.long),))
    executor, session = ht.Executor(model.outputs, **NUMPY), exported(model, tmp_path)
    for x in torch.randint(5, (3, 9)), torch.randint(5, (1, 2)), torch.randint(5, (2, 1)):
        assert_close(executor.run(feed_dict=feeds_for(model, x)), module(x), 1e-5)
        assert_close(session.run(None, {model.inputs[0].name: x.numpy()}), module(x), 1e-5)
    with pytest.raises(ht.ShapeError, match=r"traced for .*shape\[1\].*got shape \(2, 10\)"):
        executor.run(feed_dict=feeds_for(model, torch.randint(5, (2, 10))))


@pytest.mark.parametrize(
    ("function", "free", "taken", "refused"),
    [
        (lambda x: x * 2 if x.size(3) > 8 else x, "NCHW", (1, 2, 3, 8), (2, 3, 6, 9)),
        (lambda x: x + x.mT, "NCHW", (1, 2, 5, 5), (2, 3, 6, 5)),
        (
            lambda x: x + F.interpolate(F.avg_pool2d(x, 2), None, 2),
            "NCHW",
            (1, 2, 4, 8),
            (2, 3, 6, 5),
        ),
        (lambda x: x.mean((2, 3), True).squeeze().softmax(0), "NCHW", (3, 2, 1, 5), (1, 3, 6, 6)),
        (lambda x: F.avg_pool2d(x, 4).flatten(1) @ torch.ones(3), "N", (5, 3, 6, 6), (2, 3, 8, 6)),
        (lambda x: F.avg_pool2d(x, 4).squeeze(3).softmax(-1), "NCH", (1, 2, 9, 6), (2, 3, 6, 8)),
        (lambda x: sum(x[..., i] * i for i in range(x.size(3))), "NCH", (1, 2, 3, 6), (2, 3, 6, 7)),
        (
            lambda x: F.avg_pool2d(x, x.size(3)) + F.max_pool2d(x, x.shape[2:]),
            "NCHW",
            (1, 2, 9, 9),
            (2, 3, 6, 3),
        ),
        (
            lambda x: F.adaptive_avg_pool2d(x, (None, 1)).squeeze(2),
            "NCHW",
            (1, 2, 9, 5),
            (2, 3, 1, 6),
        ),
    ],
    ids=[
        "branch",
        "square",
        "even",
        "squeeze",
        "flattened",
        "squeezed_one",
        "loop",
        "global_pool",
        "strip_pool",
    ],
)
def test_other_sizes_give_pytorchs_result_or_an_error(function, free, taken, refused, tmp_path):
    model = ht.from_torch(Net(lambda _, x: function(x)), (torch.zeros(2, 3, 6, 6),))
    (slot,), x, session = model.inputs, torch.randn(taken), exported(model, tmp_path)
    for shape in slot.shape, session.get_inputs()[0].shape:
        assert (
            "".join(a for a, n in zip("NCHW", shape, strict=True) if not isinstance(n, int)) == free
        )
    results, executor = run(model.outputs, {slot: x.numpy()}, **NUMPY)
    assert_close(results, function(x), 1e-5)
    assert_close(session.run(None, {slot.name: x.numpy()}), function(x), 1e-5)
    with pytest.raises(ht.ShapeError, match="traced for|expected shape"):
        executor.run(feed_dict={slot: torch.zeros(refused).numpy()})
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session.run(None, {slot.name: torch.zeros(refused).numpy()})


def test_a_batch_of_one_that_is_squeezed_is_shown_as_fixed(tmp_path):
    module, x = Net(lambda _, x: x.squeeze(0).softmax(0).view(-1, 3, 4)), torch.randn(1, 3, 4)
    with pytest.warns(UserWarning, match="only batches of 1"):
        model = ht.from_torch(module, (x,))
    assert model.inputs[0].shape[0] == exported(model, tmp_path).get_inputs()[0].shape[0] == 1
    assert_close(run(model.outputs, feeds_for(model, x), **NUMPY)[0], module(x), 1e-6)


def test_a_choice_of_layout_within_an_op_rules_out_no_size():
    def forward(m, x):
        y = m.last(m.norm(m.first(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)).contiguous()
        y[:, 1:] = x[:, :1]
        return y / max(x.size(0) - 1, 1)  # which PyTorch would simplify if it ruled out 1

    first = nn.Conv2d(3, 4, 3, padding=1, padding_mode="circular")
    module = Net(forward, first=first, norm=nn.LayerNorm(4), last=nn.Conv2d(4, 2, 1))
    model = ht.from_torch(module, (torch.zeros(2, 3, 6, 6),))
    for x in map(torch.randn, [(1, 3, 6, 6), (2, 3, 1, 5), (1, 3, 4, 1)]):
        assert_close(run(model.outputs, feeds_for(model, x), **NUMPY)[0], module(x), 1e-5)


def test_a_test_for_one_counts_after_an_op_has_made_it_too():
    def forward(m, x):
        y = m.layer(x)  # whose ops choose a layout by whether the batch is 1
        return y * 2 if x.size(0) == 1 else y

    module = Net(forward, layer=nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True))
    model = ht.from_torch(module, (torch.zeros(2, 5, 8),))
    with pytest.raises(ht.ShapeError, match="traced for batch != 1"):
        run(model.outputs, feeds_for(model, torch.zeros(1, 5, 8)), **NUMPY)


def test_an_input_of_one_row_broadcasts():
    inputs = torch.randn(3, 1, 5), torch.randn(1, 3, 5)
    model = ht.from_torch(Net(lambda _, a, b: a + b), inputs)
    assert [slot.shape for slot in model.inputs] == [(None, 1, None), (1, None, None)]
    assert_close(run(model.outputs, feeds_for(model, inputs), **NUMPY)[0], sum(inputs), 1e-6)


class Two(nn.Module):
    def forward(self, x, more):
        return F.avg_pool1d(x, 2).sum(2, True) + more["y"].sum(2, True)


LENGTH = Dim("length", min=2, max=8)
EXAMPLES = torch.ones(2, 3, 8), {"y": torch.ones(2, 3, 4)}


@pytest.mark.parametrize(
    "shapes",
    [
        {"x": {2: 2 * LENGTH}, "more": {"y": {-1: LENGTH}}},
        ((None, Dim.STATIC, 2 * LENGTH), {"y": [2, None, LENGTH]}),
    ],
    ids=["by_name", "by_position"],
)
def test_dynamic_shapes_sets_the_free_axes_and_their_limits(shapes):
    model = ht.from_torch(Two(), EXAMPLES, dynamic_shapes=shapes)
    assert [slot.shape for slot in model.inputs] == [(2, 3, None)] * 2
    inputs = torch.randn(2, 3, 14), {"y": torch.randn(2, 3, 7)}
    results, executor = run(model.outputs, feeds_for(model, inputs), **NUMPY)
    assert_close(results, Two()(*inputs), 1e-5)
    for lengths in (18, 9), (8, 5), (2, 1):
        with pytest.raises(ht.ShapeError, match="traced for"):
            executor.run(feed_dict=feeds_for(model, [torch.ones(2, 3, n) for n in lengths]))


def test_dynamic_shapes_that_cannot_hold():
    module, x = nn.Linear(4, 2), torch.ones(2, 4)
    assert ht.from_torch(module, (x,), dynamic_shapes=[[Dim.AUTO] * 2]).inputs[0].shape == (None, 4)
    for dim in Dim("width"), Dim.DYNAMIC:
        with pytest.raises(ht.UnsupportedError, match="axis 1 of 'input' cannot be free.*needs 4"):
            ht.from_torch(module, (x,), dynamic_shapes=[{1: dim}])
    for shapes in {"y": None}, [{2: Dim.AUTO}], [{0: "n"}], [None, None], [{0: Dim("n", min=3)}], 1:
        with pytest.raises(ht.GraphError, match="dynamic_shapes"):
            ht.from_torch(module, (x,), dynamic_shapes=shapes)
