"""A converted module's outputs, each with the effects and the checks on sizes that go with it."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy

from hetu_bn.graph.node import Op
from hetu_bn.graph.sizes import Size
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.interop.nodes import OutputOp
from hetu_bn.interop.pytorch.calls import SizeGuard
from hetu_bn.interop.pytorch.symbols import as_size
from hetu_bn.ops.base.modes import RefuseTrainingOp
from hetu_bn.ops.shape.sized import AssumeOp

Named = Sequence[tuple[str, Op]]


class Outputs:
    """Fetching an output never needs more inputs than it must, since a run may lack the others."""

    def __init__(self, inputs: Sequence[Op], symbols: Mapping[Any, Size]) -> None:
        self.symbols = symbols
        self.needs: dict[Op, frozenset[Op]] = {node: frozenset([node]) for node in inputs}
        self.guards: dict[AssumeOp, bool] = {}  # whether each is for every output
        self.effects: dict[Op, frozenset[Op]] = {}  # with the inputs that each needs

    def add_guard(self, guard: SizeGuard, training: bool) -> None:
        """Has runs of this mode check the condition."""
        size = as_size(guard.condition, self.symbols)
        axes = {
            symbol: self.symbols[symbol] for symbol in sympy.ordered(guard.condition.free_symbols)
        }
        names = {symbol.name: self._name(axis) for symbol, axis in axes.items()}
        condition = re.sub(
            r"\w+", lambda word: names.get(word[0], word[0]), _spelled(guard.condition)
        )
        problem = f"the module was traced for {condition}, and may act otherwise if not"
        slot = next(axis.node for axis in axes.values() if axis.node is not None)
        node = AssumeOp.of([size], slot, problem=problem, training=training)
        self.guards[node] = guard.is_branch

    def add_effect(self, node: Op, *companions: Op) -> None:
        """Has the node run with the outputs. It goes where its companions' inputs are at hand."""
        self.effects[node] = frozenset().union(*map(self._needs, (node, *companions)))

    def build(
        self, training: Named, inference: Named, branch: Callable[[Op, Op], Op], refusal: str
    ) -> list[Op]:
        """A node for each output of either mode. One that a mode lacks is as in the other."""
        rows = [(name, a, b, branch(a, b)) for name, a, b in _paired(training, inference)]
        needs = [self._needs(value) for *_, value in rows]
        # An effect that reads the inputs of several outputs can only go with them all.
        stray = {node for node, own in self.effects.items() if not any(own <= n for n in needs)}
        outputs, names = [], [name for name, *_ in rows]
        for index, ((name, a, b, value), fed) in enumerate(zip(rows, needs, strict=True)):
            effects = [node for node, own in self.effects.items() if own <= fed or node in stray]
            for guard, is_for_all in self.guards.items():
                if is_for_all or self._needs(guard) <= fed:
                    effects.append(guard)
                    # An exported file has no effects, so the value passes through a twin.
                    value = value if guard.training else guard.around(value)
            if refusal:
                value = RefuseTrainingOp(value, problem=refusal)
            name = name if name and names.count(name) == 1 else f"{name or 'output'}_{index}"
            outputs.append(OutputOp.of(value, effects, name=name, in_training=a, in_inference=b))
        return outputs

    def _needs(self, root: Op) -> frozenset[Op]:
        """The inputs that must be fed for this node."""
        for node in topo_sort([root], self.needs.__contains__):
            if node not in self.needs:
                self.needs[node] = frozenset().union(*map(self.needs.__getitem__, node.inputs))
        return self.needs[root]

    def _name(self, axis: Size) -> str:
        is_only = len({size.node for size in self.symbols.values() if isinstance(size, Size)}) == 1
        return "batch" if is_only and not axis.axis else f"{axis.node}.shape[{axis.axis}]"


def _spelled(condition: Any) -> str:
    is_relation = isinstance(condition, sympy.Rel)
    return f"{condition.lhs} {condition.rel_op} {condition.rhs}" if is_relation else str(condition)


def _paired(training: Named, inference: Named) -> list[tuple[str, Op, Op]]:
    """Each output in both modes: by name if all have their own, and else by position."""
    ours, theirs = dict(training), dict(inference)
    if (len(ours), len(theirs)) == (len(training), len(inference)) and "" not in ours | theirs:
        return [(k, ours.get(k, node), node) for k, node in (ours | theirs).items()]
    pairs = itertools.zip_longest(training, inference)
    return [((a or b)[0] or (b or a)[0], (a or b)[1], (b or a)[1]) for a, b in pairs]
