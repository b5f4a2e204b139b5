"""Batch norm on oneDNN's primitives, for float32 matrices of (positions, channels).

oneDNN adds up in float32, which loses the variance under a large mean and drifts on long sums. So
the primitives only see centered blocks of rows, and the blocks' sums are merged in float64.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cpu_links.calls import Array, aligned
from cpu_links.onednn.elementwise import binary
from cpu_links.onednn.library import Algorithm, Arg, Prop
from cpu_links.onednn.memory import dense
from cpu_links.onednn.primitive import Primitive, describe

_GLOBAL_STATS, _SCALE, _SHIFT = 1, 2, 4
_BLOCK_ROWS = 16384
# Fractions spread evenly over [0, 1), in steps of the golden ratio so as to follow no period.
_SAMPLE = np.arange(1, 128) * 0.6180339887498949 % 1


class _Block:
    """The primitives for one number of rows."""

    def __init__(self, rows: int, channels: int) -> None:
        # Many short images, not one long one: the fast kernels share work out by image.
        height = next((n for n in (64, 32, 16, 8, 4, 2) if rows % n == 0 and rows > n), rows)
        data = dense((rows // height, channels, height, 1), (0, 2, 3, 1))
        matrix = dense((rows, channels))
        self.subtract = binary(Algorithm.BINARY_SUB, matrix, dense((1, channels)))
        self.add = binary(Algorithm.BINARY_ADD, matrix, matrix)
        statistics = [Arg.MEAN, Arg.VARIANCE]
        training = describe(
            "batch_normalization_forward", Prop.FORWARD_TRAINING, data, data, 1.0, 0
        )
        self.measure = Primitive(training, [Arg.SRC, Arg.DST, *statistics])
        flags = _GLOBAL_STATS | _SCALE | _SHIFT
        given = describe(
            "batch_normalization_forward", Prop.FORWARD_INFERENCE, data, data, 0.0, flags
        )
        self.affine = Primitive(given, [Arg.SRC, Arg.DST, *statistics, Arg.SCALE, Arg.SHIFT])
        backward = describe(
            "batch_normalization_backward", Prop.BACKWARD, data, data, data, 0.0, flags, training
        )
        outputs = [Arg.DIFF_SRC, Arg.DIFF_SCALE, Arg.DIFF_SHIFT]
        self.sums = Primitive(backward, [Arg.SRC, Arg.DIFF_DST, *statistics, Arg.SCALE, *outputs])
        self.scratch_bytes = max(
            primitive.scratch_bytes
            for primitive in (self.subtract, self.add, self.measure, self.affine, self.sums)
        )


@dataclass(frozen=True)
class _Work:
    block: _Block
    rows: slice
    temporary: Array
    scratch: Array

    def run(self, primitive: Primitive, *arrays: Array) -> None:
        primitive.bind(arrays, self.scratch)()


def _single(values: Array) -> Array:
    return np.ascontiguousarray(values, np.float32)


class BatchNorm:
    """Per-channel arguments and results are float64 vectors."""

    def __init__(self, rows: int, channels: int) -> None:
        self._rows, self._ones = rows, np.ones(channels, np.float32)
        sizes = {min(rows, _BLOCK_ROWS), rows % _BLOCK_ROWS} - {0}
        self._blocks = {size: _Block(size, channels) for size in sizes}
        self._temporary_bytes = aligned(4 * max(sizes) * channels)
        largest = max(block.scratch_bytes for block in self._blocks.values())
        self.scratch_bytes = self._temporary_bytes + largest
        self.implementation = self._blocks[max(sizes)].measure.implementation

    def moments(self, x: Array, scratch: Array) -> tuple[Array, Array]:
        """Mean and biased variance."""
        center = self._near_mean(x)
        mean, var = np.empty_like(center), np.empty_like(center)
        first, second = np.zeros((2, len(center)))
        for work in self._each(scratch):
            rows = x[work.rows]
            work.run(work.block.subtract, rows, center, work.temporary)
            work.run(work.block.measure, work.temporary, work.temporary, mean, var)
            drift, weight = mean.astype(np.float64), len(rows) / self._rows
            first += weight * drift
            second += weight * (var + drift * drift)
        return center + first, np.maximum(second - first * first, 0)

    def affine(
        self,
        x: Array,
        out: Array,
        center: Array,
        gain: Array,
        offset: Array,
        scratch: Array,
        accumulate: bool = False,
    ) -> None:
        """out = (x - center) * gain + offset, on top of what it holds if `accumulate`."""
        high = _single(center)
        shift = np.where(center == high, offset, offset - (center - high) * gain)
        vectors = high, self._ones, _single(gain), _single(shift)
        for work in self._each(scratch):
            rows = out[work.rows]
            work.run(
                work.block.affine, x[work.rows], work.temporary if accumulate else rows, *vectors
            )
            if accumulate:
                work.run(work.block.add, rows, work.temporary, rows)

    def sums(
        self, x: Array, dy: Array, center: Array, scratch: Array, is_mean: bool
    ) -> tuple[Array, Array]:
        """The sums of dy and of dy * (x - center).

        If `center` is x's own mean, dy's mean adds nothing to the second, and is taken out first.
        """
        high = _single(center)
        level = self._near_mean(dy) if is_mean else np.zeros_like(high)
        plain, weighted = np.empty_like(high), np.empty_like(high)
        first, second = np.zeros((2, len(high)))
        for work in self._each(scratch):
            work.run(work.block.subtract, dy[work.rows], level, work.temporary)
            inputs = x[work.rows], work.temporary, high, self._ones, self._ones
            work.run(work.block.sums, *inputs, work.temporary, weighted, plain)
            first += plain
            second += weighted
        return first + self._rows * level.astype(np.float64), second - (center - high) * first

    def _near_mean(self, values: Array) -> Array:
        """The median of a sample of rows, which an outlier cannot drag away from the rest."""
        sample = np.sort(values[(_SAMPLE * self._rows).astype(np.intp)], axis=0)
        low, median, high = sample[[len(sample) // 8, len(sample) // 2, -1 - len(sample) // 8]]
        # Values that lie around 0 are centred already. Moving them makes the float32 sums drift.
        return _single(np.where((low < 0) & (high > 0), 0, median))

    def _each(self, scratch: Array) -> Iterator[_Work]:
        temporary, rest = scratch[: self._temporary_bytes], scratch[self._temporary_bytes :]
        for start in range(0, self._rows, _BLOCK_ROWS):
            stop = min(start + _BLOCK_ROWS, self._rows)
            yield _Work(self._blocks[stop - start], slice(start, stop), temporary, rest)
