"""ATen's random numbers. They follow from the executor's seed, so they are not PyTorch's."""

from typing import Any

from hetu_bn.core.dtypes import floating
from hetu_bn.graph.node import Op
from hetu_bn.interop.pytorch.aten.rules import Result, Rule, WithResults, scaled, shaped
from hetu_bn.ops.base.basic import stop_gradient_op
from hetu_bn.ops.shape.functions import filled
from hetu_bn.ops.state.sampling import normal_sample_op, randint_sample_op, uniform_sample_op


def _uniform(out: Result, low: float = 0, high: float = 1) -> Op:
    return uniform_sample_op(filled(out.sizes, 0, floating(out.dtype)), low, high)


def _normal(out: Result, mean: Any = 0, deviation: Any = 1) -> Any:
    return scaled(normal_sample_op(filled(out.sizes, 0, out.dtype), 0, 1), deviation) + mean


def _integers(out: Result, low: int, high: int) -> Op:
    return randint_sample_op(filled(out.sizes, 0, out.dtype), low, high)


RULES: dict[str, Rule | WithResults] = {
    "rand rand_like": shaped(lambda out, _: _uniform(out)),
    "randn randn_like": shaped(lambda out, _: _normal(out)),
    "randint.default": shaped(lambda out, high, _: _integers(out, 0, high)),
    "randint.low": shaped(lambda out, low, high, _: _integers(out, low, high)),
    "uniform": shaped(lambda out, _, low, high: _uniform(out, low, high)),
    "normal.default": shaped(lambda out, _, mean, deviation: _normal(out, mean, deviation)),
    "normal": shaped(
        lambda out, mean, deviation, *_: stop_gradient_op(_normal(out, mean, deviation))
    ),
    "bernoulli": shaped(lambda out, *args: _uniform(out) < args[-1]),
}
