"""Compiles CUDA C whose kernel is named `run` and takes one struct, and binds launches of it."""

import functools
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpu_links import cuda
from gpu_links.cuda import Call

THREADS = 256  # as in common.cuh
# Only what a description spells as fma is fused, so a value that is computed twice agrees.
OPTIONS = ("--std=c++17", "--fmad=false")


@functools.cache
def read(file: str) -> str:
    """With includes spelled out, so that CuPy's cache on disk notices a change in them."""
    text = Path(__file__).with_name(file).read_text()
    return re.sub(r'#include "(.+)"', lambda match: read(match[1]), text)


@functools.cache
def _kernel(source: str, device_id: int) -> Any:
    kernel = cuda.cupy().RawKernel(source, "run", options=OPTIONS)
    kernel.compile()  # now, so that a launch cannot fail on it
    return kernel


def launch(source: str, blocks: int, words: Sequence[float], keep: object) -> Call:
    """A launch on the stream that is current then. `keep` holds what the words point to."""
    packed = struct.pack("".join("d" if isinstance(w, float) else "q" for w in words), *words)
    # Plain bytes: for an array with fields, CuPy would run Python code at every launch.
    argument = np.frombuffer(packed, f"V{len(packed)}")
    kernel = _kernel(source, cuda.current_device())
    call = functools.partial(kernel, (blocks,), (THREADS,), (argument,))
    call.__dict__["keep"] = keep
    return call
