"""A function of ours and PyTorch's, compared in their values and first two derivatives."""

import numpy as np
import pytest
from support import error, run, slots

import hetu_bn as ht


def assert_agrees(ours, theirs, arrays, dtype=np.float64, limit=1e-10, **options):
    """`arrays` are rounded to `dtype`, and PyTorch computes in float64. Returns the executor."""
    torch = pytest.importorskip("torch")
    arrays = [np.asarray(array, dtype) for array in arrays]
    tensors = [torch.tensor(array.astype(np.float64), requires_grad=True) for array in arrays]
    y = theirs(*tensors)
    weights = np.random.default_rng(1).uniform(0.5, 1.5, y.shape)
    unused = {"allow_unused": True, "materialize_grads": True}
    loss = (y * y * torch.tensor(weights)).sum()
    first = torch.autograd.grad(loss, tensors, create_graph=True, **unused)
    second = torch.autograd.grad(sum((grad * grad).sum() for grad in first), tensors, **unused)

    inputs, feeds = slots(*arrays)
    node = ours(*inputs)
    grads = ht.gradients(node * node * weights, inputs)
    nodes = [node, *grads, *ht.gradients([grad * grad for grad in grads], inputs)]
    values, executor = run(nodes, feeds, **options)
    for index, (got, want) in enumerate(zip(values, (y, *first, *second), strict=True)):
        assert error(got, want.detach().numpy()) < limit, f"result {index}"
    return executor
