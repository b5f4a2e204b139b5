"""Batch norm, its two derivatives and its running statistics, on any (outer, channels, inner).

Arrays are passed under the names of the fields of `Job` in the kernel's file. Those of full size
are dense, of one type, and lie alike; the others are contiguous. `stats` is rows of mean, biased
variance and count. An output may be the memory of an input of full size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_links import cuda
from gpu_links.cuda import Call, chain
from gpu_links.kernels.launch import THREADS, blocks, launch, options, struct

# The most that any pass needs for each channel.
SUMS, COEFFICIENTS = 5, 10
# Enough blocks for a few waves on the largest chips, each with enough packs to repay its start.
_BLOCKS, _PACKS_PER_THREAD = 2048, 8
_SHORTEST_PLANE = 128


@dataclass(frozen=True)
class Tiling:
    """How blocks share a tensor: see sweep.cuh. It depends on the shape alone, not on the chip."""

    outer: int
    channels: int
    inner: int
    element: str
    planes: bool
    width: int
    across: int
    grid: tuple[int, int]

    @property
    def size(self) -> int:
        return self.outer * self.channels * self.inner

    @property
    def terms(self) -> int:
        """Partial sums for each channel."""
        return self.grid[1] * (1 if self.planes else self.inner) if self.size else 0

    @property
    def scratch_bytes(self) -> int:
        return 8 * self.channels * (1 + COEFFICIENTS + SUMS * self.terms)


def tile(outer: int, channels: int, inner: int, element: str) -> Tiling:
    planes = inner >= _SHORTEST_PLANE
    run = inner if planes else channels * inner
    width = 2 if element == "float64" else 4
    width = 1 if run % width else width
    if planes:
        across, groups, packs = 1, channels, outer * inner // width
    else:
        across = min(32, _power_of_two(run // width))
        groups, packs = blocks(run // width, across), outer * across
    parts = min(blocks(packs, THREADS * _PACKS_PER_THREAD), _BLOCKS // max(groups, 1))
    return Tiling(outer, channels, inner, element, planes, width, across, (groups, max(parts, 1)))


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class _Sweep:
    """The launches of one file's three kernels."""

    def __init__(self, file: str, tiling: Tiling, scratch: Any, reduces: bool) -> None:
        self.file, self.tiling, self.scratch = file, tiling, scratch
        self.terms = tiling.terms if reduces else 0
        start, end = 8 * tiling.channels, 8 * tiling.channels * (1 + COEFFICIENTS)
        sizes = {name: getattr(tiling, name) for name in ("outer", "channels", "inner", "across")}
        memory = {"coefficients": scratch[start:end], "partials": scratch[end:]}
        self.geometry = struct(file, "Tiling", {**sizes, **memory, "terms": self.terms})

    def bind(self, kernels: Sequence[str], job: Mapping[str, Any], **flags: object) -> list[Call]:
        tiling = self.tiling
        present = {f"has_{name}": value is not None for name, value in job.items()}
        flags = {**present, **flags, "planes": tiling.planes}
        compiled = options(self.file, tiling.element, tiling.width, flags)
        structs = self.geometry, struct(self.file, "Job", job)
        shapes = {
            "reduce": (tiling.grid, THREADS, self.terms),
            "finish": (
                (tiling.channels,),
                min(THREADS, _power_of_two(self.terms)),
                tiling.channels,
            ),
            "apply": (tiling.grid, THREADS, tiling.size),
        }
        return [
            launch(self.file, name, compiled, *shapes[name][:2], *structs, keep=(job, self.scratch))
            for name in kernels
            if shapes[name][2]
        ]


def _kernels(*outputs: Any) -> list[str]:
    applies = any(output is not None for output in outputs)
    return ["reduce", "finish", "apply"] if applies else ["reduce", "finish"]


def _any_of(arrays: Mapping[str, Any], *names: str) -> bool:
    return any(arrays.get(name) is not None for name in names)


def normalize(
    tiling: Tiling,
    arrays: Mapping[str, Any],
    scratch: Any,
    eps: float,
    measures: bool,
    slope: float | None = None,
) -> Call:
    """Unless it `measures` the batch, it uses `mean` and `var`, which default to 0 and 1."""
    sweep = _Sweep("forward.cu", tiling, scratch, measures)
    job = {**arrays, "estimate": scratch, "eps": eps, "slope": slope, "measures": measures}
    calls = []
    if measures and _any_of(arrays, "mask"):
        calls = sweep.bind(_kernels(), job, has_relu=slope is not None)
        job = {**job, "refines": True}
    return chain(calls + sweep.bind(_kernels(arrays.get("y")), job, has_relu=slope is not None))


def gradient(
    tiling: Tiling,
    arrays: Mapping[str, Any],
    scratch: Any,
    eps: float,
    training: bool,
    slope: float | None = None,
    inverted: bool = False,
) -> Call:
    """With a `slope`, dy is gated by the sign of `y`, or else of the recomputed output."""
    reduces = _any_of(arrays, "dscale", "dbias", "gated", "sums")
    reduces = reduces or (training and not _any_of(arrays, "given_sums"))
    sweep = _Sweep("backward.cu", tiling, scratch, reduces)
    job = {**arrays, "eps": eps, "slope": slope, "inverse_slope": 1 / (slope or 1)}
    flags = {"is_training": training, "is_inverted": inverted, "has_relu": slope is not None}
    calls = sweep.bind(_kernels(), job, **flags)
    if _any_of(arrays, "gated"):
        # One read in place of three, which `gated` may have overwritten besides.
        job = {**job, "dy": arrays["gated"], "dy2": None, "y": None, "gated": None}
        flags["has_relu"] = False
    return chain(calls + sweep.bind(["apply"] if _any_of(arrays, "dx") else [], job, **flags))


def double_gradient(
    tiling: Tiling, arrays: Mapping[str, Any], scratch: Any, eps: float, training: bool
) -> Call:
    reduces = _any_of(arrays, "grad_scale", "sums")
    reduces = reduces or (training and not _any_of(arrays, "given_sums"))
    sweep = _Sweep("double_backward.cu", tiling, scratch, reduces)
    kernels = _kernels(arrays.get("grad_x"), arrays.get("grad_dy"))
    return chain(sweep.bind(kernels, {**arrays, "eps": eps}, is_training=training))


def update_running(
    old: Sequence[Any],
    new: Sequence[Any],
    stats: Any,
    skipped: Any,
    momentum: float | None,
    unbiased: bool,
) -> Call:
    """`old` and `new` are mean and variance, then their batch counters if `momentum` is None."""
    channels = stats.shape[1]
    if not channels:
        return cuda.nothing
    job = {"stats": stats, "skipped": skipped, "momentum": momentum, "unbiased": unbiased}
    names = "mean", "var", "mean_batches", "var_batches"
    for name, before, after in zip(names, old, new, strict=False):
        job.update({name: before, f"new_{name}": after})
    file = "running.cu"
    packed = struct(file, "Job", {**job, "channels": channels})
    compiled = options(file, "float32", 1, {})
    return launch(file, "update_running", compiled, (blocks(channels),), THREADS, packed, keep=job)
