"""Where a node comes from: the user's line, its layer and name scope, and its part of the graph."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from hetu_bn.graph.node import Op

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen ")
_MOST_CALLERS = 4


def _quote(file: str, line: int) -> str:
    code = linecache.getline(file, line).strip()
    return f"{file}:{line}" + (f"\n    {code}" if code else "")


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One call of a layer."""

    name: str  # empty for a layer that only calls others
    made: Origin  # where the layer was made
    caller: tuple[str, int]  # the user's file and line that called it


class Origin(NamedTuple):
    """Where a node was defined. As text, it is what error messages quote."""

    file: str = ""
    line: int = 0
    scope: tuple[str, ...] = ()
    part: str = "forward"  # or "gradient", or "update"
    source: Op | None = None  # the node that this one was derived from
    callers: tuple[tuple[str, int], ...] = ()  # files and lines that led there, innermost first
    layer: LayerCall | None = None

    def default_name(self, op_type: str) -> str:
        """The name of a node that is given none: that of its layer, or else of its op."""
        return self.layer.name if self.layer and self.layer.name else op_type

    def derived_from(self, node: Op) -> Origin:
        """With this node as its `source`, unless it has one."""
        return self._replace(source=node) if self.source is None else self

    def __str__(self) -> str:
        from hetu_bn.graph.names import name_of  # which needs this module

        start = "defined"
        if self.source is not None and self.part != "forward":
            start = f"{self.part} of {name_of(self.source)}, defined"
        lines = [f"{start} at {_quote(self.file, self.line)}"]
        lines += [f"called from {_quote(*caller)}" for caller in self.callers]
        if self.scope:
            lines.append(f"in scope {'/'.join(self.scope)!r}")
        return "\n  ".join(lines)


_NOWHERE = Origin()
_current: ContextVar[Origin] = ContextVar("origin", default=_NOWHERE)


def is_deriving() -> bool:
    """Whether nodes are now made on behalf of others, as gradients are, and not by the user."""
    return bool(_current.get().file)


def current_origin(node: object = None) -> Origin:
    """The origin of a node that is being defined now."""
    origin = _current.get()
    if origin.file:
        return origin
    frame = _users_frame(node)
    place, callers = (frame.f_code.co_filename, frame.f_lineno), _callers(frame)
    if origin.layer and origin.layer.caller == place:
        # One line calls all the layers of a Sequence. The line that made this one says more.
        made, calls = origin.layer.made, (place, *callers)
        place = made.file, made.line
        leading = (*(each for each in made.callers if each not in calls), *calls)
        callers = tuple(each for each in leading if each != place)
    return origin._replace(file=place[0], line=place[1], callers=callers)


def _users_frame(node: object = None) -> FrameType:
    frame = sys._getframe(1)
    # A user's own Op subclass runs its constructor outside this package.
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or (frame.f_code.co_name == "__init__" and frame.f_locals.get("self", frame) is node)
    ):
        frame = frame.f_back
    return frame


def _callers(frame: FrameType) -> tuple[tuple[str, int], ...]:
    """The user's lines that led to this frame, without those of a test runner or a notebook."""
    own_folder = os.path.dirname(frame.f_code.co_filename)  # a model may be an installed package
    found: list[tuple[str, int]] = []
    while frame.f_back and frame.f_code.co_name != "<module>" and len(found) < _MOST_CALLERS:
        frame = frame.f_back
        file = frame.f_code.co_filename
        if file.startswith(_PACKAGE):
            continue
        if not file.startswith(_LIBRARIES) or os.path.dirname(file) == own_folder:
            found.append((file, frame.f_lineno))
        elif found or not own_folder.startswith(_LIBRARIES):
            break
    return tuple(found)


@contextmanager
def with_origin(origin: Origin) -> Iterator[None]:
    """Nodes made inside take this origin, whichever line defines them."""
    token = _current.set(origin)
    try:
        yield
    finally:
        _current.reset(token)


def calling_layer(name: str, made: Origin) -> AbstractContextManager[None]:
    """Nodes made inside are called after this layer, and point to the line that made it."""
    frame = _users_frame()
    call = LayerCall(name, made, (frame.f_code.co_filename, frame.f_lineno))
    return with_origin(_current.get()._replace(layer=call))


@contextmanager
def name_scope(name: str) -> Iterator[None]:
    """Groups the nodes made inside, for tables, pictures and error messages.

    Scopes nest, and the nodes' names stay as they are.

    >>> import hetu_bn as ht
    >>> with ht.name_scope("stage1"), ht.name_scope("block2"):
    ...     y = ht.relu_op(ht.placeholder_op("x"))
    >>> y.origin.scope
    ('stage1', 'block2')
    """
    origin = _current.get()
    with with_origin(origin._replace(scope=(*origin.scope, str(name)))):
        yield
