"""The GPU's kernels for `hetu_bn.kernels.take`."""

import math
from collections.abc import Sequence
from typing import Any

from gpu_links.cuda import Call, address
from gpu_links.kernels import compiler
from hetu_bn.kernels.ir import arithmetic_type
from hetu_bn.kernels.take import Extents, Move

# Each thread that adds reads every position, so there are no more of them than a GPU runs at once.
_ADDING_THREADS = 2**16


def source(move: Move) -> str:
    """The CUDA C of one kind of move."""
    macros = {
        "Element": move.element,
        "Real": arithmetic_type(move.element),
        "TAKES": int(move.action == "take"),
        "ADDS": int(move.action == "add"),
        "TAPS": move.taps,
        "PER_ELEMENT": int(move.per_element),
    }
    lines = (f"#define {name} {value}\n" for name, value in macros.items())
    return "".join(lines) + compiler.read("take.cu")


def bind(move: Move, extents: Extents, arrays: Sequence[Any]) -> Call:
    """`arrays` are the table, the rows, the positions and any weights.

    What is written must not be empty. Adding takes float32 or float64.
    """
    columns, parts = extents.outer * extents.inner, extents.picks
    if move.action == "add":
        parts = max(1, min(extents.size, _ADDING_THREADS // columns))
    blocks = max(1, min(math.ceil(columns * parts / compiler.THREADS), 2**16))
    starts = [*map(address, arrays), 0][:4]
    return compiler.launch(source(move), blocks, [*starts, *extents, parts], keep=arrays)
