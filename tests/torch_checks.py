"""Compares what `from_torch` makes of a module with the module itself."""

import copy

import numpy as np
import torch
from support import error
from torch.utils import _pytree as pytree

import hetu_bn as ht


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
