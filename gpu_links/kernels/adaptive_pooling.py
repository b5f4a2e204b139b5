"""Adaptive average pooling with windows of unequal lengths, which cuDNN lacks."""

import math
from collections.abc import Sequence
from typing import Any

from gpu_links.cuda import Call, address
from gpu_links.kernels import compiler
from hetu_bn.kernels.ir import arithmetic_type


def source(given: str, result: str, is_gradient: bool) -> str:
    """The CUDA C for these types."""
    types = {"Source": given, "Target": result, "Real": arithmetic_type(result)}
    macros = {**types, "GRADIENT": int(is_gradient)}
    lines = (f"#define {name} {value}\n" for name, value in macros.items())
    return "".join(lines) + compiler.read("adaptive_pooling.cu")


def bind(
    code: str, arrays: Sequence[Any], old: Sequence[int], new: Sequence[int], channels_last: bool
) -> Call:
    """Runs `code` from the first array, of shape `old`, to the second, of shape `new`."""
    outer, inner = (old[0], old[1]) if channels_last else (old[0] * old[1], 1)
    ones = [1] * (5 - len(old))
    words = [*map(address, arrays), outer, *ones, *old[2:], *ones, *new[2:], inner]
    blocks = max(1, min(math.ceil(math.prod(new) / compiler.THREADS), 2**16))
    return compiler.launch(code, blocks, words, keep=arrays)
