"""What all layers share."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from hetu_bn.graph.node import Op
from hetu_bn.graph.origin import Origin, calling_layer, current_origin
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import VariableOp, parameters
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.ops.nn.window import Padding, make_window

Layer = Callable[[Op], Op]
Size = int | Iterable[int]


class BaseLayer:
    """A layer is called on a node, and returns a node. It prints as the call that made it."""

    _arguments: tuple[str, ...]
    _made: Origin
    # The layers that this one calls, if it is a container.
    layers: tuple[Layer, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        layer._arguments, layer._made = tuple(_spelled(cls, args, kwargs)), current_origin()
        return layer

    def __init_subclass__(cls) -> None:
        if (call := vars(cls).get("__call__")) is None:
            return

        @functools.wraps(call)
        def marked(self: BaseLayer, /, *args: Any, **kwargs: Any) -> Any:
            with calling_layer(self._title(), self._made):
                return call(self, *args, **kwargs)

        cls.__call__ = marked  # type: ignore[method-assign]

    def _title(self) -> str:
        """What its nodes are called after."""
        return str(getattr(self, "name", type(self).__name__.lower()))

    def __repr__(self) -> str:
        title = type(self).__name__
        if not self.layers:
            return f"{title}({', '.join(self._arguments)})"
        lines = "".join(f"{line},\n" for line in (*map(_text, self.layers), *self._arguments))
        return f"{title}(\n{textwrap.indent(lines, '    ')})"

    def _parts(self) -> Iterable[object]:
        """The nodes and layers that this one holds."""
        return self.layers

    def parameters(self) -> list[VariableOp]:
        """The trainable variables, each once and in order, as for `minimize(loss, var_list)`."""
        found: list[VariableOp] = []
        for part in self._parts():
            if isinstance(part, Op):
                found += parameters(topo_sort([part]))
            elif hasattr(part, "parameters"):
                found += part.parameters()
        return list({variable.id: variable for variable in found}.values())


def _text(value: object) -> str:
    return getattr(value, "__name__", None) or repr(value)


def _spelled(kind: type[BaseLayer], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[str]:
    """A constructor's arguments, less the defaults, the initializer and any layers to call."""
    known = list(inspect.signature(kind.__init__).parameters.values())[1:]
    names = [each.name for each in known if each.kind is each.POSITIONAL_OR_KEYWORD]
    required = [each.name for each in known[:2] if each.default is each.empty]
    defaults = {each.name: _text(each.default) for each in known}
    given = dict(zip(names, args, strict=False)) | kwargs
    for name in dict.fromkeys([*filter(given.__contains__, names), *given]):
        text = _text(given[name])
        if name not in ("initializer", "layers", "sequence") and text != defaults.get(name):
            yield text if name in required else f"{name}={text}"


def checked_padding(padding: Padding, axes: int) -> Padding:
    """Checked, with an integer or a (low, high) pair for each axis, unless it is "same"."""
    sides = make_window(padding, 1, axes=axes).padding
    if isinstance(sides, str):
        return sides
    if len(sides) != axes:
        raise bad_argument("padding", "an integer, or [(low, high)] for the one axis", padding)
    return tuple(low if low == high else (low, high) for low, high in sides)
