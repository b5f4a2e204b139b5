"""ResNet-20 on single-threaded ranks of this machine, beside DistributedDataParallel over gloo.

    python -m benchmarks.distributed [--ranks 2] [--batch 64] [--rounds 20]

Prints the tables of docs/distributed.md. The contenders take turns, one step each, so that a
noisy machine disturbs them alike; a figure is the median step, timed on the slowest rank.
"""

import argparse
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from resnet import resnet

import hetu_bn as ht
from benchmarks.turns import KEEP_MEMORY

WARM_UP = 3


def hetu_step(images, classes, sync=False, **options):
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels")
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(resnet(x, sync=sync), labels), [0])
    train = ht.optim.MomentumOptimizer(0.01).minimize(loss)
    executor = ht.Executor([loss, train], seed=0, num_threads=1, **options)
    return executor, lambda: executor.run(feed_dict={x: images, labels: classes})


def torch_step(images, classes, state, distributed):
    import torch
    from torch import nn

    from benchmarks import torch_models

    class ResNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch_models.tensors(state)
            for name, tensor in self.weights.items():
                if tensor.requires_grad:
                    self.weights[name] = nn.Parameter(tensor)
                    self.register_parameter(name, self.weights[name])

        def forward(self, x):
            return torch_models.resnet(x, self.weights)

    model = ResNet().to(memory_format=torch.channels_last)
    if distributed:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    x = torch.from_numpy(images).contiguous(memory_format=torch.channels_last)
    labels = torch.from_numpy(classes)

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def measure(contenders, rounds):
    """`contenders` maps a name to a step and how many ranks make it."""
    from mpi4py import MPI

    comm, times = MPI.COMM_WORLD, {name: [] for name in contenders}
    for _ in range(WARM_UP + rounds):
        for name, (step, ranks) in contenders.items():
            comm.Barrier()
            start = time.perf_counter()
            if comm.rank < ranks:
                step()
            elapsed, done = time.perf_counter() - start, comm.Ibarrier()
            while not done.Test():  # a rank with nothing to do leaves its core idle
                time.sleep(0.002)
            times[name].append(comm.allreduce(elapsed, MPI.MAX))
    return {name: statistics.median(found[WARM_UP:]) for name, found in times.items()}


def traffic(executor):
    """For each kind of collective in a step, the bytes that one rank puts into each."""
    sizes = {"AgreeOp": [], "AllReduceStartOp": [], "AllGatherStatisticsOp": [], "AllReduceOp": []}
    for step in executor.plan().steps:
        if step.op_type in sizes:
            sizes[step.op_type].append(step.outputs[0].nbytes if step.outputs else 16)
    return sizes


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def report(contenders, times, synced, batch):
    rows = []
    for (library, what), (_, ranks) in contenders.items():
        step = times[library, what]
        speedup = ranks * times[library, "1 rank"] / step
        figures = f"{step * 1e3:.0f}", f"{ranks * batch / step:.0f}", f"{speedup:.2f}x"
        rows.append([f"{library}, {what}", *figures])
    table([f"Batch {batch} per rank", "ms per step", "Images/s", "Against its 1 rank"], rows)

    labels = ["Handshake", "Gradient buckets", "Statistics, if sync", "Gradient sums, if sync"]
    pairs = zip(labels, synced.values(), strict=True)
    table(
        ["Per step and rank", "Collectives", "Bytes"],
        [[label, len(each), f"{sum(each):,}"] for label, each in pairs],
    )


def work(arguments):
    rank, ranks = ht.dist.rank(), ht.dist.nrank()
    rng = np.random.default_rng(rank)
    images = rng.standard_normal((arguments.batch, 3, 32, 32), np.float32)
    data = images, rng.integers(10, size=arguments.batch)
    _, alone = hetu_step(*data)
    plain, plain_step = hetu_step(*data, comm_mode="AllReduce")
    synced, synced_step = hetu_step(*data, sync=True, comm_mode="AllReduce")
    contenders = {
        ("hetu_bn", "1 rank"): (alone, 1),
        ("hetu_bn", f"{ranks} ranks"): (plain_step, ranks),
        ("hetu_bn", f"{ranks} ranks, sync=True"): (synced_step, ranks),
        ("hetu_bn", f"{ranks} unconnected processes"): (alone, ranks),
    }
    has_torch = importlib.util.find_spec("torch") is not None
    if has_torch:
        import torch.distributed

        torch.set_num_threads(1)
        store = torch.distributed.FileStore(f"{arguments.meeting_place}/gloo", ranks)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        state = plain.state_dict()
        contenders["PyTorch", "1 rank"] = torch_step(*data, state, False), 1
        contenders["PyTorch", f"{ranks} ranks, DDP"] = torch_step(*data, state, True), ranks
    times = measure(contenders, arguments.rounds)
    if has_torch:
        torch.distributed.destroy_process_group()
    if rank == 0:
        report(contenders, times, traffic(synced), arguments.batch)
        if not has_torch:
            print("PyTorch is not installed, so it was left out.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, default=64, help="per rank")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--meeting-place", help=argparse.SUPPRESS)  # given to the ranks
    arguments = parser.parse_args()
    if arguments.ranks < 2 or min(arguments.batch, arguments.rounds) < 1:
        parser.error("--ranks must be 2 or more, and --batch and --rounds 1 or more")
    if arguments.meeting_place:
        return work(arguments)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.getenv('PATH')}"
    mpiexec = shutil.which("mpiexec", path=path)
    if mpiexec is None:
        sys.exit('This benchmark needs MPI: pip install ".[mpi]" mpich')
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    environment.update(KEEP_MEMORY)
    environment.setdefault("MPIEXEC_TIMEOUT", "1800")
    with tempfile.TemporaryDirectory() as directory:
        worker = ["-m", "benchmarks.distributed", *sys.argv[1:], "--meeting-place", directory]
        command = [mpiexec, "-n", str(arguments.ranks), sys.executable, *worker]
        sys.exit(subprocess.call(command, env=environment, cwd=Path(__file__).parents[1]))


if __name__ == "__main__":
    main()
