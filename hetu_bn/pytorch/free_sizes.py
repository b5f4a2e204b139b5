"""The free sizes of one trace, and what they must satisfy for it to hold."""

import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import sympy
import torch
from torch.export import Dim

from hetu_bn.ops.arguments import bad_argument
from hetu_bn.pytorch.calls import Guard
from hetu_bn.pytorch.free_axes import Axes

_HUGE = 10**9
_PYTORCH = os.path.join(os.path.dirname(torch.__file__), "")
# The files of PyTorch's symbolic numbers; and those that test sizes on the module's behalf.
_SYMBOLS = torch.__file__, os.path.join(_PYTORCH, "fx", "experimental", "sym")
_LAYERS = os.path.join(_PYTORCH, "nn", ""), os.path.dirname(__file__)


def _tester() -> str:
    """The file whose code is turning a symbolic number into a plain one. C++ counts as PyTorch."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if not frame.f_code.co_filename.startswith(_SYMBOLS):
            break
        caller = frame
    return frame.f_code.co_filename if caller.f_code.co_filename == torch.__file__ else _PYTORCH


def _is_about_layout(condition: Any) -> bool:
    """Whether an op's guard says that some size is not 1. With 1, only strides would differ."""
    if not isinstance(condition, sympy.Ne) or 0 in condition.args:
        return False
    top, bottom = sympy.cancel(condition.lhs / condition.rhs).as_numer_denom()
    return 1 in (top, bottom)


class FreeSizes:
    """The sizes of one program's inputs. Each axis that was traced as free has its own symbol."""

    def __init__(self, examples: Sequence[Any], axes: Axes) -> None:
        self.environment = examples[0].fake_mode.shape_env
        self.axes = axes
        self._tests: dict[
            Any, bool
        ] = {}  # what Python code has found true, and if it is the user's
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

    @contextmanager
    def noting_tests(self) -> Iterator[None]:
        """Notes who tests the sizes. PyTorch's guards hold each fact once, whoever asked first."""
        evaluate = self.environment.evaluate_sym_node

        def noting(node: Any, *args: Any, **kwargs: Any) -> Any:
            answer = evaluate(node, *args, **kwargs)
            file = _tester()
            is_users = not file.startswith((_PYTORCH, *_LAYERS))
            if is_users or file.startswith(_LAYERS):
                fact = sympy.Eq(node.expr, answer) if not node.is_bool() else node.expr
                fact = sympy.Not(fact) if node.is_bool() and not answer else fact
                self._tests[fact] = self._tests.get(fact) or is_users
            return answer

        self.environment.evaluate_sym_node = noting  # this object belongs to the one trace
        try:
            yield
        finally:
            del self.environment.evaluate_sym_node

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

    def guards(self) -> list[Guard]:
        """All that the trace has assumed, and the limits that the user's Dims set."""
        deferred = self.environment.deferred_runtime_asserts.get(None, ())
        conditions = [guard.expr for guard in (*self.environment.guards, *deferred)]
        conditions = [*self._tests, *(each for each in conditions if not _is_about_layout(each))]
        conditions += [sympy.Eq(symbol, self._size(symbol).node.expr) for symbol in self.places]
        free = self.free()
        fixed = {s: sympy.Integer(self.hints[s]) for s, at in self.places.items() if at not in free}
        found: dict[Any, bool] = {}
        for given in (*conditions, *self._declared()):
            condition = given.xreplace(fixed)
            if condition.free_symbols and condition.free_symbols <= self.places.keys():
                found[condition] = found.get(condition, False) or self._tests.get(given, False)
        return [Guard(*pair) for pair in found.items()]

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
        """The axes that an equation keeps near the example's size, as a flattened image's are.

        There each of its sizes, if it grows, tips the balance the same way.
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
