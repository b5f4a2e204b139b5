"""What all layers share."""

from collections.abc import Callable, Iterable

from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import VariableOp, parameters
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.ops.nn.window import Padding, make_window

Layer = Callable[[Op], Op]
Size = int | Iterable[int]


class BaseLayer:
    """A layer is called on a node, and returns a node."""

    def _parts(self) -> Iterable[object]:
        """The nodes and layers that this one holds."""
        return ()

    def parameters(self) -> list[VariableOp]:
        """The trainable variables, each once and in order, as for `minimize(loss, var_list)`."""
        found: list[VariableOp] = []
        for part in self._parts():
            if isinstance(part, Op):
                found += parameters(topo_sort([part]))
            elif hasattr(part, "parameters"):
                found += part.parameters()
        return list({variable.id: variable for variable in found}.values())


def checked_padding(padding: Padding, axes: int) -> Padding:
    """Checked, with an integer or a (low, high) pair for each axis, unless it is "same"."""
    sides = make_window(padding, 1, axes=axes).padding
    if isinstance(sides, str):
        return sides
    if len(sides) != axes:
        raise bad_argument("padding", "an integer, or [(low, high)] for the one axis", padding)
    return tuple(low if low == high else (low, high) for low, high in sides)
