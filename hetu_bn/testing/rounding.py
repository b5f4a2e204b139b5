"""How far rounding can move each element of a right kernel's result.

An error bound is an array beside a value. It is 0 where the value is exact, and infinite where a
right kernel may have overflowed, and so may give anything.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hetu_bn.backends.steps import Step
from hetu_bn.core.dtypes import FLOAT64, FLOATS, Array, DType, as_dtype, is_bfloat16, widened
from hetu_bn.kernels import ir
from hetu_bn.kernels.interpret import evaluate
from hetu_bn.kernels.ir import Expr
from hetu_bn.ops.base.described import DescribedOp
from hetu_bn.ops.base.foreach import ForEachOp

_EXACT = {"load", "constant", "parameter", "neg", "abs", "floor", "select", "bitcast", "rem"}
# Textbooks write these as exp(x) - 1, log(1 + x) and 1 - erf(x), which round by the size of 1.
_BESIDE_ONE = {"expm1", "log1p", "erfc"}


def epsilon(dtype: DType) -> float:
    """The distance from 1 to the next value of a floating-point type."""
    return 2**-7 if is_bfloat16(dtype) else float(np.finfo(dtype).eps)


def largest_number(dtype: DType) -> float:
    """The largest finite value of a floating-point type."""
    return (2 - 2**-7) * 2.0**127 if is_bfloat16(dtype) else float(np.finfo(dtype).max)


def default_tolerance(dtypes: Sequence[DType]) -> float:
    """For values computed from these types, relative to their scale."""
    floats = [dtype for dtype in dtypes if dtype in FLOATS]
    return max((1e-10 if d == FLOAT64 else max(1e-4, 2 * epsilon(d)) for d in floats), default=0)


def arithmetic_of(step: Step) -> DType:
    """The narrowest type that a kernel for this step may compute in."""
    floats = [value.dtype for value in (*step.inputs, *step.outputs) if value.dtype in FLOATS]
    return min(map(widened, floats), key=lambda dtype: dtype.itemsize, default=FLOAT64)


class Bounded(NamedTuple):
    """A value, with every float as float64, and its error bound."""

    value: Array
    error: Any


def _is_float(node: Expr) -> bool:
    return "float" in node.dtype


def _moved(x: Bounded, sign: int) -> Array:
    if x.value.dtype.kind == "b":
        return np.asarray(x.value ^ (x.error > 0))
    return np.asarray(x.value + sign * x.error).astype(x.value.dtype)


class _Formula:
    """Follows the errors through an op's description, one operation at a time."""

    def __init__(self, step: Step, shape: tuple[int, ...], reduced: tuple[int, ...]) -> None:
        self.shape, self.reduced, self.arithmetic = shape, reduced, arithmetic_of(step)
        self.unit = default_tolerance([self.arithmetic]) / 200  # 4 ulp in float32
        # A normalisation or a softmax has many right formulas, which overflow and branch in other
        # places than ours. Each is exact for inputs that are one rounding away.
        self.is_free = isinstance(step.op, DescribedOp) and step.op.leads
        self.step, self._operands = step, list[Bounded]()

    def load(self, value: Array, error: Array, dtype: DType) -> Expr:
        self._operands.append(Bounded(value, error))
        return ir.load(len(self._operands) - 1, dtype.name)

    def errors(self, roots: Sequence[Expr]) -> list[Any]:
        known: dict[Expr, Bounded] = {}
        for node in ir.walk(roots):
            if node.op == "load":
                known[node] = self._read(node, self._operands[node.data])
            else:
                args = [known[arg] for arg in node.args]
                value = self._apply(node, [arg.value for arg in args])
                follow = self._reduction if node.op == "reduce" else self._operation
                error = follow(node, args, value)
                if self.is_free and _is_float(node) and node.args and node.op not in _EXACT:
                    beyond = np.isfinite(value) & (abs(value) > largest_number(self.arithmetic))
                    error = np.where(beyond, np.inf, error)
                known[node] = Bounded(value, error)
        return [known[root].error for root in roots]

    def _read(self, node: Expr, x: Bounded) -> Bounded:
        def read(array: Array) -> Any:
            load = ir.load(0, array.dtype.name, node.level)
            return evaluate([load], [array], self.shape, self.reduced)[0]

        value, error = read(x.value), read(x.error)
        # A huge logit that moved by its own rounding would explain any probability.
        most = 0.05 if "Softmax" in self.step.op_type else np.inf
        return Bounded(
            value, error + np.minimum(self._rounding(value), most) if self.is_free else error
        )

    def _apply(self, node: Expr, values: Sequence[Array]) -> Any:
        if node.op == "cast" and node.dtype in ir.HALVES:
            return values[0].astype(as_dtype(node.dtype)).astype(FLOAT64)
        loads = tuple(ir.load(i, value.dtype.name) for i, value in enumerate(values))
        twin = Expr(node.op, "float64" if _is_float(node) else node.dtype, loads, node.data)
        return evaluate([twin], values, self.shape, self.reduced)[0]

    def _rounding(self, value: Array) -> Any:
        size = np.abs(value, dtype=FLOAT64)
        rounds = (size > 0) & (size < np.inf)
        return np.where(rounds, self.unit * size + np.finfo(self.arithmetic).tiny, 0)

    def _operation(self, node: Expr, args: list[Bounded], value: Array) -> Any:
        if node.op in ir.TRANSCENDENTAL:  # most start by scaling their argument
            first, *others = args
            args = [Bounded(first.value, first.error + self._rounding(first.value)), *others]
        error: Any = 0.0
        values = [x.value for x in args]
        for i, x in enumerate(args):
            # Such a formula branches only where both ways give the same, up to rounding.
            is_branch = self.is_free and node.args[i].dtype == "bool" and node.dtype != "bool"
            if np.any(x.error) and not is_branch:
                ends = (
                    self._apply(node, [*values[:i], _moved(x, sign), *values[i + 1 :]])
                    for sign in (-1, 1)
                )
                low, high = (np.abs(np.subtract(end, value, dtype=FLOAT64)) for end in ends)
                error = error + np.fmax(np.fmax(low, high), 0)  # without NaN
                if node.op != "select" or not i:
                    error = np.where(np.isinf(x.error), np.inf, error)
        if node.op == "select":
            error = error + np.where(args[0].error > 0, args[1].error + args[2].error, 0)
        elif node.op == "div":  # the divisor may have overflowed
            error = error + np.where(
                abs(values[1]) > largest_number(self.arithmetic), np.fmax(abs(value), 0), 0
            )
        elif node.op == "pow":  # a negative base needs a whole exponent
            error = np.where((values[0] < 0) & (args[1].error > 0), np.inf, error)
        elif node.op in ("eq", "ne"):  # both ends may miss what lies between them
            gap = np.abs(np.subtract(*values, dtype=FLOAT64))
            error = np.where(gap < args[0].error + args[1].error, 1.0, error)
        if node.op in _BESIDE_ONE and self.step.op_type.lower() != f"{node.op}op":
            error = error + 4 * self.unit
        if node.op == "cast":
            # One to float32 rounds only what that type lacks, and `_apply` does the others.
            rounds = node.dtype == "float32" and value.astype(np.float32) != value
            return error + np.where(rounds, self._rounding(value), 0)
        return error + self._rounding(value) if _is_float(node) and node.op not in _EXACT else error

    def _reduction(self, node: Expr, args: list[Bounded], value: Array) -> Any:
        terms, errors = (np.broadcast_to(x, self.shape).astype(FLOAT64) for x in args[0])
        over: dict[str, Any] = {"axis": self.reduced, "keepdims": True}
        if node.data in ("max", "min") or not _is_float(node):
            return errors.max(initial=0, **over)
        count = math.prod(self.shape[axis] for axis in self.reduced)
        sizes = np.where(np.isfinite(terms), np.abs(terms), 0)
        if node.data == "add":
            peak = sizes.sum(**over)
            error = errors.sum(**over) + self._rounding(peak) * (1 + math.sqrt(count) / 8)
            error += self._rounding(value) * count / 16  # like terms all round the same way
        else:  # a product leaves the type's range or not, depending on its order
            logs = np.log(np.where(sizes > 0, sizes, 1))
            peak = np.exp(np.abs(logs).sum(**over))
            shares = np.where(sizes > 0, errors / sizes, 0).sum(**over) + count * self.unit
            error = np.where(np.isfinite(value), np.abs(value) * shares, 0)
        return np.where(peak > largest_number(self.arithmetic), np.inf, error)


def described_errors(op: DescribedOp, step: Step, inputs: Sequence[Bounded]) -> list[Any]:
    """The error bound of each output, before it is stored."""
    domain = op.domain([x.shape for x in step.inputs], [y.shape for y in step.outputs])
    formula, rank = _Formula(step, domain.shape, domain.reduced or ()), len(domain.shape)
    loads: list[Any] = []
    for x, source, form in zip(inputs, step.inputs, domain.inputs, strict=True):
        both = (np.broadcast_to(each, source.shape)[domain.box or ...].reshape(form) for each in x)
        if len(form) > rank:
            loads.append([formula.load(a, b, source.dtype) for a, b in zip(*both, strict=True)])
        else:
            loads.append(formula.load(next(both), next(both), source.dtype))
    roots = op.describe(loads, step.outputs[0].dtype.name, domain.channel_size)
    stacks = [[root] if isinstance(root, Expr) else list(root) for root in roots]
    errors = iter(formula.errors([root for stack in stacks for root in stack]))
    return [
        np.reshape(
            [np.broadcast_to(next(errors), form[len(form) - rank :]) for _ in stack], y.shape
        )
        for y, stack, form in zip(step.outputs, stacks, domain.outputs, strict=True)
    ]


def for_each_errors(op: ForEachOp, step: Step, inputs: Sequence[Array]) -> list[Any]:
    """The same for an op that applies a formula to many tensors. It is never part of a step."""
    results = [np.zeros(out.shape) for out in step.outputs]
    for describe, jobs in op.passes():
        for job in jobs:
            shape = step.inputs[job.tensors[0]].shape
            formula = _Formula(step, shape, tuple(range(len(shape))))
            given = [(i, inputs[i]) for i in job.tensors]
            given += [(i, inputs[i].reshape(-1)[at, ...]) for i, at in job.numbers]
            loads = [formula.load(x, np.zeros(x.shape), step.inputs[i].dtype) for i, x in given]
            for i, error in zip(job.outputs, formula.errors(describe(loads)), strict=True):
                if job.element is None:
                    results[i][...] = error
                else:
                    results[i][job.element] = np.max(error)
    return results
