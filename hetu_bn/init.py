"""Variables with their first values. Each `GenX(...)` is `x` as a factory that takes the shape."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from hetu_bn.dtypes import Array
from hetu_bn.graph.shapes import Shape
from hetu_bn.graph.variables import Initializer, Leaf, Sampler, Variable, as_shape
from hetu_bn.ops.arguments import bad_argument, number
from hetu_bn.placement import Ctx


class Factory(Protocol):
    def __call__(
        self,
        shape: Sequence[int],
        name: str | None = None,
        trainable: bool = True,
        dtype: Any = np.float32,
        ctx: Ctx = None,
    ) -> Leaf: ...


def _factory(default_name: str, sampler_for: Callable[[Shape], Sampler]) -> Factory:
    def make(
        shape: Sequence[int],
        name: str | None = None,
        trainable: bool = True,
        dtype: Any = np.float32,
        ctx: Ctx = None,
    ) -> Leaf:
        sizes = as_shape(shape)
        initializer = Initializer(sizes, sampler_for(sizes))
        return Variable(name or default_name, None, initializer, trainable, dtype, ctx)

    make.__name__ = make.__qualname__ = default_name
    return make


def _filled(value: float) -> Sampler:
    return lambda rng, shape: value


def _normal(mean: float, stddev: float) -> Sampler:
    return lambda rng, shape: rng.normal(mean, stddev, shape)


def _uniform(low: float, high: float) -> Sampler:
    return lambda rng, shape: rng.uniform(low, high, shape)


def _truncated_normal(mean: float, stddev: float) -> Sampler:
    def sample(rng: np.random.Generator, shape: Shape) -> Array:
        values = rng.standard_normal(math.prod(shape))
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(outside.sum())
        return mean + stddev * values.reshape(shape)

    return sample


def _by_fan(name: str, variance: Callable[[int, int], float]) -> Factory:
    def sampler_for(shape: Shape) -> Sampler:
        if len(shape) < 2 or 0 in shape:
            raise bad_argument("shape", f"non-empty and of rank 2 or more for {name}", shape)
        trailing = math.prod(shape[2:])
        stddev = math.sqrt(variance(shape[1] * trailing, shape[0] * trailing))
        bound = math.sqrt(3) * stddev
        return _normal(0, stddev) if name.endswith("normal") else _uniform(-bound, bound)

    return _factory(name, sampler_for)


zeros = _factory("zeros", lambda shape: _filled(0))
ones = _factory("ones", lambda shape: _filled(1))
xavier_normal = _by_fan("xavier_normal", lambda fan_in, fan_out: 2 / (fan_in + fan_out))
xavier_uniform = _by_fan("xavier_uniform", lambda fan_in, fan_out: 2 / (fan_in + fan_out))
he_normal = _by_fan("he_normal", lambda fan_in, fan_out: 2 / fan_in)
he_uniform = _by_fan("he_uniform", lambda fan_in, fan_out: 2 / fan_in)
lecun_normal = _by_fan("lecun_normal", lambda fan_in, fan_out: 1 / fan_in)
lecun_uniform = _by_fan("lecun_uniform", lambda fan_in, fan_out: 1 / fan_in)


def GenConstant(fill_value: float = 0.0) -> Factory:
    sampler = _filled(number("fill_value", fill_value))
    return _factory("constant", lambda shape: sampler)


def GenNormal(mean: float = 0.0, stddev: float = 1.0) -> Factory:
    sampler = _normal(number("mean", mean), number("stddev", stddev, low=0))
    return _factory("random_normal", lambda shape: sampler)


def GenTruncatedNormal(mean: float = 0.0, stddev: float = 1.0) -> Factory:
    """Draws again beyond two standard deviations."""
    sampler = _truncated_normal(number("mean", mean), number("stddev", stddev, low=0))
    return _factory("truncated_normal", lambda shape: sampler)


def GenUniform(minval: float = -1.0, maxval: float = 1.0) -> Factory:
    sampler = _uniform(number("minval", minval), number("maxval", maxval, low=minval))
    return _factory("random_uniform", lambda shape: sampler)


def _giving(factory: Factory) -> Callable[[], Factory]:
    return lambda: factory


GenZeros, GenOnes = _giving(zeros), _giving(ones)
GenXavierNormal, GenXavierUniform = _giving(xavier_normal), _giving(xavier_uniform)
GenHeNormal, GenHeUniform = _giving(he_normal), _giving(he_uniform)
GenLecunNormal, GenLecunUniform = _giving(lecun_normal), _giving(lecun_uniform)
GenRandomNormal, GenRandomUniform = GenNormal, GenUniform


def constant(
    shape: Sequence[int],
    fill_value: float = 0.0,
    name: str | None = None,
    trainable: bool = True,
    dtype: Any = np.float32,
    ctx: Ctx = None,
) -> Leaf:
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
    return GenUniform(minval, maxval)(shape, name, trainable, dtype, ctx)
