"""PyTorch: eager in either layout, and under torch.compile with Inductor or our back end."""

import torch
from torch.nn import functional as F

from benchmarks import torch_models
from benchmarks.works import MOMENTUM, RATE


def make(work, variant, threads):
    torch.set_num_threads(threads)
    torch.compiler.reset()
    wrap = torch.compile if variant == "compile" else lambda function: function
    if work.kind == "inference" or (variant == "last" and not (work.name and len(work.shape) > 3)):
        return None
    if work.kind in ("bn", "bn2"):
        # torch.compile has no double backward.
        return None if (work.kind, variant) == ("bn2", "compile") else _batch_norm(work, wrap)
    last = variant in ("last", "compile") and len(work.shape) > 3
    weights, (images,) = torch_models.tensors(work.weights(), last), work.inputs(1)
    define, labels = work.network.define, work.labels()

    def feed():
        x = torch.from_numpy(images)
        return torch_models.last(x) if last else x

    def model(x):
        return define(torch_models.TorchLayers(weights), x)

    if variant == "backend":  # only the model, and in its usual layout
        model = torch.compile(model, backend="hetu_bn")

    @wrap
    def compute_loss(x, y):
        return F.cross_entropy(model(x), y)

    optimizer = torch.optim.SGD(torch_models.parameters(weights), RATE, MOMENTUM)

    def step():
        optimizer.zero_grad()
        loss = compute_loss(feed(), torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        return [loss.detach().numpy().reshape(1)]

    return step


def _batch_norm(work, wrap):
    twice = work.kind == "bn2"
    arrays = work.inputs(2 + twice)
    scale, bias = (torch.tensor(value, requires_grad=True) for value in work.scale_and_bias())
    mean, var = torch.zeros(work.shape[1]), torch.ones(work.shape[1])
    forward = wrap(lambda x, scale, bias: F.batch_norm(x, mean, var, scale, bias, True))

    def tensor(array):
        return torch.from_numpy(array).movedim(-1 if work.channels_last else 1, 1)

    def array(result):
        moves = work.channels_last and result.ndim > 1
        return (result.movedim(1, -1) if moves else result).detach().numpy()

    def step():
        x, dy, *u = map(tensor, arrays)
        y = forward(x.requires_grad_(), scale, bias)
        grads = torch.autograd.grad(
            y, [x, scale, bias], dy.requires_grad_(twice), create_graph=twice
        )
        second = torch.autograd.grad(grads[0], [x, scale, dy], u) if twice else ()
        return [array(result) for result in (y, *grads, *second)]

    return step
