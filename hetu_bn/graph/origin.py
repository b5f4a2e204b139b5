"""Where a node comes from: the user's line, its name scope, and its part of the graph."""

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


class Origin(NamedTuple):
    file: str = ""
    line: int = 0
    scope: tuple[str, ...] = ()
    part: str = "forward"  # or "gradient", or "update"
    source: str = ""  # the name of the node that this one was derived from

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        start = f"{self.part} of {self.source}, defined" if self.source else "defined"
        return f"{start} at {self.file}:{self.line}" + (f"\n    {code}" if code else "")


_NOWHERE = Origin()
_current: ContextVar[Origin] = ContextVar("origin", default=_NOWHERE)


def current_origin(node: object = None) -> Origin:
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
    return origin._replace(file=frame.f_code.co_filename, line=frame.f_lineno)


@contextmanager
def with_origin(origin: Origin) -> Iterator[None]:
    token = _current.set(origin)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def name_scope(name: str) -> Iterator[None]:
    """Group the nodes made inside, for tables and pictures. Their names stay as they are."""
    origin = _current.get()
    with with_origin(origin._replace(scope=(*origin.scope, str(name)))):
        yield
