"""Runs a script twice, on a module as it is and on a compiled copy, and compares what it yields."""

import contextlib
import copy

import torch
from torch import nn
from torch.utils import _pytree as pytree

from hetu_bn.interop.pytorch.compile import backend, report
from hetu_bn.runtime import halves

# PyTorch's own kernels for the layers, in either pass.
LAYERS = ("aten::convolution", "aten::native_batch_norm")


class Net(nn.Module):
    """Two layers with a shortcut. `between` gets the module and the first layer's result."""

    def __init__(self, between=lambda net, x: x, **extras):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(True))
        self.second = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))
        self.head, self.between = nn.Linear(8, 4), between
        for name, extra in extras.items():
            setattr(self, name, extra)

    def features(self, x):
        x = self.between(self, self.first(x))
        y = self.second(x)
        y += x
        return y.relu_()

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3)))


def images(batch=4, height=10, width=10):
    return torch.randn(batch, 3, height, width)


def compiled(function, **settings):
    return torch.compile(function, backend=backend, **settings)


def step(module, run):
    """A forward and a backward pass."""
    x = images().requires_grad_()
    y = run(x)
    y.square().sum().backward()
    yield y, x.grad


def outcome(script, module, wrap):
    """Copies of all that the script yields, and of the module's state and gradients at its end."""

    def copied(tree):
        return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), tree)

    torch.manual_seed(1)
    yielded = [copied(each) for each in script(module, wrap(module))]
    gradients = {name: x.grad for name, x in module.named_parameters()}
    return {"yielded": yielded, "state": module.state_dict(), "gradients": gradients}


def check(module, script=step, tolerance=1e-4, layers_are_ours=True, **settings):
    """`script(module, run)` is a generator. Returns what stayed with PyTorch, with the reasons."""
    twin = copy.deepcopy(module)
    want = outcome(script, module, lambda module: module)
    with ran_here(layers_are_ours):
        got = outcome(script, twin, lambda module: compiled(module, **settings))
    assert_same(got, want, tolerance)
    return left_to_pytorch()


def start_afresh():
    torch.compiler.reset()
    report._graphs.clear()


@contextlib.contextmanager
def ran_here(layers_are_ours=True):
    """Requires that our kernels ran, and that PyTorch's profiler saw none of its own layers."""
    start_afresh()
    earlier = set(halves._everyone)
    with torch.autograd.profiler.profile() as profile:
        yield
    steps = [s for each in set(halves._everyone) - earlier for p in each.plans for s in p.steps]
    assert runs_of_ours() and "numba" in {step.backend for step in steps}
    if layers_are_ours:
        assert not any(name.startswith(LAYERS) for name in _real_ops(profile)), left_to_pytorch()


def _real_ops(profile):
    """Without those that ran on fake tensors, while compiling."""
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    compiling_until = 0
    for event in events:
        if "dynamo_timed" in event.name():
            compiling_until = max(compiling_until, event.end_ns())
        elif event.start_ns() > compiling_until:
            yield event.name()


def assert_same(got, want, tolerance):
    """Each tensor is held to a share of its own largest value."""
    (ours, structure), (theirs, expected) = map(pytree.tree_flatten_with_path, (got, want))
    assert structure == expected
    for (path, a), (_, b) in zip(ours, theirs, strict=True):
        if not isinstance(b, torch.Tensor):
            assert a == b, pytree.keystr(path)
            continue
        assert a is not None, pytree.keystr(path)
        largest = float(b.to_dense().double().nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0
        torch.testing.assert_close(
            a,
            b,
            rtol=0,
            atol=tolerance * max(largest, 0.01) if b.is_floating_point() else 0,
            equal_nan=True,
            msg=lambda text, path=path: f"{pytree.keystr(path)}: {text}",
        )


def parts():
    return [part for graph in report._graphs.values() for part in graph.parts]


def runs_of_ours():
    return sum(part.runs[report.OURS] for part in parts())


def left_to_pytorch():
    reasons = ((part, why) for part in parts() for why in (part.reason, *part.runs) if why)
    return {op: why for part, why in reasons for op in part.ops}
