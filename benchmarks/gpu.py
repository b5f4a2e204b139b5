"""Batch norm and training steps on gpu:0, beside PyTorch and the speed of a plain copy.

The most telling parts come first, and each row is printed as soon as it is measured.
"""

import argparse
import functools
import itertools
import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

import hetu_bn as ht
from benchmarks import deadline, networks, torch_models
from gpu_links import cuda

GPU = ht.gpu(0)
# Beyond the cache, each pass has to move the tensor this many times.
MOVES = {"forward": 3, "backward": 5, "double backward": 8}
# Far beyond any cache, and enough work to hide the time that Python takes to start a run.
SHAPES = [(256, 256, 56, 56), (256, 64, 112, 112), (2048, 2048, 7, 7)]
NETWORKS = ["MobileNetV2", "EfficientNet-B0", "U-Net"]  # beside ResNet-50
BATCH, RATE, MOMENTUM = 64, 1e-3, 0.9
BATCH_NORM_COLUMNS = "pass | ms | of copy speed | host busy | cuDNN ms | PyTorch ms | speed-up"
STEP_COLUMNS = "ms | host busy | PyTorch ms | in layout | speed-up"


@dataclass(frozen=True)
class Setup:
    repeats: int = 10
    rounds: int = 3
    torch_device: str = "cuda"
    compiler: str = "inductor"


def wait():
    cuda.cupy().cuda.runtime.deviceSynchronize()


def seconds(work, setup):
    """The median time of one call, and the time that the host takes to queue one."""
    totals, issues = [], []
    for _ in range(1 + setup.rounds):  # the first round plans, compiles and searches
        # One call into an empty queue: CUDA blocks the host once about 1,000 launches wait.
        wait()
        start = time.perf_counter()
        work()
        issues.append(time.perf_counter() - start)
        for _ in range(setup.repeats - 1):
            work()
        wait()
        totals.append((time.perf_counter() - start) / setup.repeats)
    return statistics.median(totals[1:]), statistics.median(issues[1:])


def copy_bandwidth(nbytes, setup):
    """Bytes read and written in a second."""
    source, target = (cuda.cupy().empty(nbytes, np.uint8) for _ in range(2))
    return 2 * nbytes / seconds(lambda: target.__setitem__(..., source), setup)[0]


def our_batch_norm(tensors, channels_last, **options):
    """For each pass, a call that runs it and all before it, and returns its first result."""
    arrays = [(t.permute(0, 2, 3, 1) if channels_last else t).float() for t in tensors]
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


def batch_norm_rows(shape, dtype, layout, setup):
    """A row of cells for each pass."""
    last = layout == "NHWC"
    tensors = [
        torch.randn(shape, device=setup.torch_device).to(
            getattr(torch, dtype), memory_format=memory_format(last)
        )
        for _ in range(3)
    ]
    bandwidth = copy_bandwidth(tensors[0].nbytes, setup)
    ours, theirs = our_batch_norm(tensors, last), their_batch_norm(tensors)
    same = [agree(a(), b(), last) for a, b in zip(ours, theirs, strict=True)]
    (own, host), (eager, _) = each_pass(ours, setup), each_pass(theirs, setup)
    cudnn, _ = each_pass(our_batch_norm(tensors, last, backends=["cudnn"])[:2], setup)
    rows = []
    for i, (name, moves) in enumerate(MOVES.items()):
        share = moves * tensors[0].nbytes / own[i] / bandwidth
        cells = [name, f"{own[i] * 1e3:.3f}", f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s"]
        cells += [f"{host[i]:.0%}", f"{cudnn[i] * 1e3:.3f}" if i < 2 else ""]
        rows.append([*cells, f"{eager[i] * 1e3:.3f}", speedup(own[i], eager[i], same[i])])
    return rows


def memory_format(channels_last):
    return torch.channels_last if channels_last else torch.contiguous_format


def our_step(network, images, labels, precision):
    """A call that takes one step and returns the loss, and the weights that it starts from."""
    x, y = ht.placeholder_op("x"), ht.placeholder_op("labels", dtype=np.int64)
    with ht.autocast("bfloat16" if precision == "bfloat16" else "float32"):
        loss = networks.loss(network.define(networks.HetuLayers(), x), y, network.per_pixel)
    update = ht.optim.MomentumOptimizer(RATE, MOMENTUM).minimize(loss)
    executor = ht.Executor([loss, update], ctx=GPU, seed=0, allow_tf32=precision == "TF32")
    feeds = {x: ht.array(images, GPU), y: ht.array(labels, GPU, np.int64)}
    return (lambda: executor.run(feed_dict=feeds)[0]), executor.state_dict()


def their_step(network, images, labels, precision, state, layout, wrap, setup):
    device, last = setup.torch_device, layout == "NHWC"
    weights = {
        name: tensor.detach().to(device).requires_grad_(tensor.requires_grad)
        for name, tensor in torch_models.tensors(state, last).items()
    }
    x = torch.from_numpy(images).to(device, memory_format=memory_format(last))
    y = torch.from_numpy(labels).to(device)
    optimizer = torch.optim.SGD(torch_models.parameters(weights), RATE, MOMENTUM)

    @wrap
    def compute_loss(x, y):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            return F.cross_entropy(network.define(torch_models.TorchLayers(weights), x), y)

    def step():
        optimizer.zero_grad()
        loss = compute_loss(x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def step_rows(network, precision, peer, setup, batch=BATCH):
    """One row. Eager PyTorch gets the faster of both layouts; the compiler picks its own."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "TF32"
    rng, shape = np.random.default_rng(0), (batch, *network.shape[1:])
    labels = rng.integers(2, size=(batch, *shape[2:] * network.per_pixel))
    work = network, rng.standard_normal(shape, np.float32), labels, precision
    ours, state = our_step(*work)
    losses, (own, issue), theirs = [float(ours())], seconds(ours, setup), []
    torch.compiler.reset()
    wrap = functools.partial(torch.compile, backend=setup.compiler, disable=peer == "eager")
    for layout in ("NCHW", "NHWC") if peer == "eager" else ("NHWC",):
        step = their_step(*work, state, layout, wrap, setup)
        losses.append(float(step()))
        theirs.append((seconds(step, setup)[0], layout))
    best, layout = min(theirs)
    same = np.ptp(losses) <= (0.03 if precision == "bfloat16" else 0.003) * losses[0]
    cells = [f"{own * 1e3:.2f}", f"{issue / own:.0%}", f"{best * 1e3:.2f}", layout]
    return [[*cells, speedup(own, best, same)]]


def measure(rows, *arguments):
    """What the worker process runs for each entry of a table."""
    torch.backends.cudnn.benchmark = True  # we time cuDNN's algorithms too
    cuda.cupy().get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()
    return rows(*arguments, Setup())


def batch_norm_table(shapes):
    """The header, and each entry's first cells with the job that measures the others."""
    entries = itertools.product(shapes, ("float32", "bfloat16"), ("NCHW", "NHWC"))
    return f"shape | type | layout | {BATCH_NORM_COLUMNS}", [
        (entry, functools.partial(measure, batch_norm_rows, *entry)) for entry in entries
    ]


def step_table(names, precisions, peer):
    """The same for training steps."""
    return f"network, batch {BATCH} | precision | peer | {STEP_COLUMNS}", [
        ((name, *entry), functools.partial(measure, step_rows, networks.NETWORKS[name], *entry))
        for name in names
        for entry in itertools.product(precisions, [peer])
    ]


PARTS = {
    "batch-norm": batch_norm_table(SHAPES[:1]),
    "resnet": step_table(["ResNet-50"], ["float32", "bfloat16", "TF32"], "eager"),
    "networks": step_table(NETWORKS, ["bfloat16", "float32"], "eager"),
    "more-shapes": batch_norm_table(SHAPES[1:]),
    "compiled-resnet": step_table(["ResNet-50"], ["bfloat16", "float32"], "torch.compile"),
    "compiled-networks": step_table(NETWORKS, ["bfloat16", "float32"], "torch.compile"),
}


def report(tables, minutes):
    """Prints the tables in Markdown, and returns whether no measurement failed."""
    jobs = [job for _, entries in tables for _, job in entries]
    results, failed = deadline.results(jobs, 60 * minutes, seconds_each=24 * minutes), False
    for header, entries in tables:
        print(f"\n| {header} |\n{'|---' * (header.count('|') + 1)}|", flush=True)
        for (first_cells, _), (rows, problem) in zip(entries, results, strict=False):
            failed |= bool(problem and problem.startswith("failed"))
            for cells in rows or [[problem]]:
                print(f"| {' | '.join(map(str, [*first_cells, *cells]))} |", flush=True)
    results.close()
    return not failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--minutes", type=float, default=7.5, help="what is left then is skipped")
    given = parser.parse_args()
    try:
        ht.empty((1,), GPU)
    except ht.DeviceError as error:
        raise SystemExit(str(error)) from None
    versions = f"CuPy {cuda.cupy().__version__}, PyTorch {torch.__version__}"
    print(f"{torch.cuda.get_device_name(0)}, {versions}, cuDNN {torch.backends.cudnn.version()}")
    raise SystemExit(not report([PARTS[name] for name in given.only], given.minutes))


if __name__ == "__main__":
    main()
