"""Builds CUDA C with g++ and cuda_shim.h, and launches it on host memory."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

SHIM = Path(__file__).with_name("cuda_shim.h")
BUILDS = Path(__file__).parents[2] / "build" / "cuda_on_cpu"
# A misaligned pack would fault on a GPU, so it must here too.
COMPILE = [
    *("g++", "-xc++", "-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-nostdlib"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    *("-fno-gnu-unique", "-fno-strict-aliasing", "-fcf-protection=none", "-fno-exceptions"),
    "-Werror=undef",  # or `#if` would take a misspelt name for 0
]
PROBLEMS = {1: "threads disagree about a barrier", 2: "the arguments have the wrong size"}


@functools.cache
def why_unusable():
    try:
        probe = [*COMPILE, "-fsyntax-only", "-"]
        failed = subprocess.run(probe, input=SHIM.read_bytes(), capture_output=True).returncode
    except FileNotFoundError:
        failed = True
    return "simulating a GPU needs g++ 12 or later" if failed else None


@functools.cache
def _build(source, name, level):
    text, command = "\n".join([SHIM.read_text(), source, f"EXPORT({name})"]), [*COMPILE, level]
    built = BUILDS / f"{hashlib.sha256(repr((command, text)).encode()).hexdigest()[:24]}.so"
    if not built.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as folder:
            output = Path(folder, "kernel.so")
            subprocess.run(
                [*command, "-o", output, "-", "-lm", "-lc", "-lgcc"],
                input=text.encode(),
                check=True,
            )
            os.replace(output, built)
    return ctypes.CDLL(str(built))


def kernel(source, name, options):
    """A function of (grid, block, addresses of the arguments, their bytes if known)."""

    def launch(grid, block, addresses, nbytes=0):
        columns, rows = (*grid, 1)[:2]
        assert 0 < columns < 2**31 and 0 < rows < 2**16 and 0 < block[0] <= 256
        sizes = (ctypes.c_int * 4)(columns, rows, *block, nbytes)
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        # Optimising takes longer than a small grid does without it.
        status = _build(source, name, "-O1" if columns * rows > 64 else "-O0").launch(
            sizes, pointers
        )
        assert not status, f"{name}: {PROBLEMS[status]}"

    return launch
