"""Compiles a `.cu` file for one element type and set of flags, and binds launches of it."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from struct import Struct
from typing import Any

import numpy as np

from gpu_links import cuda
from gpu_links.cuda import Call

THREADS = 256  # as in common.cuh
ELEMENTS = ("float16", "bfloat16", "float32", "float64")
_POINTERS = ("In", "Out", "Reals", "Doubles", "Bytes", "Indices")
_WORDS = {"Index": "q", "double": "d", "Vector": "Qq", **dict.fromkeys(_POINTERS, "Q")}


@functools.cache
def source(file: str) -> str:
    """With includes spelled out, so that CuPy's cache on disk notices a change in them."""
    text = Path(__file__).with_name(file).read_text()
    return re.sub(r'#include "(.+)"', lambda match: source(match[1]), text)


@functools.cache
def flag_names(file: str) -> tuple[str, ...]:
    return tuple(sorted(set(re.findall(r"\b(?:(?:HAS|IS)_[A-Z0-9_]+|PLANES)\b", source(file)))))


def options(file: str, element: str, width: int, flags: Mapping[str, object]) -> tuple[str, ...]:
    switches = (f"-D{name}={int(bool(flags.get(name.lower())))}" for name in flag_names(file))
    return ("--std=c++17", f"-DELEMENT={element}", f"-DWIDTH={width}", *switches)


@functools.cache
def _layout(file: str, name: str) -> tuple[Struct, dict[str, tuple[str, int]], int]:
    """How to pack the struct, each field's type and first word, and the number of words."""
    (body,) = re.findall(rf"^struct {name} {{(.*?)}};", source(file), re.DOTALL | re.MULTILINE)
    words, places = "", {}
    for declaration in body.split(";")[:-1]:
        kind, *fields = declaration.replace(",", " ").split()
        for field in fields:
            places[field] = kind, len(words)
            words += _WORDS[kind]
    return Struct(words), places, len(words)


def struct(file: str, name: str, fields: Mapping[str, Any]) -> Any:
    """The file's struct of this name, to pass by value. Absent fields are zero."""
    packer, places, count = _layout(file, name)
    words: list[Any] = [0] * count
    for field, value in fields.items():
        kind, at = places[field]
        if value is not None:
            words[at] = value if kind in ("Index", "double") else cuda.address(value)
            if kind == "Vector":
                words[at + 1] = value.itemsize
    # Plain bytes: for an array with fields, CuPy would run Python code at every launch.
    return np.frombuffer(packer.pack(*words), f"V{packer.size}")


@functools.cache
def _kernel(file: str, name: str, compiler_options: tuple[str, ...], device_id: int) -> Any:
    kernel = cuda.cupy().RawKernel(source(file), name, options=compiler_options)
    kernel.compile()  # now, so that a launch cannot fail on it
    return kernel


def launch(
    file: str,
    name: str,
    compiler_options: tuple[str, ...],
    grid: tuple[int, ...],
    threads: int,
    *structs: Any,
    keep: object,
) -> Call:
    """A launch on the stream that is current then. `keep` holds what the structs point to."""
    kernel = _kernel(file, name, compiler_options, cuda.current_device())
    call = functools.partial(kernel, grid, (threads,), structs)
    call.__dict__["keep"] = keep
    return call


def blocks(size: int, per_block: int = THREADS) -> int:
    return -(-size // per_block)
