"""The free sizes of one trace, and what they must satisfy for it to hold."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch.export import Dim

from hetu_bn.interop.pytorch.calls import SizeGuard
from hetu_bn.interop.pytorch.free_axes import Axes
from hetu_bn.interop.pytorch.size_tests import SizeTests
from hetu_bn.ops.base.arguments import bad_argument

_HUGE = 10**9


class FreeSizes:
    """The sizes of one program's inputs. Each axis that was traced as free has its own symbol."""

    def __init__(self, examples: Sequence[Any], axes: Axes) -> None:
        self.environment = examples[0].fake_mode.shape_env
        self.axes = axes
        self._branches = SizeTests(examples[0].fake_mode).branches
        self._fixed: dict[Any, Any] = {}
        self.shapes = [tuple(x.shape) for x in examples]
        # By symbol: the index of its input, and its axis.
        self.places = {
            size.node._expr: (index, axis)
            for index, shape in enumerate(self.shapes)
            for axis, size in enumerate(shape)
            if isinstance(size, torch.SymInt)
        }
        self.hints = {symbol: self._size(symbol).node.hint for symbol in self.places}

    def _size(self, symbol: Any) -> Any:
        index, axis = self.places[symbol]
        return self.shapes[index][axis]

    def free(self) -> set[tuple[int, int]]:
        """The axes that are still free, each as its input's index and its own."""
        sizes = {at: self._size(symbol).node.expr for symbol, at in self.places.items()}
        return {at for at, size in sizes.items() if size.free_symbols - self._fixed.keys()}

    def fix(self, places: Iterable[tuple[int, int]]) -> None:
        """Has these axes keep their example's size."""
        for index, axis in places:
            # PyTorch puts the number in the place of the symbol too, unless that number is 1.
            int(size := self.shapes[index][axis])
            self._fixed |= {s: sympy.Integer(self.hints[s]) for s in size.node.expr.free_symbols}

    def renamed(self) -> dict[Any, Any]:
        """What to write for some symbols. Of axes that must be equally long, the first counts."""
        sizes = {symbol: self._size(symbol).node.expr for symbol in reversed(self.places)}
        return {size: symbol for symbol, size in sizes.items() if size.is_Symbol} | self._fixed

    def guards(self) -> list[SizeGuard]:
        """All that the trace has assumed, and the limits that the user's Dims set."""
        deferred = self.environment.deferred_runtime_asserts.get(None, ())
        conditions = [guard.expr for guard in (*self.environment.guards, *deferred)]
        conditions += self._branches  # PyTorch has no guard for what it knew already
        conditions += [sympy.Eq(symbol, self._size(symbol).node.expr) for symbol in self.places]
        free = self.free()
        fixed = {s: sympy.Integer(self.hints[s]) for s, at in self.places.items() if at not in free}
        found: dict[Any, bool] = {}
        for given in (*conditions, *self._declared()):
            condition = given.xreplace(fixed)
            if condition.free_symbols and condition.free_symbols <= self.places.keys():
                found[condition] = found.get(condition, False) or given in self._branches
        return [SizeGuard(*pair) for pair in found.items()]

    def _declared(self) -> Iterator[Any]:
        """The bounds of the named Dims, and the equations between their axes."""
        roots: dict[str, Any] = {}
        for symbol, (index, axis) in self.places.items():
            if not isinstance(dim := self.axes[index][axis], Dim):
                continue
            name = vars(dim).get("root", dim).__name__
            formula = vars(dim).get("fn", lambda size: size)
            step, start = formula(1) - formula(0), formula(0)  # a derived Dim is linear
            first, its_step, its_start = roots.setdefault(name, (symbol, step, start))
            conditions = [
                symbol >= dim.min,
                symbol <= dim.max,
                sympy.Eq(sympy.Mod(symbol - start, step), 0),
                sympy.Eq((symbol - start) * its_step, (first - its_start) * step),
            ]
            if not all(condition.xreplace(self.hints) for condition in conditions):
                expected = f"true of axis {axis} of example {index}, of size {self.hints[symbol]}"
                raise bad_argument("dynamic_shapes", expected, dim)
            yield from conditions

    def pinned(self) -> set[tuple[int, int]]:
        """The axes that an equation keeps near the example's size, as `height * width == 49` does.

        An equation such as `height == width` does not: there one size can make up for the other.
        """
        found = set()
        for condition, _ in self.guards():
            if isinstance(condition, sympy.Eq):
                difference = condition.lhs - condition.rhs
                tips = {s: self._tip(difference, s) for s in condition.free_symbols}
                if not {-1, 1} <= set(tips.values()):
                    found |= {self.places[symbol] for symbol, tip in tips.items() if tip}
        return found

    def _tip(self, difference: Any, symbol: Any) -> int:
        """The sign that a huge size gives the difference; 0 if that, or half the size, fits."""

        def at(size: int) -> float:
            sizes = {s: sympy.Integer(n) for s, n in (self.hints | {symbol: size}).items()}
            return float(difference.xreplace(sizes))

        with suppress(ZeroDivisionError):
            if self.hints[symbol] < 2 or at(self.hints[symbol] // 2):
                value = at(self.hints[symbol] * _HUGE)
                return (value > _HUGE / 1000) - (value < -_HUGE / 1000)
        return 0

    def allows_one_sample(self) -> bool:
        """Whether the inputs may all have a batch of 1."""
        batches = {(index, 0) for index, shape in enumerate(self.shapes) if shape}
        sizes = {s: sympy.Integer(self.hints[s] if at[1] else 1) for s, at in self.places.items()}
        return batches <= self.free() and all(g.condition.xreplace(sizes) for g in self.guards())
