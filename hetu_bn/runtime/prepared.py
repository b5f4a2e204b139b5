"""Folded, reordered and transformed weights, which all plans over one store share."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from hetu_bn.backends.steps import Step, Value
from hetu_bn.core.devices import open_device
from hetu_bn.ops.base.planned import PlannedOp
from hetu_bn.planner.plan import Plan


@dataclass(eq=False)
class Prepared:
    """The memory of one transformed weight."""

    buffer: Any
    version: int = -1  # of the store, when the buffer was last filled


class PreparedWeights:
    """Finds a buffer by how its contents are computed. It lasts while some plan holds it."""

    def __init__(self) -> None:
        self._by_recipe: weakref.WeakValueDictionary[Hashable, Prepared] = (
            weakref.WeakValueDictionary()
        )
        # True from the start of a plan's preparing steps to their end, and so after a failure.
        self.being_written = False

    def of(self, plan: Plan) -> dict[Value, Prepared]:
        """The memory for each of the plan's prepared values."""
        recipes: dict[Value, Hashable] = {}
        found = {}
        for step in plan.prepare:
            # A value that no step here makes is a variable. A view covers its root whole.
            sources = tuple((recipes.get(v.root, v.root.node), _form(v)) for v in step.inputs)
            for index, value in enumerate(step.outputs):
                recipe = recipes[value] = _work(step), sources, index, _form(value)
                if value.storage == "prepared" and step.needed[index]:
                    if (prepared := self._by_recipe.get(recipe)) is None:
                        prepared = Prepared(open_device(value.device).allocate(value.nbytes))
                        self._by_recipe[recipe] = prepared
                    found[value] = prepared
        return found


def _form(value: Value) -> Hashable:
    return value.shape, value.dtype, value.layout, value.device


def _work(step: Step) -> Hashable:
    """What the step computes. The planner makes its own ops anew for each plan."""
    op = step.op
    what = (type(op), *op.attributes.items()) if isinstance(op, PlannedOp) else op
    return what, step.backend, tuple(map(_work, step.parts))
