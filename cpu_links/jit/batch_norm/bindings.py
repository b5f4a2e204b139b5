"""Arrays in, bound call out. Full-size arrays are dense and lie alike; others are contiguous."""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from types import ModuleType

from cpu_links.calls import Array, Call, address
from cpu_links.jit.batch_norm import backward, double_backward, forward, running
from cpu_links.jit.batch_norm.sweep import LEAKY
from cpu_links.jit.batch_norm.tiling import Tiling
from cpu_links.jit.launch import Launcher, tagged

_FULL_SIZE = {"x", "mask", "residual", "y", "dy", "dy2", "ddx", "dx", "gated", "grad_x", "grad_dy"}
# How many rows of one value per channel the other arrays have; 0: the kernel's number of sums.
_ROWS = {"stats": 3, "sums": 0, "given_sums": 0}

Arrays = Mapping[str, Array | None]


class Sweep:
    """One of the three kernels. `bind` takes arrays by the names in that kernel's JOB."""

    def __init__(
        self, module: ModuleType, tiling: Tiling, element: str, sums: int, **fields: float
    ) -> None:
        self.tiling, self._sums = tiling, sums
        self._bound: dict[str, weakref.ref[Array]] = {}
        geometry = dataclasses.asdict(tiling)
        del geometry["threads"]
        self._launcher = Launcher(module, element, tiling.threads, **geometry, **fields)

    def bind(self, arrays: Arrays, scratch: Array) -> Call:
        # A step is bound again for each run, with most of its arrays the same as before.
        for name, array in (*arrays.items(), ("scratch", scratch)):
            known = self._bound.get(name)
            if known is None or array is None or known() is not array:
                self._bound.pop(name, None)
                self._launcher.set(name, self._checked_address(name, array))
                if array is not None:
                    self._bound[name] = weakref.ref(array)
        # The forward kernel's third sum counts what a mask keeps.
        return self._launcher.bind(sum_count=self._sums or 2 + ("mask" in self._bound))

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
    return {"rectifies": LEAKY if slope else slope is not None, "slope": slope or 0.0}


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
    rectifier = {**_rectifier(slope), "inverted": LEAKY if inverted and slope else inverted}
    return Sweep(backward, tiling, element, 2, eps=eps, **stages, **rectifier)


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
