"""The values that the conformance table feeds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOATS, Array, DType
from hetu_bn.core.shapes import Shape
from hetu_bn.testing.rounding import largest_number

Rng = np.random.Generator


def _along_one_axis(x: Array, rng: Rng, low: float, high: float) -> Array:
    """One random number for each sample, channel or column."""
    axis = rng.integers(max(x.ndim, 1))
    return rng.uniform(low, high, [size if i == axis else 1 for i, size in enumerate(x.shape)])


def _usual(x: Array, rng: Rng, largest: float) -> Array:
    """Half are normal. The others are ties, kinks, and halfway between two of half precision."""
    fraction, exponent = np.frexp(x)
    halfway = [np.ldexp(np.floor(fraction * 2**bits) + 0.5, exponent - bits) for bits in (8, 11)]
    others = [np.round(x), np.round(x * 8) / 4, *halfway]
    return np.asarray(np.choose(rng.integers(8, size=x.shape), [*others, x, x, x, x]))


def _with(special: float, where: str) -> Callable[[Array, Rng, float], Array]:
    def change(x: Array, rng: Rng, largest: float) -> Array:
        flat = (np.round(x) if where == "among ties" else x).flatten()
        start = x.size - 1 if where == "last" else rng.integers(max(x.size, 1))
        if where == "half":  # as a mask or padding would leave them
            flat[np.arange(x.size) % (x.shape or (1,))[-1] < (x.shape or (1,))[-1] // 2] = special
        else:
            flat[start : start + 1] = special
        return flat.reshape(x.shape)

    return change


def _striped(axis: int) -> Callable[[Array, Rng, float], Array]:
    """NaN at every other place along an axis, so that whatever leaks to a neighbour shows."""

    def change(x: Array, rng: Rng, largest: float) -> Array:
        return np.where(np.indices(x.shape)[min(axis, x.ndim - 1)] % 2, np.nan, x) if x.ndim else x

    return change


# From standard normal values, a generator and the type's largest number.
KINDS: dict[str, Callable[[Array, Rng, float], Any]] = {
    "usual": _usual,
    "ties": lambda x, rng, largest: np.round(x),
    "quarters": lambda x, rng, largest: np.round(x * 12) / 4,  # on the kinks of activations
    "near ties": lambda x, rng, largest: np.round(x) + x * 1e-5,
    "three values": lambda x, rng, largest: np.round(x).clip(-1, 1),
    "zeros": lambda x, rng, largest: x * 0,
    "mostly zeros": lambda x, rng, largest: x * (rng.random(x.shape) < 0.1),
    "positive": lambda x, rng, largest: np.abs(x),
    "negative": lambda x, rng, largest: -np.abs(x),
    "mixed sizes": lambda x, rng, largest: x * 10 ** rng.uniform(-4, 3, x.shape),
    "rows of mixed sizes": lambda x, rng, largest: x * 10 ** _along_one_axis(x, rng, -4, 3),
    "rows apart": lambda x, rng, largest: x + _along_one_axis(x, rng, -300, 300),
    "times 0.001": lambda x, rng, largest: x * 1e-3,
    "times 10": lambda x, rng, largest: x * 10,
    # The exponential overflows from 89 in float32 and 710 in float64; squares come next.
    "up to 100": lambda x, rng, largest: rng.uniform(-100, 100, x.shape),
    "times 1000": lambda x, rng, largest: x * 1e3,
    "plus 1000": lambda x, rng, largest: x + 1e3,
    "minus 1000": lambda x, rng, largest: x - 1e3,
    "tiny": lambda x, rng, largest: x * largest**-0.55,
    "huge": lambda x, rng, largest: x * largest**0.55,
    "huge and negative": lambda x, rng, largest: -np.abs(x) * largest**0.55,
    "every size": lambda x, rng, largest: x * largest ** rng.uniform(-0.9, 0.9, x.shape),
    "nan in odd samples": _striped(0),
    "nan in odd channels": _striped(1),
    **{
        f"{special} {where}": _with(special, where)
        for special, places in [
            (np.nan, ["among ties", "last"]),
            (np.inf, ["among ties", "last"]),
            (-np.inf, ["somewhere", "half"]),
        ]
        for where in places
    },
}

NOT_FINITE = [kind for kind in KINDS if kind.startswith(("nan", "inf", "-inf"))]
# Kinds that one draw runs in turn, which costs less than a plan for each.
SERIES = {
    "each": list(KINDS),
    "a few": ["usual", "nan last", "mixed sizes"],
    "each for integers": ["ties", "negative", "near ties", "minus 1000", "huge"],
    "each for long axes": ["nan last", "-inf half", "minus 1000", "mixed sizes", "three values"],
}


def values(kind: str, shape: Shape, dtype: DType, rng: Rng) -> Array:
    """An array of one of the `KINDS`. For integers, the extreme kinds use every bit."""
    x = np.asarray(rng.standard_normal(shape))
    if dtype in FLOATS:
        largest = min(largest_number(dtype), 3e38)
        return np.asarray(KINDS[kind](x, rng, largest)).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(KINDS[kind](x, rng, 1.0) > 0)
    limits = np.iinfo(dtype)
    if kind in ("huge", "every size", "mixed sizes", "times 1000"):
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    if kind in ("plus 1000", "near ties", "tiny"):  # neighbours that no float tells apart
        return np.asarray(limits.max - rng.integers(0, 4, shape, dtype))
    if kind in ("minus 1000", "rows apart"):
        return np.asarray(limits.min + rng.integers(0, 4, shape, dtype))
    small = np.nan_to_num(KINDS[kind](x, rng, 1.0) * 4).clip(-100, 100)
    return np.asarray(small if limits.min else np.abs(small)).astype(dtype)
