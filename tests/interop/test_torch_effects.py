"""`from_torch`: what a call changes, `model(*nodes)`, and the names of the outputs."""

import builtins
import collections
import copy
import dataclasses
import itertools
import random
import time

import numpy as np
import pytest
from support import run

import hetu_bn as ht

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch_checks import NUMPY, Net, assert_close, check_training, feeds_for, layers  # noqa: E402

X = torch.linspace(-2, 2, 12).view(3, 4).sin() * 2
RNG, CALLS = np.random.default_rng(0), 0


def warm_up(m, x):
    with torch.no_grad():
        m.norm(x + 10)
    return m.norm(m.a(x)).tanh()


def masked(m, x):
    m.a.weight.data *= torch.ones(4, 4).tril()
    with torch.no_grad():
        m.b.weight.clamp_(-0.2, 0.2)
    return m.b(m.a(x))


def assigned(m, x):
    old, m.norm.running_mean = m.norm.running_mean, x.mean(0)
    return m.a(x - old)


def cached(m, x):
    if not hasattr(m, "table"):
        m.table = torch.arange(4.0).cos()
    m.last, m.width = x, x.shape[1]
    return m.a(x[:, :, None].expand(-1, 4, 4).mean(2) * m.table)


@pytest.mark.parametrize(
    "forward",
    [warm_up, masked, assigned, cached, lambda m, x: (m.a(x), m.norm(x + 1))],
    ids=["warm_up", "masked", "assigned", "cached", "head_that_is_not_fetched"],
)
def test_effects_happen(forward):
    check_training(lambda: layers(forward, norm=nn.BatchNorm1d(4)))


def test_a_masked_weight_trains_on_the_fast_back_ends():
    def forward(m, x):
        m.conv.weight.data *= torch.ones(3, 3).tril()
        return m.conv(x)

    module, x = Net(forward, conv=nn.Conv2d(3, 8, 3)), torch.randn(2, 3, 6, 6)
    model, reference = ht.from_torch(module, (x,)), copy.deepcopy(module)
    executor = ht.Executor(
        [ht.optim.AdamOptimizer(0.1, epsilon=1e-8).minimize(model.outputs[0].sum())]
    )
    optimizer = torch.optim.Adam(reference.parameters(), 0.1)
    for _ in range(3):
        executor.run(feed_dict=feeds_for(model, x))
        optimizer.zero_grad(), reference(x).sum().backward(), optimizer.step()
    assert {step.backend for step in executor.plan().steps} - {"numpy"}
    model.copy_to(module, executor)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())


def counted(m, x):
    m.steps += 1
    return x * 2 if m.steps > 1000 else x


def counted_globally(m, x):
    global CALLS
    CALLS += 1
    return x


def recurrent(m, x):
    m.hidden = (x + getattr(m, "hidden", 0)).detach()
    return m.hidden


def first_batch(m, x):
    m.mean = getattr(m, "mean", x.mean())
    return x - m.mean


def remembered(m, x):
    m.history.append(None)
    return x


def seeded(m, x):
    m.torch_rng.manual_seed(0)
    return x + torch.randn(4, generator=m.torch_rng)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (counted, "each call changes self.0.steps"),
        (counted_globally, "each call changes CALLS"),
        (remembered, "each call changes self.0.history"),
        (recurrent, "called again, because of self.0.hidden"),
        (first_batch, "called again, because of self.0.mean"),
        (lambda m, x: x * next(m.ticks), "called again"),
        (lambda m, x: x * time.time(), "called again"),
        (lambda m, x: x * np.random.default_rng().random(), "called again"),
        (lambda m, x: -x if m.rng.random() < 1e-9 else x, r"random numbers \(self.0.rng\)"),
        (lambda m, x: x * RNG.random(), r"random numbers \(RNG\)"),
        (seeded, "seeds a random generator.*in '0', a Net"),
        (lambda m, x: x * 0 if x.isnan().any() else x, "test for NaN.*in '0', a Net, at .*effects"),
    ],
)
def test_what_a_graph_cannot_keep_is_refused_and_leaves_no_mark(forward, message):
    part = Net(forward, steps=0, history=[], rng=random.Random(0), torch_rng=torch.Generator())
    if "ticks" in forward.__code__.co_names:
        part.ticks = itertools.count()

    def state():
        generators = part.rng.getstate(), RNG.bit_generator.state, part.torch_rng.initial_seed()
        return list(vars(part)), part.steps, list(part.history), CALLS, generators

    before = state()
    with pytest.raises(ht.UnsupportedError, match=message):
        ht.from_torch(nn.Sequential(part), (X,))
    assert state() == before


def test_a_draw_from_one_of_pytorchs_generators_is_new_in_each_run():
    module = Net(lambda m, x: x + torch.randn(x.shape, generator=m.rng), rng=torch.Generator())
    model = ht.from_torch(module, (X,))
    (first,), executor = run(model.outputs, feeds_for(model, X), **NUMPY)
    assert (executor.run(feed_dict=feeds_for(model, X))[0].asnumpy() != first).all()


def test_a_test_for_overflow_in_training_is_checked_in_each_run():
    def forward(m, x):
        y = m.a(x)
        return y.nan_to_num() if m.training and not y.isfinite().all() else y

    model, _ = check_training(lambda: layers(forward))
    executor = ht.Executor([ht.optim.SGDOptimizer(0.1).minimize(model.outputs[0].sum())])
    before = executor.state_dict()
    with pytest.raises(ht.UnsupportedError, match="found NaN or infinity .in the top module"):
        executor.run(feed_dict=feeds_for(model, X / 0))
    np.testing.assert_equal(executor.state_dict(), before)


def test_nothing_is_patched_for_a_module_that_needs_no_len():
    def forward(m, x):
        return x + (builtins.len is m.originals[0]) + (vars(Function)["apply"] is m.originals[1])

    Function = torch.autograd.Function
    model = ht.from_torch(Net(forward, originals=(len, vars(Function)["apply"])), (X,))
    assert_close(run(model.outputs, feeds_for(model, X), **NUMPY)[0], X + 2, 1e-6)


def critic():
    torch.manual_seed(0)
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    nn.init.normal_(first.parametrizations.weight.original)  # so that each iteration matters
    return nn.Sequential(first, nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4, momentum=None))


def test_two_models_are_joined_and_one_is_called_twice():
    modules = layers(lambda m, x: m.a(x).tanh()), critic()
    generator, judge = (ht.from_torch(module, (X,)) for module in modules)
    noise, real = ht.placeholder_op("noise"), ht.placeholder_op("real", shape=(None, 4))
    loss = (judge(real)[0] ** 3).mean() - (judge(*generator(noise))[0] ** 3).mean()
    executor = ht.Executor([loss, ht.optim.SGDOptimizer(0.1).minimize(loss)])
    optimizer = torch.optim.SGD(nn.ModuleList(modules).parameters(), 0.1)
    for a, b in torch.randn(2, 2, 8, 4):
        ours, _ = executor.run(feed_dict={noise: a.numpy(), real: b.numpy()})
        theirs = (modules[1](b) ** 3).mean() - (modules[1](modules[0](a)) ** 3).mean()
        optimizer.zero_grad(), theirs.backward(), optimizer.step()
        assert_close([ours], theirs, 1e-4)
    judge.copy_to(result := critic(), executor)
    torch.testing.assert_close(result.state_dict(), modules[1].state_dict(), atol=1e-4, rtol=1e-4)


def test_each_call_draws_its_own_numbers_and_checks_its_arguments():
    model = ht.from_torch(nn.Sequential(nn.Linear(4, 64), nn.Dropout()), (X,))
    x = ht.placeholder_op("x", dtype=np.float64)
    (a, b), executor = run([*model(x), *model(x)], {x: X.numpy()}, inference=False, **NUMPY)
    assert a.dtype == np.float32 and ((a == 0) != (b == 0)).any()
    with pytest.raises(ht.ShapeError, match=r"takes shape \(None, 4\), got \(3, 2\)"):
        executor.run(feed_dict={x: X[:, :2].numpy()})
    with pytest.raises(ht.GraphTypeError, match="one for each of"):
        model(x, x)
    with pytest.raises(ht.GraphTypeError, match="a node"):
        model(X)


@dataclasses.dataclass
class Record:
    boxes: torch.Tensor
    score: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda a, b: (a, b), ["output_0", "output_1"]),
        (lambda a, b: {"z": a, "none": None, "rest": [b]}, ["z", "rest_0"]),
        (collections.namedtuple("Pair", "logits aux"), ["logits", "aux"]),
        (Record, ["boxes", "score"]),
        (lambda a, b: [{"box": a}, {"box": b}], ["box_0", "box_1"]),
    ],
)
def test_outputs_keep_their_names(pack, names):
    model = ht.from_torch(Net(lambda m, x: pack(x + 1, x * 2)), (X,))
    assert [y.name for y in model.outputs] == [y.name for y in model(*model.inputs)] == names
    results, _ = run([model.nodes[name] for name in names], feeds_for(model, X), **NUMPY)
    assert_close(results, [X + 1, X * 2], 1e-6)


def test_the_outputs_of_the_two_modes_are_matched_by_name():
    module = Net(lambda m, x: {"aux": -x, "out": x * 2} if m.training else {"out": x * 3})
    model = ht.from_torch(module, (X,))
    nodes = [model.nodes["out"], model.nodes["aux"]]
    assert_close(run(nodes, feeds_for(model, X), **NUMPY)[0], [X * 3, -X], 1e-6)
    assert_close(run(nodes, feeds_for(model, X), inference=False, **NUMPY)[0], [X * 2, -X], 1e-6)


def test_an_output_needs_only_the_inputs_that_it_is_made_from():
    def forward(m, x, other, target):
        return (y := m.first(x)), m.second(other), F.mse_loss(y, target)

    module = Net(forward, first=nn.BatchNorm1d(4), second=nn.BatchNorm1d(4))
    model = ht.from_torch(module, (X, X, X))
    results, executor = run(
        model.outputs[:1], {model.inputs[0]: X.numpy()}, inference=False, **NUMPY
    )
    assert_close(results, module.first(X), 1e-5)
    assert executor.state_dict()["first.num_batches_tracked"] == 1
    assert not executor.state_dict().get("second.num_batches_tracked")
