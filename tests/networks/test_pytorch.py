"""Whole networks against PyTorch, from the same weights."""

import numpy as np
import pytest
from gradient_penalty import penalized_losses
from hessian_eigenvalue import hessian_product, top_eigenvalue
from resnet import resnet
from support import backends_of, error
from train_resnet import digits

import hetu_bn as ht

torch = pytest.importorskip("torch", reason="PyTorch, the yardstick, is not installed")
torch_models = pytest.importorskip("benchmarks.torch_models")
cross_entropy = torch.nn.functional.cross_entropy


def batches(count, *shape):
    rng = np.random.default_rng(0)
    return [
        (rng.standard_normal(shape, np.float32), rng.integers(10, size=shape[0]))
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("backends", "norm", "conv"),
    [
        (None, "numba", "numba"),
        (("onednn", "numpy"), "onednn", "onednn"),
        (("numpy",), "numpy", "numpy"),
    ],
)
def test_resnet_follows_pytorch(backends, norm, conv):
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels")
    logits = resnet(x, blocks=2)
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, labels), [0])
    update = ht.optim.MomentumOptimizer(0.02, l2reg=1e-3).minimize(loss)
    executor = ht.Executor({"train": [loss, update], "test": [logits]}, seed=0, backends=backends)
    weights = torch_models.tensors(executor.state_dict())
    optimizer = torch.optim.SGD(torch_models.parameters(weights), 0.02, 0.9, weight_decay=1e-3)
    for images, truth in batches(5, 32, 3, 16, 16):
        got, _ = executor.run("train", feed_dict={x: images, labels: truth})
        optimizer.zero_grad()
        want = cross_entropy(
            torch_models.resnet(torch.tensor(images), weights), torch.tensor(truth)
        )
        want.backward()
        optimizer.step()
        assert float(got) == pytest.approx(want.item(), rel=1e-3)
    (got,) = executor.run("test", feed_dict={x: images})
    assert error(got, torch_models.resnet(torch.tensor(images), weights, False).detach()) < 1e-3
    assert backends_of(executor, "BatchNormGradientOp", "train") == {norm}
    assert backends_of(executor, "Conv2dOp", "train") == {conv}


def test_gradient_penalty_follows_pytorch():
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels")
    loss, penalty = penalized_losses(x, labels)
    update = ht.optim.SGDOptimizer(0.05).minimize(loss + 10 * penalty)
    executor = ht.Executor([loss, penalty, update], seed=0)
    weights = torch_models.tensors(executor.state_dict())
    optimizer = torch.optim.SGD(torch_models.parameters(weights), 0.05)
    for images, truth in batches(3, 16, 1, 8, 8):
        got = executor.run(feed_dict={x: images, labels: truth})
        inputs = torch.tensor(images, requires_grad=True)
        want = cross_entropy(torch_models.resnet(inputs, weights), torch.tensor(truth))
        squares = torch.autograd.grad(want, inputs, create_graph=True)[0].square().sum()
        optimizer.zero_grad()
        (want + 10 * squares).backward()
        optimizer.step()
        assert [*map(float, got[:2])] == pytest.approx([want.item(), squares.item()], rel=1e-3)
    assert backends_of(executor, "BatchNormDoubleGradientOp") == {"numba"}
    assert {s.backend for s in executor.plan().steps if s.op_type.startswith("Conv")} == {"numba"}


def test_top_hessian_eigenvalue_matches_pytorch():
    images, labels = (array[:32] for array in digits()[:2])
    multiply, arrays = hessian_product(images, labels)
    weights = torch_models.tensors(arrays)
    logits = torch_models.resnet(torch.tensor(images, dtype=torch.float32), weights)
    leaves = list(weights.values())
    grads = torch.autograd.grad(
        cross_entropy(logits, torch.tensor(labels)), leaves, create_graph=True
    )

    def by_pytorch(vector):
        seeds = [torch.tensor(vector[name]) for name in weights]
        products = torch.autograd.grad(grads, leaves, seeds, retain_graph=True)
        return {name: product.numpy() for name, product in zip(weights, products, strict=True)}

    got, want = (top_eigenvalue(function, arrays, 15) for function in (multiply, by_pytorch))
    assert got == pytest.approx(want, rel=1e-3)
