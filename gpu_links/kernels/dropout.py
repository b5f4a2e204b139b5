"""Dropout masks, drawn on the device."""

import math
from typing import Any

from gpu_links.cuda import Call, address
from gpu_links.kernels import compiler
from hetu_bn.kernels.ir import arithmetic_type


def source(dtype: str) -> str:
    """The CUDA C that draws a mask of this type."""
    types = f"#define Element {dtype}\n#define Real {arithmetic_type(dtype)}\n"
    return types + compiler.read("dropout.cu")


def draw_mask(mask: Any, key: Any, keep_prob: float) -> Call:
    """Fills a dense `mask` with 0 or 1/keep_prob. `key` holds one int64."""
    blocks = max(1, min(math.ceil(mask.size / (4 * compiler.THREADS)), 2**16))
    words = [address(key), address(mask), mask.size, float(keep_prob)]
    return compiler.launch(source(mask.dtype.name), blocks, words, keep=(key, mask))
