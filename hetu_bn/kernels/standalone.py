"""Batch norm without a graph, on contiguous channels-first arrays of either library."""

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetu_bn.kernels import ir, normalization, running
from hetu_bn.kernels.ir import Expr, Level
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.normalization import Statistics
from hetu_bn.kernels.program import Program, Store

Runner = Callable[[Program, Task, Sequence[Any]], None]


def amount(name: str, value: Any, high: float = sys.float_info.max) -> float:
    """An argument as a finite float from 0 to `high`."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= high:
        raise ValueError(f"{name} must be a number from 0 to {high:g}, got {value!r}")
    return float(value)


def saved_variance(kept: Any) -> Any:
    """From variances as `Statistics` keeps them to what a caller gets: inf where they overflow."""
    return np.where(kept < 0, math.inf, kept)


class BatchNorm:
    """Arrays have x's shape, or are vectors; `stats` is rows of mean, biased variance and count.

    A scale or a bias may be None, and so may an output.
    """

    def __init__(self, x: Any, eps: float, run: Runner) -> None:
        self._x, self._eps, self._run = x, ir.parameter(eps), run
        self._shape = x.shape[0], x.shape[1], math.prod(x.shape[2:])
        self._arrays: list[Any] = []

    def forward(self, scale: Any, bias: Any, y: Any, stats: Any, measures: bool) -> None:
        """Unless it `measures` the batch and writes `stats`, it reads their first two rows."""
        x, outputs = self._load(self._x), [y]
        if measures:
            found = normalization.measure(x, self._shape[0] * self._shape[2])
            outputs += stats
        else:
            found = Statistics(self._vector(stats[0]), self._vector(stats[1]), ir.parameter(0))
        affine = self._vector(scale, 1), self._vector(bias, 0)
        self._store(outputs, [normalization.normalize(x, found, self._eps, *affine), *found])

    def recover(self, stats: Any) -> None:
        """Takes from x what saving lost: the digits of a large mean, or an overflowed variance."""
        exact = np.empty_like(stats)
        self.forward(None, None, None, list(exact), measures=True)
        stats[0] = np.where(np.isclose(exact[0], stats[0], rtol=2e-7, atol=0), exact[0], stats[0])
        stats[1] = np.where(np.isinf(stats[1]), exact[1], stats[1])

    def backward(self, dy: Any, scale: Any, stats: Any, dx: Any, dscale: Any, dbias: Any) -> None:
        given = self._load(self._x), self._load(dy), Statistics(*map(self._vector, stats))
        result, sums = normalization.gradient(*given, self._eps, scale=self._vector(scale, 1))
        self._store([dx, dbias, dscale], [result, *sums])

    def blend(self, variables: Sequence[Any], stats: Any, momentum: float, skipped: Any) -> None:
        """Updates the running mean and variance where they are."""
        old, batch = list(map(self._load, variables)), Statistics(*map(self._vector, stats))
        self._store([*variables, skipped], running.blend(old, batch, momentum, unbiased=True))

    def _load(self, array: Any) -> Expr:
        self._arrays.append(array)
        return ir.load(len(self._arrays) - 1, array.dtype.name, _level(array))

    def _vector(self, array: Any, default: float = 0) -> Expr:
        return ir.constant(default, "float64") if array is None else self._load(array).wide

    def _store(self, outputs: Sequence[Any], values: Sequence[Expr]) -> None:
        arrays, self._arrays, stores = self._arrays, [], []
        for array, value in zip(outputs, values, strict=False):
            if array is not None:
                stores.append(Store(len(arrays), value.astype(array.dtype.name), _level(array)))
                arrays.append(array)
        _, channels, inner = self._shape
        steps = {Level.ELEMENT: (channels * inner, inner, 1), Level.CHANNEL: (0, 1, 0)}
        operands = [
            Operand(index, tuple(step * array.itemsize for step in steps[_level(array)]))
            for index, array in enumerate(arrays)
        ]
        self._run(Program(stores), Task(self._shape, (0, 2), (0, 1, 2), operands), arrays)


def _level(array: Any) -> Level:
    return Level.CHANNEL if array.ndim == 1 else Level.ELEMENT
