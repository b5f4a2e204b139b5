"""One backward pass for all the optimizers that minimize the same loss."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from hetu_bn.graph.autodiff import gradients
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import VariableOp, parameters


class LossScale(NamedTuple):
    """The variables of dynamic loss scaling."""

    scale: VariableOp
    streak: VariableOp  # the updates since the scale last changed

    def like(self, node: Op) -> Op:
        """The scale, as one number that can multiply or divide this node."""
        return self.scale.astype(node.dtype).reshape(())


class Backward:
    """The gradients of one loss, by variable. It is shared for as long as something holds it."""

    def __init__(self, scaling: LossScale | None = None) -> None:
        self.gradients: dict[Op, Op] = {}
        self.scaling = scaling  # with this, they are those of the scaled loss

    def __reduce__(self) -> tuple[Any, ...]:
        return Backward, ()  # a pickled graph needs none of the gradients that nothing reads


_by_loss: weakref.WeakValueDictionary[int, Backward] = weakref.WeakValueDictionary()


def shared_backward(loss: Op, variables: Sequence[Op], scaling: LossScale | None) -> Backward:
    """The loss's backward pass, which covers at least these variables. A new one takes `scaling`.

    It covers all trainable ones from the start. The planner drops what no run needs, whereas
    gradients that were added later would run later, and keep every activation alive until then.
    """
    backward = _by_loss.setdefault(loss.id, Backward(scaling))
    known = backward.gradients

    def add(targets: Sequence[Op]) -> None:
        with loss.deriving("gradient"):
            seed = backward.scaling and backward.scaling.like(loss)
        known.update(zip(targets, gradients(loss, targets, seed), strict=True))

    if not known:
        wanted = list(dict.fromkeys([*variables, *parameters(topo_sort([loss]))]))
        if len(wanted) > len(variables):
            # On the way to a variable that nobody asks for, an op need not have a gradient.
            with contextlib.suppress(Exception):
                add(wanted)
    if missing := [variable for variable in variables if variable not in known]:
        add(missing)
    return backward
