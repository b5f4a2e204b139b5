"""The benchmarks' networks, on small images: against PyTorch, and clear of NumPy."""

import numpy as np
import pytest
from support import error, large_numpy_steps

import hetu_bn as ht
from benchmarks import networks

torch = pytest.importorskip("torch")
torch_models = pytest.importorskip("benchmarks.torch_models")

SHAPE, RATE = (8, 3, 48, 40), 1e-4


def in_pytorch(define, state, batches):
    """The loss of each step, how far the weights moved, and then the last batch's logits."""
    weights = torch_models.tensors({name: x.astype(float) for name, x in state.items()})
    optimizer, losses = torch.optim.SGD(torch_models.parameters(weights), RATE, 0.9), []
    for images, truth in batches:
        x = torch.tensor(images.astype(float))
        logits = define(torch_models.TorchLayers(weights), x)
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(logits, torch.tensor(truth))).backward()
        optimizer.step()
        losses.append(loss.item())
    logits = define(torch_models.TorchLayers(weights, training=False), x).detach()
    return losses, moves(state, {name: x.detach().numpy() for name, x in weights.items()}), logits


def moves(old, new):
    names = [name for name in old if "/" not in name and "running" not in name]
    return np.concatenate([np.float64(new[name]).ravel() - old[name].ravel() for name in names])


# Rounding flips some of MobileNet's ReLU6s: in float32, PyTorch's own moves are 3% off.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limit"), [("MobileNetV2", 0.2), ("EfficientNet-B0", 0.003), ("DenseNet-40", 0.02)]
)
def test_it_follows_pytorch_with_no_large_step_on_numpy(name, limit):
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels")
    define, rng = networks.NETWORKS[name].define, np.random.default_rng(0)
    logits = define(networks.HetuLayers(), x)
    loss = networks.loss(logits, labels)
    update = ht.optim.SGDOptimizer(RATE, momentum=0.9).minimize(loss)
    executor = ht.Executor({"train": [loss, update], "test": [logits]}, seed=0)
    state = executor.state_dict()
    batches = [(rng.standard_normal(SHAPE, "f"), rng.integers(10, size=SHAPE[0])) for _ in range(3)]
    losses = [float(executor.run("train", feed_dict={x: a, labels: b})[0]) for a, b in batches]
    (scores,) = executor.run("test", feed_dict={x: batches[-1][0]})
    want_losses, want_moves, want_scores = in_pytorch(define, state, batches)
    assert losses == pytest.approx(want_losses, rel=limit / 100)
    assert error(moves(state, executor.state_dict()), want_moves) < limit
    assert error(scores, want_scores) < limit / 20
    for group in ("train", "test"):
        assert not large_numpy_steps(executor, group, 100)
