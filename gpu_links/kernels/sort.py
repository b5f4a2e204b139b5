"""The positions that sort an array along one axis."""

import math
from typing import Any

from gpu_links.cuda import Call, address
from gpu_links.kernels import compiler
from hetu_bn.kernels.ir import arithmetic_type


def source(element: str) -> str:
    """The CUDA C for values of this type."""
    macros = f"#define Element {element}\n#define Real {arithmetic_type(element)}\n"
    return macros + compiler.read("sort.cu")


def bind(values: Any, out: Any, scratch: Any, axis: int, descending: bool) -> list[Call]:
    """A launch for each round. The arrays are C-contiguous, and `scratch` as large as `out`."""
    shape, kernel = values.shape, source(values.dtype.name)
    extents = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    blocks = max(1, min(math.ceil(values.size / compiler.THREADS), 2**16))
    rounds, calls = max(1, (shape[axis] - 1).bit_length()), []
    # The two take turns, so that the last round writes to `out`.
    before, after = (scratch, out) if rounds % 2 else (out, scratch)
    for done in range(rounds):
        words = [*map(address, (values, before, after)), *extents, 2**done, int(descending)]
        calls.append(compiler.launch(kernel, blocks, words, keep=(values, out, scratch)))
        before, after = after, before
    return calls
