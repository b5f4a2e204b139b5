"""Ranges of arguments, and the graphs that are drawn from them."""

import functools
import math
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hetu_bn.core.dtypes import FLOATS, Array, DType, as_dtype
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Variable
from hetu_bn.ops.nn.window import channels_last
from hetu_bn.testing.values import Rng, values

_T = TypeVar("_T")
# On both sides of the widths of vectors and tiles.
SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 32, 33, 64, 96, 130, 256)
# Nothing, more than the threads of a GPU's block, and more than a 16-bit index holds.
EXTREME_SIZES = (0, LONG := 1061, 65603)
INTEGERS = ("int32", "int64", "uint8", "int8", "bool")
Choices = dict[str, Any]
Fill = Callable[[Rng, Shape], Any]


class TooLarge(Exception):
    """The draw has a tensor with more elements than its limit."""


class Range(NamedTuple):
    """The values that one choice can have. The first is its default."""

    values: Sequence[Any]
    alone: Sequence[Any]  # those to try while every other choice has its default
    is_size: bool = False


class Signature:
    """A function, and a range for each of its arguments.

    A range is a list of values with the default first, or a function of the `Drawing`, such as
    another `Signature`. The function's argument gets the result.
    """

    def __init__(self, function: Callable[..., Any], /, **ranges: Any) -> None:
        self.function, self.ranges = function, ranges

    def __call__(self, draw: "Drawing") -> Any:
        """Draws the arguments, and calls the function."""
        arguments = {name: draw.argument(name, each) for name, each in self.ranges.items()}
        result = self.function(**arguments)
        listed = ", ".join(f"{name}={draw.text(value)}" for name, value in arguments.items())
        draw.name(result, f"{self.function.__name__.lstrip('_')}({listed})")
        return result


class _Input(NamedTuple):
    node: Op
    shape: Shape
    order: Shape  # in which the feed has the axes
    fill: Fill | None

    @property
    def is_free(self) -> bool:
        """Whether it may hold any number, unlike labels and masks."""
        return self.fill is None


class Drawing:
    """Builds one graph. It takes each choice from `given`, or from `rng`, or else its default."""

    def __init__(
        self,
        dtype: DType,
        given: Mapping[str, Any],
        limit: int,
        rng: random.Random | None = None,
    ) -> None:
        self.dtype, self._given, self._limit, self._rng = dtype, given, limit, rng
        self.ranges: dict[str, Range] = {}
        self.picked: Choices = {}
        self.arguments: dict[str, Any] = {}
        self.inputs: list[_Input] = []
        self.run = 0
        self._current = "x"
        self._texts: dict[int, tuple[object, str]] = {}

    @property
    def choices(self) -> Choices:
        """The choices that do not have their default: enough to make this draw again."""
        return {k: v for k, v in self.picked.items() if v != self.ranges[k].values[0]}

    def _pick(
        self, name: str, among: Range, rare: Sequence[Any] = (), never: Sequence[Any] = ()
    ) -> Any:
        if name not in self.picked:
            value = among.values[0]
            if name in self._given:
                # Other choices may have taken it out of the range, as a lower rank does an axis.
                value = self._given[name] if self._given[name] in among.values else value
            elif self._rng and rare and self._rng.random() < 0.05:
                value = self._rng.choice(rare)
            elif self._rng and among.is_size and self._rng.random() < 0.35:
                # Kernels have paths of their own for a size of 1, and for two that are equal.
                earlier = [v for k, v in self.picked.items() if self.ranges[k].is_size]
                value = self._rng.choice([v for v in (1, *earlier) if v in among.values] or [value])
            elif self._rng and (len(among.values) == 2 or self._rng.random() < 0.8):
                value = self._rng.choice([v for v in among.values if v not in (*rare, *never)])
            self.ranges[name], self.picked[name] = among, value
        return self.picked[name]

    def pick(self, name: str, options: Sequence[_T], rare: Sequence[_T] = ()) -> _T:
        """One of the options, the same each time for one name. Few draws take a `rare` one."""
        every = [*options, *rare]
        found: _T = self._pick(name, Range(every, [v for v in every if v != every[0]]), rare)
        return found

    def pick_some(self, name: str, options: list[_T], series: Mapping[str, list[_T]]) -> list[_T]:
        """One of the options, or those of a series whose name is given."""
        found = self._pick(name, Range([*options, *series], []), never=list(series))
        return series.get(found, [found])

    def size(self, name: str, usual: int, least: int = 0, among: Sequence[int] = SIZES) -> int:
        """The size of an axis."""
        # Equal sizes let a kernel take one axis for another.
        if among is SIZES and self.pick("equal sizes", [False], [True]):
            name, usual, least = "size", 4, 1
        extremes = [size for size in EXTREME_SIZES if size >= least and among is SIZES]
        sizes = [usual, *(size for size in among if least <= size != usual), *extremes]
        alone = [size for size in sizes[1:] if size in (1, *extremes) or among is not SIZES]
        return int(self._pick(name, Range(sizes, alone, is_size=True), extremes))

    def argument(self, name: str, declared: Any) -> Any:
        """A value from an argument's range. Later ranges find it in `arguments`."""
        self._current = name
        value = declared(self) if callable(declared) else self.pick(name, declared)
        self.arguments[name] = value
        return value

    def element_type(self, name: str = "type", others: Sequence[str] = INTEGERS) -> DType:
        """Mostly the type that is being checked."""
        chosen = self.pick(name, ["checked"], others)
        return self.dtype if chosen == "checked" else as_dtype(chosen)

    def allow_more(self) -> None:
        """Lifts the limit on a tensor's elements to that of a small layer."""
        self._limit = max(self._limit, 2**16)

    def require_fits(self, shape: Sequence[Any]) -> None:
        """Raises `TooLarge` if a tensor of this shape would take too long."""
        if math.prod(max(size, 1) for size in shape) > self._limit:
            raise TooLarge

    def tensor(self, shape: Sequence[int], dtype: Any = None, fill: Fill | None = None) -> Op:
        """A fed input, which may lie in memory in any order. `fill` limits it to its own values."""
        self.require_fits(shape := tuple(shape))
        dtype, rank = as_dtype(dtype or self.dtype), len(shape)
        layout = self.pick("layout", ["plain", "channels last", "shuffled"]) if rank > 1 else ""
        order = channels_last(rank) if layout == "channels last" else tuple(range(rank))
        if layout == "shuffled":
            order = tuple(self._generator(len(self.inputs)).permutation(rank).tolist())
        slot = Variable(self._current, dtype=dtype, shape=[shape[axis] for axis in order])
        self.inputs.append(_Input(slot, shape, order, fill))
        node = slot if order == tuple(range(rank)) else slot.transpose(np.argsort(order).tolist())
        self.name(node, f"{dtype}{list(shape)}")
        return node

    def variable(
        self,
        shape: Sequence[int],
        dtype: Any = None,
        fill: Fill | None = None,
        trainable: bool = True,
    ) -> Op:
        """A variable. `fill` limits it to its own values."""
        self.require_fits(shape := tuple(shape))
        name, dtype = f"{self._current}{len(self._texts)}", as_dtype(dtype or self.dtype)
        rng = self._generator(name)
        kinds = ["usual", "zeros", "mixed sizes"]
        start = fill(rng, shape) if fill else values(self.pick("start", kinds), shape, dtype, rng)
        node = Variable(
            name, np.asarray(start), dtype=dtype, trainable=trainable and dtype in FLOATS
        )
        self.name(node, f"Variable({dtype}{list(shape)})")
        return node

    def name(self, value: object, text: str) -> None:
        """Sets how the text of a call shows this value."""
        self._texts[id(value)] = value, text

    def text(self, value: object) -> str:
        """The value as a report shows it."""
        if isinstance(value, list | tuple) and id(value) not in self._texts:
            return f"[{', '.join(map(self.text, value))}]"
        return self._texts.get(id(value), (None, repr(value)))[1]

    def _generator(self, *key: object) -> Rng:
        return np.random.default_rng(zlib.crc32(repr(key).encode()))

    def feeds(self, run: int, kind: str = "usual", where: int | str = "all") -> dict[Op, Array]:
        """Values that follow from the run's number, the inputs' shapes and the kind."""
        feeds = {}
        for i, (slot, shape, order, fill) in enumerate(self.inputs):
            rng = self._generator(run, i, shape, kind)
            if fill:
                array = np.asarray(fill(rng, shape)).astype(slot.dtype)
            else:
                array = values(kind if where in (i, "all") else "usual", shape, slot.dtype, rng)
            feeds[slot] = array.transpose(order)
        return feeds


def either(**calls: Callable[[Drawing], Any]) -> Callable[[Drawing], Any]:
    """A range that takes one of these, by its name."""
    return functools.partial(_either, calls)


def _either(calls: Mapping[str, Callable[[Drawing], Any]], draw: Drawing) -> Any:
    return calls[draw.pick("op", list(calls))](draw)
