"""Variables with their first values, which an executor draws from its seed.

Each function takes a `shape`, and the `name`, `trainable`, `dtype` and `ctx` of `Variable`. Each
`GenX(...)` is the function `x` with its own settings fixed, to pass to a layer as `initializer`.

A layer tells its initializer its fans: how many inputs each output has, and how many outputs each
input. Outside one, a shape (a, b, *rest) has fan_out = a * prod(rest) and fan_in = b * prod(rest).

>>> import hetu_bn as ht
>>> ht.init.he_normal((16, 3, 5, 5)).shape
(16, 3, 5, 5)
>>> layer = ht.layers.Linear(4, 2, initializer=ht.init.GenNormal(stddev=0.1))
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from hetu_bn.core.dtypes import Array
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.variables import ConstantSampler, Initializer, Leaf, Sampler, Variable, as_shape
from hetu_bn.ops.base.arguments import bad_argument, choice, number


class Factory(Protocol):
    """Makes a variable of the given shape. The other arguments are those of `Variable`."""

    def __call__(
        self,
        shape: Sequence[int],
        name: str | None = None,
        trainable: bool = True,
        dtype: Any = np.float32,
        ctx: Ctx = None,
    ) -> Leaf:
        """Returns the new variable."""


# The shape of the weight that a layer is making, and that layer's inputs and outputs.
_layer: ContextVar[tuple[Shape, tuple[int, int]] | None] = ContextVar("layer", default=None)


@contextmanager
def _for_a_layer(shape: Shape, inputs: int, outputs: int) -> Iterator[None]:
    """Inside, this shape joins so many inputs to so many outputs, at each place of its filter.

    That reaches an initializer through any function that the user has wrapped around it.
    """
    token = _layer.set((shape, (inputs, outputs)))
    try:
        yield
    finally:
        _layer.reset(token)


def _normal(mean: float, stddev: float, rng: np.random.Generator, shape: Shape) -> Array:
    return rng.normal(mean, stddev, shape)


def _uniform(low: float, high: float, rng: np.random.Generator, shape: Shape) -> Array:
    return rng.uniform(low, high, shape)


def _truncated_normal(mean: float, stddev: float, rng: np.random.Generator, shape: Shape) -> Array:
    values = rng.standard_normal(math.prod(shape))
    while (outside := np.abs(values) > 2).any():
        values[outside] = rng.standard_normal(outside.sum())
    return mean + stddev * values.reshape(shape)


@dataclass(frozen=True)
class _ByFan:
    """Normal with a deviation of sqrt(gain / fan), or uniform within `bound` times that."""

    gain: float
    mode: str
    bound: float | None = None
    channels: tuple[int, int] | None = None  # in and out, where a layer has told them

    def __post_init__(self) -> None:
        choice("mode", self.mode, ("fan_in", "fan_out", "avg"))

    def __call__(self, rng: np.random.Generator, shape: Shape) -> Array:
        inputs, outputs = self.channels or (shape[1], shape[0])
        sizes = {"fan_out": outputs, "fan_in": inputs, "avg": (inputs + outputs) / 2}
        scale = math.sqrt(self.gain / (sizes[self.mode] * math.prod(shape[2:])))
        if self.bound is None:
            return rng.normal(0, scale, shape)
        return rng.uniform(-self.bound * scale, self.bound * scale, shape)


def _variable(
    default_name: str,
    sampler: Sampler,
    shape: Sequence[int],
    name: str | None = None,
    trainable: bool = True,
    dtype: Any = np.float32,
    ctx: Ctx = None,
) -> Leaf:
    sizes = as_shape(shape)
    if isinstance(sampler, _ByFan) and (len(sizes) < 2 or 0 in sizes):
        raise bad_argument("shape", f"non-empty and of rank 2 or more for {default_name}", sizes)
    if isinstance(sampler, _ByFan) and (layer := _layer.get()) and layer[0] == sizes:
        sampler = replace(sampler, channels=layer[1])
    return Variable(name or default_name, None, Initializer(sizes, sampler), trainable, dtype, ctx)


def _function(default_name: str, sampler: Sampler, values: str) -> Factory:
    """The public function of this name, for a sampler that has no settings."""

    def make(
        shape: Sequence[int],
        name: str | None = None,
        trainable: bool = True,
        dtype: Any = np.float32,
        ctx: Ctx = None,
    ) -> Leaf:
        return _variable(default_name, sampler, shape, name, trainable, dtype, ctx)

    make.__name__ = make.__qualname__ = default_name
    make.__doc__ = f"A variable of this shape, filled with {values}."
    return make


_UNIT_VARIANCE = math.sqrt(3)  # the bound of a uniform distribution with variance 1

zeros = _function("zeros", ConstantSampler(0), "zeros")
ones = _function("ones", ConstantSampler(1), "ones")
xavier_normal = _function(
    "xavier_normal", _ByFan(1, "avg"), "normal values of variance 2 / (fan_in + fan_out)"
)
xavier_uniform = _function(
    "xavier_uniform",
    _ByFan(1, "avg", _UNIT_VARIANCE),
    "uniform values of variance 2 / (fan_in + fan_out)",
)
he_normal = _function("he_normal", _ByFan(2, "fan_in"), "normal values of variance 2 / fan_in")
he_uniform = _function(
    "he_uniform", _ByFan(2, "fan_in", _UNIT_VARIANCE), "uniform values of variance 2 / fan_in"
)
lecun_normal = _function(
    "lecun_normal", _ByFan(1, "fan_in"), "normal values of variance 1 / fan_in"
)
lecun_uniform = _function(
    "lecun_uniform", _ByFan(1, "fan_in", _UNIT_VARIANCE), "uniform values of variance 1 / fan_in"
)


def GenConstant(fill_value: float = 0.0) -> Factory:
    """`constant` with this value, as a layer's `initializer`."""
    real = number("fill_value", fill_value)
    is_integer = isinstance(fill_value, int | np.integer) and -(2**63) <= int(fill_value) < 2**64
    return partial(_variable, "constant", ConstantSampler(fill_value if is_integer else real))


def GenNormal(mean: float = 0.0, stddev: float = 1.0) -> Factory:
    """`random_normal` with these settings, as a layer's `initializer`."""
    sampler = partial(_normal, number("mean", mean), number("stddev", stddev, low=0))
    return partial(_variable, "random_normal", sampler)


def GenTruncatedNormal(mean: float = 0.0, stddev: float = 1.0) -> Factory:
    """`truncated_normal` with these settings, as a layer's `initializer`."""
    sampler = partial(_truncated_normal, number("mean", mean), number("stddev", stddev, low=0))
    return partial(_variable, "truncated_normal", sampler)


def GenUniform(minval: float = -1.0, maxval: float = 1.0) -> Factory:
    """`random_uniform` with these limits, as a layer's `initializer`."""
    sampler = partial(_uniform, number("minval", minval), number("maxval", maxval, low=minval))
    return partial(_variable, "random_uniform", sampler)


def GenGeneralXavierNormal(gain: float, mode: str) -> Factory:
    """`general_xavier_normal` with these settings, as a layer's `initializer`."""
    return partial(_variable, "general_xavier_normal", _ByFan(number("gain", gain, low=0), mode))


def GenGeneralXavierUniform(gain: float, mode: str) -> Factory:
    """`general_xavier_uniform` with these settings, as a layer's `initializer`."""
    sampler = _ByFan(number("gain", gain, low=0), mode, bound=1)
    return partial(_variable, "general_xavier_uniform", sampler)


def _giving(name: str, function: Any) -> Callable[[], Factory]:
    def give() -> Any:
        return function

    give.__name__ = give.__qualname__ = name
    give.__doc__ = f"`{function.__name__}`, as a layer's `initializer`."
    return give


GenZeros = _giving("GenZeros", zeros)
GenOnes = _giving("GenOnes", ones)
GenXavierNormal = _giving("GenXavierNormal", xavier_normal)
GenXavierUniform = _giving("GenXavierUniform", xavier_uniform)
GenHeNormal = _giving("GenHeNormal", he_normal)
GenHeUniform = _giving("GenHeUniform", he_uniform)
GenLecunNormal = _giving("GenLecunNormal", lecun_normal)
GenLecunUniform = _giving("GenLecunUniform", lecun_uniform)


def constant(
    shape: Sequence[int],
    fill_value: float = 0.0,
    name: str | None = None,
    trainable: bool = True,
    dtype: Any = np.float32,
    ctx: Ctx = None,
) -> Leaf:
    """A variable of this shape, filled with `fill_value`."""
    return GenConstant(fill_value)(shape, name, trainable, dtype, ctx)


def random_normal(
    shape: Sequence[int],
    mean: float = 0.0,
    stddev: float = 1.0,
    name: str | None = None,
    trainable: bool = True,
    dtype: Any = np.float32,
    ctx: Ctx = None,
) -> Leaf:
    """A variable of this shape, filled with normal values of this mean and deviation."""
    return GenNormal(mean, stddev)(shape, name, trainable, dtype, ctx)


def truncated_normal(
    shape: Sequence[int],
    mean: float = 0.0,
    stddev: float = 1.0,
    name: str | None = None,
    trainable: bool = True,
    dtype: Any = np.float32,
    ctx: Ctx = None,
) -> Leaf:
    """Like `random_normal`, but a value beyond two standard deviations is drawn again."""
    return GenTruncatedNormal(mean, stddev)(shape, name, trainable, dtype, ctx)


def random_uniform(
    shape: Sequence[int],
    minval: float = -1.0,
    maxval: float = 1.0,
    name: str | None = None,
    trainable: bool = True,
    dtype: Any = np.float32,
    ctx: Ctx = None,
) -> Leaf:
    """A variable of this shape, filled with uniform values from `minval` to `maxval`."""
    return GenUniform(minval, maxval)(shape, name, trainable, dtype, ctx)


def general_xavier_normal(
    shape: Sequence[int],
    gain: float,
    mode: str,
    name: str | None = None,
    trainable: bool = True,
    dtype: Any = np.float32,
    ctx: Ctx = None,
) -> Leaf:
    """A variable of this shape, filled with normal values of variance gain / fan.

    `mode` chooses the fan: "fan_in", "fan_out", or "avg" for the mean of the two.
    """
    return GenGeneralXavierNormal(gain, mode)(shape, name, trainable, dtype, ctx)


def general_xavier_uniform(
    shape: Sequence[int],
    gain: float,
    mode: str,
    name: str | None = None,
    trainable: bool = True,
    dtype: Any = np.float32,
    ctx: Ctx = None,
) -> Leaf:
    """A variable of this shape, filled with uniform values within sqrt(gain / fan) of zero.

    `mode` chooses the fan: "fan_in", "fan_out", or "avg" for the mean of the two.
    """
    return GenGeneralXavierUniform(gain, mode)(shape, name, trainable, dtype, ctx)
