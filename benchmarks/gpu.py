"""Batch norm and a ResNet-50 step on gpu:0, beside eager PyTorch and the copy bandwidth."""

import argparse
import itertools
import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

import hetu_bn as ht
from gpu_links import cuda

GPU = ht.gpu(0)
# Beyond the cache, each pass has to move the tensor this many times.
MOVES = {"forward": 3, "backward": 5, "double backward": 8}


@dataclass
class Setup:
    # Far beyond any cache, and enough work to hide the time that Python takes to start a run.
    shapes: tuple = ((256, 256, 56, 56), (256, 64, 112, 112), (2048, 2048, 7, 7))
    batch: int = 64
    image: int = 224
    width: int = 64
    blocks: tuple = (3, 4, 6, 3)
    repeats: int = 10
    rounds: int = 5
    torch_device: str = "cuda"


def wait():
    cuda.cupy().cuda.runtime.deviceSynchronize()


def seconds(work, setup):
    """The median time of one call, and the part of it that the host took to issue it."""
    totals, issues = [], []
    for _ in range(1 + setup.rounds):  # the first round plans, compiles and searches
        wait()
        start = time.perf_counter()
        for _ in range(setup.repeats):
            work()
        issues.append(time.perf_counter() - start)
        wait()
        totals.append(time.perf_counter() - start)
    return tuple(statistics.median(times[1:]) / setup.repeats for times in (totals, issues))


def copy_bandwidth(setup):
    """Bytes read and written in a second."""
    size = 4 * int(np.prod(setup.shapes[0]))
    source, target = (cuda.cupy().empty(size, np.uint8) for _ in range(2))
    return 2 * size / seconds(lambda: target.__setitem__(..., source), setup)[0]


def from_torch(tensor):
    return tensor if tensor.is_cuda else ht.array(tensor, GPU, tensor.numpy().dtype)


def our_batch_norm(tensors, channels_last, **options):
    """For each pass, a call that runs it and all before it, and returns its first result."""
    arrays = [from_torch(t.permute(0, 2, 3, 1) if channels_last else t) for t in tensors]
    dtype, channels = str(tensors[0].dtype).removeprefix("torch."), tensors[0].shape[1]
    x, dy, u = slots = [ht.placeholder_op(name, dtype=dtype) for name in ("x", "dy", "u")]
    scale, bias = ht.init.ones((channels,)), ht.init.zeros((channels,))
    y = ht.batch_normalization_op(x, scale, bias, data_format="NHWC" if channels_last else "NCHW")
    first = ht.gradients(y, [x, scale, bias], dy)
    second = ht.gradients(first[0], [x, scale, dy], u)
    groups = dict(zip(MOVES, ([y], [*first, y], [*second, *first, y]), strict=True))
    executor = ht.Executor(groups, ctx=GPU, **options)
    feeds = {s: ht.array(array, GPU, dtype) for s, array in zip(slots, arrays, strict=True)}
    return [lambda n=name: executor.run(n, feed_dict=feeds, inference=False)[0] for name in MOVES]


def their_batch_norm(tensors):
    x, dy, u = (tensor.detach().requires_grad_() for tensor in tensors)
    scale, bias, mean, var = (
        x.new_full(x.shape[1:2], v, dtype=torch.float32) for v in (1, 0, 0, 1)
    )
    wrt = [x, scale.requires_grad_(), bias.requires_grad_()]

    def forward():
        return F.batch_norm(x, mean, var, scale, bias, training=True)

    def backward(create_graph=False):
        return torch.autograd.grad(forward(), wrt, dy, create_graph=create_graph)[0]

    return [forward, backward, lambda: torch.autograd.grad(backward(True), [x, scale, dy], u)[0]]


def agree(ours, theirs, channels_last):
    got, want = ours.asnumpy()[:1].astype(np.float64), theirs[:1].detach().double().cpu().numpy()
    got = got.transpose(0, 3, 1, 2) if channels_last else got
    return np.abs(got - want).max() <= 0.02 * np.abs(want).max()


def speedup(ours, theirs, same_results):
    """A mismatch does not end the run: in half precision, PyTorch's own sums can overflow."""
    return f"{theirs / ours:.2f}" + ("" if same_results else " (results differ)")


def each_pass(calls, setup):
    """Each pass's own time, as the difference between calls with and without it."""
    times = [seconds(call, setup) for call in calls]
    return np.diff([0, *(total for total, _ in times)]), [issue / total for total, issue in times]


def batch_norm_rows(setup, bandwidth):
    yield "shape | type | layout | pass | ms | of copy speed | host busy | cuDNN ms | torch ms | x"
    types, layouts = (torch.float32, torch.float16), (torch.contiguous_format, torch.channels_last)
    for shape, dtype, layout in itertools.product(setup.shapes, types, layouts):
        last = layout == torch.channels_last
        tensors = [torch.randn(shape, device=setup.torch_device).to(dtype) for _ in range(3)]
        tensors = [tensor.contiguous(memory_format=layout) for tensor in tensors]
        ours, theirs = our_batch_norm(tensors, last), their_batch_norm(tensors)
        same = [agree(a(), b(), last) for a, b in zip(ours, theirs, strict=True)]
        (own, host), (eager, _) = each_pass(ours, setup), each_pass(theirs, setup)
        cudnn, _ = each_pass(our_batch_norm(tensors, last, backends=["cudnn"])[:2], setup)
        for i, (name, moves) in enumerate(MOVES.items()):
            share = moves * tensors[0].nbytes / own[i] / bandwidth
            cells = ["x".join(map(str, shape)), str(dtype)[6:], "NHWC" if last else "NCHW", name]
            cells += [f"{own[i] * 1e3:.3f}", f"{share:.0%}", f"{host[i]:.0%}"]
            cells += [f"{cudnn[i] * 1e3:.3f}" if i < 2 else "", f"{eager[i] * 1e3:.3f}"]
            yield " | ".join([*cells, speedup(own[i], eager[i], same[i])])


def resnet50(x, net, setup):
    """The logits, from either framework's `net`."""
    x = net.pool(net.relu(net.conv_bn(x, 3, setup.width, 7, 2)))
    channels = setup.width
    for stage, count in enumerate(setup.blocks):
        width = setup.width * 2**stage
        for index in range(count):
            stride = 2 if stage and not index else 1
            y = net.relu(net.conv_bn(x, channels, width, 1, 1))
            y = net.relu(net.conv_bn(y, width, width, 3, stride))
            y = net.conv_bn(y, width, 4 * width, 1, 1)
            x = net.relu(y + (x if index else net.conv_bn(x, channels, 4 * width, 1, stride)))
            channels = 4 * width
    return net.head(x, channels)


def initial(*shape):
    """The same weights for both frameworks."""
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return values / np.float32(np.sqrt(np.prod(shape[1:])))


class OurNet:
    relu = staticmethod(ht.relu_op)

    def conv_bn(self, x, channels, width, size, stride):
        weight = ht.Variable("w", initial(width, channels, size, size))
        y = ht.conv2d_op(x, weight, size // 2, stride)
        return ht.batch_normalization_op(y, ht.init.ones((width,)), ht.init.zeros((width,)))

    def pool(self, x):
        return ht.max_pool2d_op(x, 3, 3, 1, 2)

    def head(self, x, channels):
        weight = ht.Variable("head", initial(1000, channels))
        return ht.linear_op(
            ht.reduce_mean_op(x, [2, 3]), weight, ht.init.zeros((1000,)), False, True
        )


class TheirNet:
    """Makes each layer on the first pass, and meets them again in order on later ones."""

    relu = staticmethod(torch.relu_)

    def __init__(self, **placement):
        self.layers, self.met, self.placement = torch.nn.ModuleList(), 0, placement

    def _layer(self, make):
        if self.met == len(self.layers):
            layer = make()
            layer[0].weight.data = torch.from_numpy(initial(*layer[0].weight.shape))
            self.layers.append(layer.to(**self.placement))
        self.met += 1
        return self.layers[self.met - 1]

    def conv_bn(self, x, channels, width, size, stride):
        def make():
            conv = torch.nn.Conv2d(channels, width, size, stride, size // 2, bias=False)
            return torch.nn.Sequential(conv, torch.nn.BatchNorm2d(width))

        return self._layer(make)(x)

    def pool(self, x):
        return F.max_pool2d(x, 3, 2, 1)

    def head(self, x, channels):
        def make():
            linear = torch.nn.Linear(channels, 1000)
            torch.nn.init.zeros_(linear.bias)
            return torch.nn.Sequential(linear)

        logits, self.met = self._layer(make)(x.mean((2, 3))), 0
        return logits


def our_step(images, labels, setup, allow_tf32):
    x, y = ht.placeholder_op("x"), ht.placeholder_op("labels")
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(resnet50(x, OurNet(), setup), y), [0])
    update = ht.optim.MomentumOptimizer(1e-3).minimize(loss)
    executor = ht.Executor([loss, update], ctx=GPU, allow_tf32=allow_tf32)
    feeds = {x: ht.array(images, GPU), y: ht.array(labels, GPU)}
    return lambda: executor.run(feed_dict=feeds)[0]


def their_step(images, labels, setup, layout):
    placement = {"device": setup.torch_device, "memory_format": layout}
    net, x = TheirNet(**placement), torch.from_numpy(images).to(**placement)
    y = torch.from_numpy(labels).to(setup.torch_device)
    resnet50(x, net, setup)
    optimizer = torch.optim.SGD(net.layers.parameters(), 1e-3, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(resnet50(x, net, setup), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def resnet_rows(setup):
    yield "precision | ms | host busy | torch NCHW ms | torch NHWC ms | x the faster"
    rng = np.random.default_rng(0)
    images = rng.standard_normal((setup.batch, 3, setup.image, setup.image), np.float32)
    data = images, rng.integers(1000, size=setup.batch), setup
    for tf32 in (False, True):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        steps = [our_step(*data, tf32)]
        steps += [their_step(*data, f) for f in (torch.contiguous_format, torch.channels_last)]
        losses = [float(step()) for step in steps]
        (own, issue), *eager = (seconds(step, setup) for step in steps)
        cells = ["TF32" if tf32 else "float32", f"{own * 1e3:.2f}", f"{issue / own:.0%}"]
        cells += [f"{total * 1e3:.2f}" for total, _ in eager]
        yield " | ".join([*cells, speedup(own, min(eager)[0], np.ptp(losses) <= 1e-3 * losses[0])])


def show(title, rows):
    header = next(rows)
    print(f"\n{title}\n\n| {header} |\n{'|---' * (header.count('|') + 1)}|", flush=True)
    for row in rows:
        print(f"| {row} |", flush=True)


def report(setup, parts):
    torch.backends.cudnn.benchmark = True  # we time cuDNN's algorithms too
    bandwidth = copy_bandwidth(setup)
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s, counting reads and writes.")
    if "batch-norm" in parts:
        title = "Batch norm. Targets: 80% of copy speed; double backward 5x PyTorch."
        show(title, batch_norm_rows(setup, bandwidth))
    if "resnet" in parts:
        show(f"A ResNet-50 step, batch {setup.batch}. Target: 1x PyTorch.", resnet_rows(setup))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["batch-norm", "resnet"])
    only = parser.parse_args().only
    try:
        ht.empty((1,), GPU)
    except ht.DeviceError as error:
        raise SystemExit(str(error)) from None
    versions = f"CuPy {cuda.cupy().__version__}, PyTorch {torch.__version__}"
    print(f"{torch.cuda.get_device_name(0)}, {versions}, cuDNN {torch.backends.cudnn.version()}")
    report(Setup(), [only] if only else ["batch-norm", "resnet"])


if __name__ == "__main__":
    main()
