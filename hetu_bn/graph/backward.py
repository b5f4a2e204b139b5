"""One backward pass for all the optimizers that minimize the same loss."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from hetu_bn.graph.autodiff import gradients
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import parameters


class Backward:
    """The gradients of one loss, by variable. It is shared for as long as something holds it."""

    def __init__(self) -> None:
        self.gradients: dict[Op, Op] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Backward, ()  # a pickled graph needs none of the gradients that nothing reads


_by_loss: weakref.WeakValueDictionary[int, Backward] = weakref.WeakValueDictionary()


def shared_backward(loss: Op, variables: Sequence[Op]) -> Backward:
    """The loss's backward pass, which covers at least these variables.

    It covers all trainable ones from the start. The planner drops what no run needs, whereas
    gradients that were added later would run later, and keep every activation alive until then.
    """
    backward = _by_loss.setdefault(loss.id, Backward())
    known = backward.gradients
    if not known:
        wanted = list(dict.fromkeys([*variables, *parameters(topo_sort([loss]))]))
        if len(wanted) > len(variables):
            # On the way to a variable that nobody asks for, an op need not have a gradient.
            with contextlib.suppress(Exception):
                known.update(zip(wanted, gradients(loss, wanted), strict=True))
    if missing := [variable for variable in variables if variable not in known]:
        known.update(zip(missing, gradients(loss, missing), strict=True))
    return backward
