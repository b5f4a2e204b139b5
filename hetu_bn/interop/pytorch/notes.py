"""What `torch.export` leaves out of a trace, put in as calls of an op that does nothing."""

import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch

torch.library.define("hetu_bn::note", "(Tensor[] tensors, int index) -> ()")
torch.library.impl("hetu_bn::note", "default", lambda tensors, index: None)
torch.library.register_fake("hetu_bn::note", lambda tensors, index: None)
NOTE = torch.fx.node.has_side_effect(torch.ops.hetu_bn.note.default)

_FRAMEWORKS = tuple(f"{path}{os.sep}" for path in (*torch.__path__, Path(__file__).parents[1]))


class Unconvertible(Exception):
    """The module does something whose meaning a graph cannot keep."""


class Notes:
    """The notes of one trace. The trace holds each one's tensors, and its index in `entries`."""

    def __init__(self, module: Any) -> None:
        self.entries: list[tuple[str, dict[str, Any]]] = []
        self._paths = {id(part): path for path, part in module.named_modules()}

    def add(self, kind: str, tensors: Sequence[Any] = (), **details: Any) -> int:
        """Puts a note at this point of the trace, and returns its index. `Replay` reads it."""
        with torch._C.DisableTorchFunction():
            NOTE(list(tensors), len(self.entries))
        self.entries.append((kind, details))
        return len(self.entries) - 1

    def here(self) -> str:
        """The part of the module that is running, and its line."""
        return self._place(traceback.walk_stack(sys._getframe()))

    def explain(self, error: Exception) -> str:
        """An error from within the module, with its place, on one line."""
        cause = str(error).strip().partition("\n")[0]
        cause = cause if isinstance(error, Unconvertible) else f"{type(error).__name__}: {cause}"
        place = self._place(reversed(list(traceback.walk_tb(error.__traceback__))))
        return f"{cause} ({place})" if place else cause

    def _place(self, frames: Iterable[tuple[FrameType, int]]) -> str:
        """The frames start with the innermost."""
        line = ""
        for frame, number in frames:
            if not line and not frame.f_code.co_filename.startswith(_FRAMEWORKS):
                line = f"at {frame.f_code.co_filename}:{number}"
            part = frame.f_locals.get("self")
            if (path := self._paths.get(id(part))) is not None:
                name = f"in {path!r}, a {type(part).__name__}" if path else "in the top module"
                return f"{name}, {line}" if line else name
        return line
