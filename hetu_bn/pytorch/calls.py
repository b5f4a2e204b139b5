"""A trace as a list of pure calls of the ops in our table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
from torch.utils import _pytree as pytree


class Spec(NamedTuple):
    """A tensor's type, and its shape in integers and SymPy expressions."""

    dtype: Any
    shape: tuple[Any, ...]


@dataclass(eq=False)
class Call:
    """One op. Its arguments go by their names in the schema; the tensors among them are Values.

    Beside ATen's ops there are "input", "state" and "constant", which read no tensor, and
    "put" and "overwrite", which stand for writes.
    """

    op: str
    arguments: dict[str, Any]
    results: list[Spec]
    overload: Any = None
    label: str = ""  # the op as the module called it, before any decomposition
    module: tuple[str, str] = ("", "")  # its path and class

    @property
    def inputs(self) -> list[Value]:
        """The tensors that it reads."""
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, Value)]


@dataclass(frozen=True)
class Value:
    """One result of a call."""

    call: Call
    index: int = 0

    @property
    def spec(self) -> Spec:
        """Its type and shape."""
        return self.call.results[self.index]


@dataclass
class Trace:
    """What a module computes in one mode. `calls` has only those that matter, in their order."""

    calls: list[Call]
    inputs: list[Call]
    outputs: list[Value]
    writes: list[tuple[Call, Value]]  # each tensor of the module that changes, and its new value
    guards: list[Any]  # what the batch size must satisfy for the module to take this path
    refusal: str = ""  # why this mode has no trace, if it has none and this is the other's

    def holds_for_one_sample(self) -> bool:
        """Whether the inputs may all have a batch of 1."""
        batches = [size for call in self.inputs for size in call.results[0].shape[:1]]
        ones = {size: 1 for size in batches if isinstance(size, sympy.Symbol)}
        return all(b in ones for b in batches) and all(guard.subs(ones) for guard in self.guards)
