"""Compares what `from_torch` makes of a module with the module itself."""

import copy

import numpy as np
import torch
from support import error
from torch.utils import _pytree as pytree

import hetu_bn as ht

NUMPY = {"backends": ["numpy"]}  # which compiles nothing


class Net(torch.nn.Module):
    """`function(self, *inputs)`, with some layers to use."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def layers(function, **parts):
    """A `Net` with three linear layers of width 4, whose weights are always the same."""
    torch.manual_seed(0)
    return Net(function, **{name: torch.nn.Linear(4, 4) for name in "abc"}, **parts)


def check_training(make, steps=2, **settings):
    """Steps of SGD with weight decay leave the state that PyTorch's leave.

    `make` builds the module, since a copy would lose its hooks. Its parts keep their modes.
    """
    module, reference = make(), make()
    batches = torch.randn(steps, 6, 4, generator=torch.Generator().manual_seed(0))
    model = ht.from_torch(module, (batches[0, :3],), **settings)
    ours = ht.optim.SGDOptimizer(0.1, l2reg=0.1).minimize((model.outputs[0] ** 2).mean())
    executor = ht.Executor([ours], **NUMPY)
    if all(part.training for part in reference.modules()):
        reference.train()
    theirs = torch.optim.SGD(reference.parameters(), 0.1, weight_decay=0.1)
    for x in batches:
        executor.run(feed_dict=feeds_for(model, x))
        theirs.zero_grad()
        (tensors_of(reference(x))[0] ** 2).mean().backward()
        theirs.step()
    model.copy_to(module, executor)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    return model, executor


def tensors_of(result):
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def feeds_for(model, inputs):
    return {slot: x.numpy() for slot, x in zip(model.inputs, tensors_of(inputs), strict=True)}


def assert_close(results, expected, tolerance):
    for index, (got, want) in enumerate(zip(results, tensors_of(expected), strict=True)):
        got, want = np.asarray(got), want.detach().numpy()
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"output {index}"
        assert (found := error(got, want)) < tolerance, f"output {index} is off by {found}"


def check_module(module, *inputs, tolerance=2e-5, examples=None, **options):
    """Inference, a step of SGD on a random sum of the outputs, and the state that comes back.

    Unless there are `examples`, the module is traced with the first two samples only.
    """
    examples = examples or pytree.tree_map_only(torch.Tensor, lambda x: x[:2], inputs)
    model = ht.from_torch(module, examples)
    reference, result = copy.deepcopy(module), copy.deepcopy(module)
    feeds, rng = feeds_for(model, inputs), np.random.default_rng(0)
    with torch.no_grad():
        expected = reference.eval()(*copy.deepcopy(inputs))

    outputs = tensors_of(reference.train()(*copy.deepcopy(inputs)))
    loss, their_loss = 0, 0
    for ours, theirs in zip(model.outputs, outputs, strict=True):
        if theirs.requires_grad:
            weights = torch.tensor(rng.standard_normal(theirs.shape), dtype=theirs.dtype)
            loss = loss + (ours * weights.numpy()).sum()
            their_loss = their_loss + (theirs * weights).sum()
    their_loss.backward()
    trained = [p for p in reference.parameters() if p.grad is not None]
    # The largest update is then 1, so that the tolerance is one on the gradients.
    rate = 1 / max(float(p.grad.abs().max()) for p in trained)
    step = ht.optim.SGDOptimizer(rate).minimize(loss)
    executor = ht.Executor({"train": [*model.outputs, step], "default": model.outputs}, **options)

    assert_close(executor.run(feed_dict=feeds)[: len(tensors_of(expected))], expected, tolerance)
    assert_close(executor.run("train", feed_dict=feeds)[:-1], outputs, tolerance)
    torch.optim.SGD(trained, rate).step()
    model.copy_to(result, executor)
    for name, want in reference.state_dict().items():
        got = result.state_dict()[name]
        torch.testing.assert_close(
            got, want, atol=tolerance, rtol=tolerance, msg=f"{name}: {{}}".format
        )
    return model, executor
