"""Where a node comes from: the user's line, its name scope, and its part of the graph."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen ")
_MOST_CALLERS = 4


def _quote(file: str, line: int) -> str:
    code = linecache.getline(file, line).strip()
    return f"{file}:{line}" + (f"\n    {code}" if code else "")


class Origin(NamedTuple):
    """Where a node was defined. As text, it is what error messages quote."""

    file: str = ""
    line: int = 0
    scope: tuple[str, ...] = ()
    part: str = "forward"  # or "gradient", or "update"
    source: str = ""  # the name of the node that this one was derived from
    callers: tuple[tuple[str, int], ...] = ()  # files and lines that led there, innermost first

    def __str__(self) -> str:
        start = f"{self.part} of {self.source}, defined" if self.source else "defined"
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
    frame = sys._getframe(1)
    # A user's own Op subclass runs its constructor outside this package.
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or (frame.f_code.co_name == "__init__" and frame.f_locals.get("self", frame) is node)
    ):
        frame = frame.f_back
    return origin._replace(
        file=frame.f_code.co_filename, line=frame.f_lineno, callers=_callers(frame)
    )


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
