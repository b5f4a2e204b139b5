"""Ranges for the ops that work on each element by itself."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import hetu_bn as ht
from hetu_bn.core.dtypes import FLOATS
from hetu_bn.graph.node import Op
from hetu_bn.ops.math.division import FmodOp, TruncDivideOp
from hetu_bn.ops.math.unary import ErfOp, Expm1Op, Log1pOp
from hetu_bn.testing.draws import INTEGERS, Drawing, Signature, either
from hetu_bn.testing.ranges.common import (
    FLAG,
    NUMBER,
    Cases,
    anything,
    floats,
    operand,
    shape,
    whole,
)

A, B = operand(0), operand(1)


def unnamed(function: Callable[..., Any], *operands: Any) -> Callable[[Drawing], Op]:
    """Like a `Signature`, for an operator or a class, whose arguments have no names."""

    def make(d: Drawing) -> Op:
        nodes = [d.argument(f"x{i}", each) for i, each in enumerate(operands)]
        result: Op = function(*nodes)
        d.name(result, f"{function.__name__}({', '.join(map(d.text, nodes))})")
        return result

    return make


def _or_the_first(d: Drawing) -> Op:
    """A kernel may get one array twice."""
    first: Op = d.arguments["node_A"]
    return first if d.pick("one node twice", FLAG) else B(d)


def condition(d: Drawing) -> Op:
    """A mask, in which any value but 0 is true."""
    dtype = d.pick("mask type", ["bool", "float32", "int32"])
    return d.tensor(shape(d)[d.pick("mask broadcast", [0, 1]) :], dtype, whole(-1, 3))


def _exponent(d: Drawing) -> Op:
    """An integer has no negative power."""
    if d.element_type() in FLOATS:
        return B(d)
    return d.tensor(shape(d), d.element_type(), whole(0, 9))


def _integers(d: Drawing) -> Op:
    return d.tensor(shape(d), d.pick("integer type", INTEGERS[:-1]))


def _slopes(d: Drawing) -> Op:
    return d.tensor((1,) if d.pick("one slope", FLAG) else shape(d)[1:2])


def _terms(d: Drawing) -> list[Op]:
    return [operand(min(i, 1))(d) for i in range(d.pick("terms", [3, 1, 9]))]


_UNARY = (
    *("opposite", "relu", "sigmoid", "tanh", "gelu", "relu6", "silu", "hardsigmoid", "hardswish"),
    *("softplus", "mish", "elu", "sin", "cos", "floor", "sign", "exp", "sqrt", "rsqrt", "abs"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh"),
)
_RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")

CASES: Cases = {
    **{
        name: Signature(getattr(ht, f"{name}_op"), node_A=A, node_B=_or_the_first)
        for name in ("add", "minus", "mul", "div")
    },
    "sum": Signature(ht.sum_op, node_list=_terms),
    "add_const": Signature(ht.addbyconst_op, node=anything, const_val=NUMBER),
    "mul_const": Signature(ht.mul_byconst_op, node_A=anything, const_val=NUMBER),
    "const_minus": Signature(ht.minus_byconst_op, node=anything, const_val=NUMBER),
    "div_const": unnamed(operator.truediv, anything, NUMBER),
    "const_div": Signature(ht.div_const_op, const_val=NUMBER, node_A=anything),
    "node_power": unnamed(operator.pow, A, _exponent),
    **{name: Signature(getattr(ht, f"{name}_op"), node=anything) for name in _UNARY},
    "leaky_relu": Signature(ht.leaky_relu_op, node=anything, alpha=[0.1, 0, 1, 3, -1, -0.25, 1e-3]),
    "prelu": Signature(
        ht.prelu_op, node=lambda d: d.tensor(shape(d, (2, 3, 4, 5))), weight=_slopes
    ),
    "erf": unnamed(ErfOp, anything),
    "expm1": unnamed(Expm1Op, anything),
    "log1p": unnamed(Log1pOp, anything),
    "log": Signature(ht.log_op, input=anything, eps=[None, 1e-7, 0.25]),
    "power": Signature(
        ht.power_op, node=anything, p=[3, 2, 1, 0, -1, -2, 0.5, -0.5, 4, 5, -1.5, 0.3]
    ),
    "clamp": Signature(
        ht.clamp_op, node_A=anything, min=[-0.5, None, 0, -np.inf, 2], max=[1, None, 0, 6, np.inf]
    ),
    "maximum": Signature(ht.max_op, node_A=A, node_B=B, dim=[0], keepdim=[False]),
    "minimum": Signature(ht.min_op, node_A=A, node_B=B, dim=[0], keepdim=[False]),
    "where": Signature(ht.where_op, cond=condition, node_A=A, node_B=B),
    **{
        name.rstrip("_"): unnamed(
            getattr(operator, name), *[condition] * 2 if "_" in name else (A, B)
        )
        for name in _RELATIONS
    },
    "xor": unnamed(operator.xor, condition, condition),
    "atan2": Signature(ht.atan2_op, y=A, x=B),
    "floor_divide": unnamed(operator.floordiv, A, B),
    "remainder": unnamed(operator.mod, A, B),
    "trunc_divide": unnamed(TruncDivideOp, A, B),
    "fmod": unnamed(FmodOp, A, B),
    "bitwise": either(
        **{
            name: unnamed(getattr(operator, name), _integers, _integers)
            for name in ("and_", "or_", "xor", "lshift", "rshift")
        },
        invert=unnamed(operator.invert, _integers),
    ),
    "not": unnamed(operator.invert, condition),
    "cast": Signature(
        ht.cast_op, node=anything, dtype=["float16", "bfloat16", "float32", "float64", *INTEGERS]
    ),
    "ones_like": Signature(ht.oneslike_op, node=anything),
    "zeros_like": Signature(ht.zeroslike_op, node=anything),
    "full": Signature(ht.full_op, size=shape, fill_value=[*NUMBER, -np.inf]),
    "dropout": Signature(
        ht.dropout_op,
        node_in=floats,
        keep_prob=[0.5, 1, 0.9, 0.01],
        shared_axes=[(), 0, -1, (1, 2)],
        recompute=[True],
        inplace=[False],
    ),
    "sample": either(
        normal=Signature(ht.normal_sample_op, shape=floats, mean=[2, 0], stddev=[0.5, 0, 1]),
        uniform=Signature(ht.uniform_sample_op, shape=floats, low=[-1, 2], high=[2, 1000]),
        randint=Signature(ht.randint_sample_op, shape=floats, low=[-3, 0], high=[1, 2**40]),
    ),
}
