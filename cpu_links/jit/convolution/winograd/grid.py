"""Where the tiles lie, and how a filter of any size is cut into pieces of 3 taps on a side.

Every image is seen as planes, which are its samples or, in a volume, the slices of its samples. A
tile's pixels lie as far apart as the filter's taps do, so a dilation only interleaves the tiles.

The pieces lie side by side in the depth of the products. Each slice of a 3-D filter has its own.
Along an axis, the last one may overlap the one before it, and has zeros for the taps they share.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from cpu_links.jit import records
from cpu_links.jit.emitter import Emitter, integer
from hetu_bn.kernels.convolution import Axis, Convolution
from hetu_bn.kernels.ir import Expr, maximum, minimum, select

_POINT = Axis(1, 1, 1, 1, 0, 0)


def simplified(problem: Convolution) -> Convolution:
    """The same work on the same memory, without the outer and inner axes that no window slides on.

    Rows of a 1x7 filter's image become samples. For a 7x1 filter, a row's length is a dilation.
    """

    def is_idle(axis: Axis) -> bool:
        return dataclasses.replace(axis, size=1, dilation=1) == _POINT

    axes, batch = list(problem.axes), problem.batch
    while axes[1:] and is_idle(axes[0]):
        batch *= axes.pop(0).size
    while axes[1:] and is_idle(axes[-1]) and axes[-2].stride == 1:
        n, a = axes.pop().size, axes.pop()
        axes.append(Axis(a.size * n, a.kernel, 1, a.dilation * n, a.low * n, a.high * n))
    return dataclasses.replace(problem, batch=batch, axes=tuple(axes))


def fields(problem: Convolution) -> dict[str, int]:
    """The images' sizes, the padding and the tiles' count. Along a missing axis, sizes are 1."""
    for_data, found = problem.direction == "data", {"batch": problem.batch}
    axes = [_POINT] * (3 - len(problem.axes)) + list(problem.axes)
    names = ("slices", "front"), ("height", "top"), ("width", "left")
    for axis, (size, padding) in zip(axes, names, strict=True):
        found[size], found[f"out_{size}"] = (axis.size, axis.output)[:: -1 if for_data else 1]
        found[padding] = axis.reach - 1 - axis.low if for_data else axis.low
    for axis, size, name in (axes[1], "height", "y"), (axes[2], "width", "x"):
        whole, rest = divmod(found[f"out_{size}"], 4 * axis.dilation)
        found[f"gap_{name}"] = axis.dilation
        found[f"tiles_{name}"] = whole * axis.dilation + min(rest, axis.dilation)
    found["tiles"] = problem.batch * found["out_slices"] * found["tiles_y"] * found["tiles_x"]
    return found


def filter_fields(kernel: Sequence[int]) -> dict[str, int]:
    z, y, x = (1, 1, *kernel)[-3:]
    counts = {"pieces_y": math.ceil(y / 3), "pieces_x": math.ceil(x / 3)}
    return {
        "kernel_z": z,
        "kernel_y": y,
        "kernel_x": x,
        "filter_pieces": z * math.prod(counts.values()),
    } | counts


def assume(job: Any, known: Sequence[tuple[str, int]]) -> None:
    """Makes constants of some fields, so that their loops and divisions drop out of the code."""
    vars(job).update((name, integer(value)) for name, value in known)


def steps(code: Emitter, count: Expr) -> Iterator[Expr]:
    """Yields in a loop from 0 to `count`, unless that is the constant 1."""
    if count.op == "constant" and count.data == 1:
        yield integer(0)
    else:
        with code.loop(0, count) as loop:
            yield loop.index


def each(code: Emitter, job: Any, first: Expr, count: Expr) -> Iterator[Sequence[Expr]]:
    """Yields in a loop: the tile's place in the block, and its plane and corner in the result."""
    row = first // job.tiles_x
    starts = [row // job.tiles_y]
    for index, gap in (row % job.tiles_y, job.gap_y), (first % job.tiles_x, job.gap_x):
        starts += [index // gap * gap * 4, index % gap]
    with code.loop(0, count, 1, starts) as tile:
        plane, top, down, left, along = tile.carried
        yield tile.index, plane, code.let(top + down), code.let(left + along)
        *next_x, row_ends = _following(left, along, job.gap_x, job.out_width)
        *next_y, plane_ends = _following(top, down, job.gap_y, job.out_height)
        next_y = [select(row_ends, new, old) for new, old in zip(next_y, (top, down), strict=True)]
        tile.carried = [select(row_ends & plane_ends, plane + 1, plane), *next_y, *next_x]


def _following(start: Expr, phase: Expr, gap: Expr, size: Expr) -> tuple[Expr, Expr, Expr]:
    """Along one axis: the next tile's start and phase, and whether that is the first again."""
    interleaves = (phase + 1 < gap) & (start + phase + 1 < size)
    ends = ~interleaves & (start + gap * 4 >= size)
    later = select(interleaves, start, select(ends, 0, start + gap * 4))
    return later, select(interleaves, phase + 1, 0), ends


def inside(start: Expr, gap: Expr, size: Expr, count: Expr | int) -> tuple[Expr, Expr]:
    """Of so many pixels, `gap` apart from `start` on: the range of those within the image."""
    low, high = (
        minimum((maximum(end, 0) + gap - 1) // gap, count) for end in (-start, size - start)
    )
    return low, high


def source_plane(job: Any, plane: Expr, tap: Expr) -> tuple[Expr, Expr]:
    """The plane that this slice of the filter reads for a plane of the result, and if it exists."""
    z = plane % job.out_slices - job.front + tap
    return plane // job.out_slices * job.slices + z, records.within(z, job.slices)


def pieces(code: Emitter, job: Any) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
    """Yields in a loop: a piece's number, its slice of the filter, and its first row and column."""
    for z in steps(code, job.kernel_z):
        for i in steps(code, job.pieces_y):
            for j in steps(code, job.pieces_x):
                row, column = (
                    minimum(i * 3, maximum(job.kernel_y - 3, 0)),
                    minimum(j * 3, job.kernel_x - 3),
                )
                yield (z * job.pieces_y + i) * job.pieces_x + j, z, row, column


def taps(job: Any, row: Expr, height: int) -> list[tuple[Expr, Expr, Expr, Expr]]:
    """For a row of the depth, its piece's taps: slice, row, column, and whether it is its own."""
    piece = row // job.channels % job.filter_pieces
    top, left = piece // job.pieces_x % job.pieces_y * 3, piece % job.pieces_x * 3
    rows = [minimum(top, job.kernel_y - height) + i for i in range(height)]
    columns = [minimum(left, job.kernel_x - 3) + j for j in range(3)]
    z = piece // job.pieces_x // job.pieces_y
    return [(z, i, j, (i >= top) & (j >= left)) for i in rows for j in columns]


def tap_number(job: Any, z: Expr, row: Expr, column: Expr) -> Expr:
    number: Expr = (z * job.kernel_y + row) * job.kernel_x + column
    return number
