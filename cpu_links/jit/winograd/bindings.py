"""Arrays in, bound call out."""

import ctypes
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cpu_links import openmp
from cpu_links.calls import Array, Call, address, aligned, chain
from cpu_links.jit.launch import Launcher, team_size
from cpu_links.jit.simd import LANES
from cpu_links.jit.winograd import kernel
from cpu_links.onednn.elementwise import reorder
from cpu_links.onednn.library import Arg, OneDNNError, load
from cpu_links.onednn.matmul import matmul
from cpu_links.onednn.memory import Desc, any_format, dense
from cpu_links.onednn.primitive import Primitive

_CACHE_BYTES = 300_000  # for a block's inputs and outputs together
_SUMS_BYTES = 1 << 28  # for all threads' own filter gradients


@dataclass(frozen=True)
class Problem:
    batch: int
    height: int
    width: int
    channels: int
    filters: int
    top: int  # padding
    left: int

    @property
    def out_size(self) -> tuple[int, int]:
        return self.height + 2 * self.top - 2, self.width + 2 * self.left - 2

    @property
    def tiles(self) -> int:
        return self.batch * math.prod(math.ceil(size / 4) for size in self.out_size)

    def transposed(self) -> "Problem":
        """The convolution that gives this one's gradient for its data."""
        sizes = *self.out_size, self.filters, self.channels
        return Problem(self.batch, *sizes, 2 - self.top, 2 - self.left)

    def pays(self, threads: int, gradient: bool = False) -> bool:
        """Whether this beats direct convolution. A rule, so that every run rounds alike."""
        if self.channels % LANES or self.filters % LANES or min(self.channels, self.filters) < 16:
            return False
        if gradient and threads * 144 * self.channels * self.filters > _SUMS_BYTES:
            return False
        # Each thread streams the whole filter, which is four times as large once transformed.
        large = self.channels * self.filters > 128 * 128
        enough = self.tiles >= threads * (32 if gradient or large else 12)
        return enough and self.batch * math.prod(self.out_size) >= 0.55 * 16 * self.tiles

    def block(self, threads: int) -> int:
        """Tiles that a thread takes at a time."""
        widest = max(self.channels, self.filters)
        least = 64 if widest > 128 else 32
        wanted = max(least, _CACHE_BYTES // (144 * (self.channels + self.filters)))
        each = math.ceil(self.tiles / threads)
        size = math.ceil(each / math.ceil(each / wanted))
        # An odd count keeps the 36 planes from landing in the same few cache sets.
        return size | 1 if size > 16 else size


def _require_sizes(arrays: Sequence[Array | None], sizes: Sequence[int]) -> None:
    for array, size in zip(arrays, sizes, strict=True):
        if array is not None and array.nbytes < size:
            raise ValueError(f"expected {size} bytes, got an array of shape {array.shape}")


class _OverTiles:
    """Gives each thread its scratch, and a one-thread matmul that is bound to it."""

    def __init__(self, problem: Problem, threads: int, task: int, slope: float | None) -> None:
        self._threads, gradient = threads, task == kernel.FILTER_GRADIENT
        channels, filters, block = problem.channels, problem.filters, problem.block(threads)
        outputs, weights = dense((36, block, filters)), (36, channels, filters)
        with openmp.one_thread():
            if gradient:
                descs = dense((36, channels, block), (0, 2, 1)), outputs, None, dense(weights)
            else:
                descs = dense((36, block, channels)), any_format(weights), None, outputs
            self._matmuls = [matmul(*descs, accumulate=gradient) for _ in range(threads)]
        self._image_bytes = (
            4 * problem.batch * problem.height * problem.width * channels,
            4 * problem.batch * math.prod(problem.out_size) * filters,
        )
        sizes = [kernel.HEADER, 144 * block * channels, outputs.nbytes]
        sizes += [4 * math.prod(weights) * gradient, self._matmuls[0].scratch_bytes]
        self._offsets = np.cumsum([aligned(size) for size in sizes]).tolist()
        self._table = np.zeros((threads, 4), np.int64)
        self.scratch_bytes: int = threads * self._offsets[-1]
        self.implementation = f"winograd+{self._matmuls[0].implementation}"
        self._launcher = Launcher(
            kernel,
            "float32",
            threads,
            **dataclasses.asdict(problem),
            **dict(zip(("out_height", "out_width"), problem.out_size, strict=True)),
            **dict(zip(("inputs", "outputs", "sums"), self._offsets, strict=False)),
            task=task,
            block=block,
            workers=threads,
            stride=self._offsets[-1],
            matmuls=address(self._table),
            execute=ctypes.cast(load().dnnl_primitive_execute, ctypes.c_void_p).value or 0,
            rectifies=slope is not None,
            slope=slope or 0.0,
        )

    def _bind(self, scratch: Array, transformed: Array | None, **arrays: Array | None) -> Call:
        images = arrays["source"], arrays["result"], arrays.get("residual"), scratch
        _require_sizes(images, [*self._image_bytes, self._image_bytes[1], self.scratch_bytes])
        parts = scratch[: self.scratch_bytes].reshape(self._threads, -1)
        with openmp.one_thread():
            for row, own, primitive in zip(self._table, parts, self._matmuls, strict=True):
                _, inputs, outputs, sums, rest, _ = np.split(own, self._offsets)
                operands = [outputs, sums] if transformed is None else [transformed, outputs]
                primitive.bind([inputs, *operands], rest)
                row[:] = primitive.execute_arguments()
        addresses = {name: address(array) for name, array in arrays.items()}
        launch = self._launcher.bind(scratch=address(scratch), status=0, **addresses)

        def run() -> None:
            launch()
            if status := self._launcher.get("status"):
                raise OneDNNError(f"dnnl_primitive_execute failed with status {status}")

        return run


class Convolve(_OverTiles):
    def __init__(self, problem: Problem, threads: int, slope: float | None = None) -> None:
        super().__init__(problem, threads, kernel.CONVOLVE, slope)
        self.filter_desc = self._matmuls[0].desc(Arg.WEIGHTS)
        self._filters = problem.filters

    def bind(
        self,
        source: Array,
        transformed: Array,
        result: Array,
        scratch: Array,
        bias: Array | None = None,
        residual: Array | None = None,
    ) -> Call:
        _require_sizes([bias], [4 * self._filters])
        arrays = {"source": source, "result": result, "bias": bias, "residual": residual}
        return self._bind(scratch, transformed, **arrays)


class FilterGradient(_OverTiles):
    def __init__(self, problem: Problem, threads: int) -> None:
        super().__init__(problem, threads, kernel.FILTER_GRADIENT, None)
        self._filter_bytes = 36 * problem.channels * problem.filters

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        """Binds source, the result's gradient, and the filter's, which lies as (3, 3, in, out)."""
        source, grad, out = arrays
        _require_sizes([out], [self._filter_bytes])
        return self._bind(scratch, None, source=source, result=grad, weight=out)


class TransformFilter:
    """From a filter of shape (out, in, 3, 3) to what `Convolve` reads, for one of two passes."""

    implementation = "winograd"

    def __init__(
        self, shape: Sequence[int], source: Desc, result: Desc, for_data: bool, threads: int
    ) -> None:
        order = (2, 3, 0, 1) if for_data else (2, 3, 1, 0)
        channels, filters = (shape[axis] for axis in order[2:])
        plain = dense((36, channels, filters))
        threads = team_size(36 * channels * filters, threads)
        self._arrange = reorder(source, dense(shape, order))
        self._block: Primitive | None = None if plain == result else reorder(plain, result)
        self._result_bytes = result.nbytes
        sizes = [threads * kernel.HEADER, plain.nbytes // 4, plain.nbytes if self._block else 0]
        self._offsets = np.cumsum([aligned(size) for size in sizes]).tolist()
        reorders = [self._arrange, *filter(None, [self._block])]
        self.scratch_bytes: int = self._offsets[-1] + max(each.scratch_bytes for each in reorders)
        fields = {
            "channels": channels,
            "filters": filters,
            "flip": for_data,
            "stride": kernel.HEADER,
        }
        self._launcher = Launcher(
            kernel, "float32", threads, task=kernel.TRANSFORM_FILTER, **fields
        )

    def bind(self, arrays: Sequence[Array], scratch: Array) -> Call:
        source, result = arrays
        _require_sizes([result, scratch], [self._result_bytes, self.scratch_bytes])
        tiles, arranged, plain, rest = np.split(scratch, self._offsets)
        target = address(plain if self._block else result)
        calls = [
            self._arrange.bind([source, arranged], rest),
            self._launcher.bind(scratch=address(tiles), source=address(arranged), result=target),
        ]
        return chain([*calls, self._block.bind([plain, result], rest)] if self._block else calls)
