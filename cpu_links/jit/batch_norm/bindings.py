"""Arrays in, bound call out. Full-size arrays are dense and lie alike; others are contiguous."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import ModuleType

from cpu_links.calls import Array, Call, Mover, address
from cpu_links.jit.batch_norm import backward, double_backward, forward, loops, running
from cpu_links.jit.batch_norm.tiling import Tiling
from cpu_links.jit.lanes import size_of
from cpu_links.jit.launch import Launcher, tagged
from cpu_links.jit.simd import CAN_STREAM, ELEMENTS

_FULL_SIZE = {"x", "mask", "residual", "y", "dy", "dy2", "ddx", "dx", "gated", "grad_x", "grad_dy"}
# How many rows of one value per channel the other arrays have; 0: the kernel's number of sums.
_ROWS = {"stats": 3, "sums": 0, "given_sums": 0}
_OPTIONS = ("reduce", "apply", "training", "relu", "leaky", "inverted")
# A result this large outgrows a core's own cache, and would push its inputs out of the shared one.
STREAM_BYTES = 1 << 22

Arrays = Mapping[str, Array | None]


class Sweep:
    """One of the three kernels. `bind` takes arrays by the names in that kernel's JOB."""

    def __init__(
        self, module: ModuleType, tiling: Tiling, element: str, sums: int, **settings: float
    ) -> None:
        self.tiling, self._module, self._element, self._sums = tiling, module, element, sums
        on = {**settings, "reduce": settings["rounds"], "apply": settings["applies"]}
        self._options = tuple(name for name in _OPTIONS if on.get(name))
        fields = {**dataclasses.asdict(tiling), **settings, "data_type": ELEMENTS.index(element)}
        for name in _OPTIONS:  # most options matter to the loops alone
            if name not in module.JOB.names:
                fields.pop(name, None)
        self._launcher = Launcher(module, "float64", **fields)

    def bind(self, arrays: Arrays, scratch: Array) -> Call:
        places = {name: self._checked_address(name, array) for name, array in arrays.items()}
        given = {name: places[name] for name in sorted(_FULL_SIZE) if arrays.get(name) is not None}
        tiling, width, size = self.tiling, self._module.WIDTH, size_of(self._element)
        variant = loops.Variant(
            self._module.__name__,
            self._element,
            tiling.inner % width if tiling.planes else None,
            (*self._options, *given),
            tuple(name for name in self._module.STREAMED if self._streams(name, given)),
            tiling.input_cache(size),
        )
        return self._launcher.bind(
            apply_rows=tiling.streamed_rows(size) if variant.streamed else tiling.apply_rows,
            loops=loops.compiled(variant).address,
            scratch=self._checked_address("scratch", scratch),
            # The forward kernel's third sum counts what a mask keeps.
            sum_count=self._sums or 2 + ("mask" in given),
            **places,
        )

    def mover(self, name: str) -> Mover | None:
        """For an array of full size. An output must stay aligned, and apart from the inputs."""
        return self._launcher.setter(name) if name in _FULL_SIZE else None

    def _streams(self, output: str, given: Mapping[str, int]) -> bool:
        """A store past the cache need not read its line first, but must fill all of it."""
        tiling, width, size = self.tiling, self._module.WIDTH, size_of(self._element)
        large = tiling.rows * tiling.width * size >= STREAM_BYTES
        if not (CAN_STREAM and large and output in given):
            return False
        run = tiling.inner if tiling.planes else tiling.width
        whole_lines = width * size >= 64 and run % width == 0 and given[output] % 64 == 0
        in_place = list(given.values()).count(given[output]) > 1  # then it has just been read
        return whole_lines and not in_place

    def _checked_address(self, name: str, array: Array | None) -> int:
        tiling = self.tiling
        if array is None:
            return 0
        if name == "scratch":
            size, location = tiling.scratch_bytes, address(array)
        elif name in _FULL_SIZE:
            size, location = tiling.rows * tiling.width, address(array)
        else:
            size, location = (_ROWS.get(name, 1) or self._sums) * tiling.channels, tagged(array)
        if array.size != size:
            raise ValueError(f"{name} must have {size} elements, got shape {array.shape}")
        return location


def _rectifier(slope: float | None) -> dict[str, float]:
    return {"relu": slope is not None, "leaky": bool(slope), "slope": slope or 0.0}


def normalize(
    tiling: Tiling, element: str, eps: float, measures: bool, applies: bool, slope: float | None
) -> Sweep:
    """Unless it `measures` the batch, bind `mean` and `var`."""
    # The sums are exact enough for narrower types. float64 goes round again, about the first mean.
    rounds = (2 if element == "float64" else 1) if measures else 0
    rectifier = _rectifier(slope)
    return Sweep(forward, tiling, element, 0, eps=eps, rounds=rounds, applies=applies, **rectifier)


def gradient(
    tiling: Tiling,
    element: str,
    eps: float,
    training: bool,
    reduces: bool,
    applies: bool,
    slope: float | None = None,
    inverted: bool = False,
) -> Sweep:
    """It `reduces` for dscale, dbias, sums or gated, and in training unless given the sums."""
    stages = {"training": training, "rounds": reduces, "applies": applies}
    rectifier = {**_rectifier(slope), "inverted": inverted}
    return Sweep(backward, tiling, element, 2, eps=eps, divisor=1, **stages, **rectifier)


def channel_sums(tiling: Tiling, element: str, divisor: float) -> Sweep:
    """Bind the data as `x` and `dy`. `dbias` gets its sums, each over `divisor`."""
    return Sweep(backward, tiling, element, 2, rounds=1, applies=False, divisor=divisor)


def double_gradient(
    tiling: Tiling, element: str, eps: float, training: bool, reduces: bool, applies: bool
) -> Sweep:
    stages = {"training": training, "rounds": reduces, "applies": applies}
    return Sweep(double_backward, tiling, element, 5, eps=eps, **stages)


def update_running(
    old: Sequence[Array],
    new: Sequence[Array],
    stats: Array,
    skipped: Array,
    momentum: float | None,
    unbiased: bool,
) -> Call:
    """`old` and `new` hold mean and variance, then with no `momentum` their two counters."""
    if any(3 * array.size != stats.size for array in (*old, *new, skipped)):
        raise ValueError(f"every vector must have one value for each column of {stats.shape}")
    names = ("mean", "var", "mean_batches", "var_batches")[: 4 if momentum is None else 2]
    fields = {name: tagged(array) for name, array in zip(names, old, strict=True)}
    fields |= {f"new_{name}": tagged(array) for name, array in zip(names, new, strict=True)}
    launcher = Launcher(running, "float64", 1, momentum=momentum or 0.0, unbiased=unbiased)
    return launcher.bind(
        channels=skipped.size, stats=tagged(stats), skipped=address(skipped), **fields
    )
