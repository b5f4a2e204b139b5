"""Random values as a function of a key and an element's number, so threads share no state."""

import math

from hetu_bn.kernels.ir import Expr, cos, log, parameter, select, sqrt


def _split_mix(seed: Expr, index: Expr | int) -> Expr:
    """Output number `index` of the SplitMix64 generator that starts from `seed`."""
    z = seed + (index + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def random_bits(key: Expr, index: Expr) -> Expr:
    """A uint64. The key is mixed first, since the next run's is only one larger."""
    return _split_mix(_split_mix(key.astype("uint64"), 0), index.astype("uint64"))


def _fraction(bits: Expr, count: int, dtype: str) -> Expr:
    """From 0 to 1, of a number that has `count` bits."""
    return bits.astype("int32" if count < 32 else "int64").astype(dtype) * 2.0**-count


def uniform(bits: Expr, low: float, high: float, dtype: str) -> Expr:
    """From `low` to `high`. It adds half of the range twice, since the whole may overflow."""
    count = 53 if dtype == "float64" else 24
    u = _fraction(bits >> (64 - count), count, dtype)
    half = u * u.number(high / 2 - low / 2)
    return u.number(low) + half + half


def normal(bits: Expr, mean: float, stddev: float, dtype: str) -> Expr:
    """The Box-Muller transform, of the two halves of the bits."""
    radius = sqrt(log(_fraction(bits >> 33, 31, dtype) + 2.0**-32) * -2)
    z = radius * cos(_fraction(bits & (2**31 - 1), 31, dtype) * (2 * math.pi))
    return z * z.number(stddev) + z.number(mean)


def dropout_mask(bits: Expr, keep_prob: float, dtype: str) -> Expr:
    """1 / keep_prob with that probability, and else 0."""
    u = _fraction(bits >> 40, 24, "float32")
    return select(u < u.number(keep_prob), parameter(1 / keep_prob).astype(dtype), 0)


def randint(bits: Expr, low: float, high: float, dtype: str) -> Expr:
    """From `low` to `high - 1`."""
    start, stop = (parameter(end).astype(dtype) for end in (low, high))
    return start + (bits >> 1).astype(dtype) % (stop - start)
