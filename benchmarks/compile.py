"""A PyTorch script with `torch.compile(model, backend="hetu_bn")`, beside eager and Inductor.

docs/compile.md explains the method.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

from benchmarks import footprint, report, turns
from cpu_links import cores

CONTESTANTS = {
    "hetu_bn": ("pytorch", "backend"),
    "PyTorch": ("pytorch", "eager"),
    "PyTorch last": ("pytorch", "last"),
    "Inductor": ("pytorch", "compile"),
}


def steps(works, args):
    field = turns.Field(CONTESTANTS, args.threads, CONTESTANTS)
    try:
        return report.table({work: field.race(work, args.rounds, args.seconds) for work in works})
    finally:
        field.close()


def _cpu_seconds(call):
    """Also those of the programs that it starts, such as a C++ compiler."""
    start = sum(os.times()[:4])
    call()
    return sum(os.times()[:4]) - start


def _compile_seconds(work, variant, threads, cache):
    """What the first step takes beyond a later one."""
    os.environ.update(NUMBA_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its pool's time would not be counted
    from benchmarks.contestants.pytorch import make

    step = make(work, variant, threads)
    return _cpu_seconds(step) - _cpu_seconds(step)


def _in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_compile_seconds, *arguments).result()


def compiling(works, args):
    lines = ["| Work | hetu_bn | Inductor | hetu_bn, cached | Inductor, cached |", "|---" * 5 + "|"]
    for work in works:
        with tempfile.TemporaryDirectory() as cache:
            variants = ["backend", "compile"] * 2
            seconds = [_in_new_process(work, each, args.threads, cache) for each in variants]
        lines.append(f"| {work.name} | {' | '.join(f'{each:.1f}' for each in seconds)} |")
    return lines


def memory(works, args):
    """Always of all the networks."""
    return footprint.memory(args.threads, CONTESTANTS["hetu_bn"])


def main():
    tables = {table.__name__: table for table in (steps, compiling, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    parser.add_argument("--networks", nargs="+", choices=footprint.WORKS, default=footprint.WORKS)
    parser.add_argument("--rounds", type=int, choices=range(2, 100), default=7, metavar="N")
    parser.add_argument("--seconds", type=float, default=30, help="the least for each row")
    parser.add_argument("--threads", type=int, default=cores.physical())
    args = parser.parse_args()
    turns.set_up(args.threads)
    for name in args.only:
        lines = tables[name]([footprint.WORKS[network] for network in args.networks], args)
        print(f"\n## {name}\n", *lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
