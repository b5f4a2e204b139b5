"""A trace as a list of pure calls of the ops in our table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch.utils import _pytree as pytree

# For these ops, the argument that is `self.training` as a rule.
MODE_ARGUMENT = {"batch_norm": "training", "dropout": "train", "feature_dropout": "train"}


def tensors_in(tree: Any) -> list[Any]:
    """The tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Spec(NamedTuple):
    """A tensor's type, and its shape in integers and SymPy expressions."""

    dtype: Any
    shape: tuple[Any, ...]


@dataclass(eq=False)
class TracedCall:
    """One op. Its arguments go by their names in the schema; the tensors among them are Values.

    Beside ATen's ops there are "input", "state", "constant" and "gradient", which read no tensor;
    "put" and "overwrite", which stand for writes; "function", the end of an `autograd.Function`;
    and "check", a truth value that the trace took for granted.
    """

    op: str
    arguments: dict[str, Any]
    results: list[Spec]
    overload: Any = None
    label: str = ""  # the op as the module called it, before any decomposition
    module: tuple[str, str] = ("", "")  # its path and class
    sets_precision: bool = False  # it is in an `autocast` block of the module's own

    @property
    def inputs(self) -> list[TracedTensor]:
        """The tensors that it reads."""
        return [
            leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, TracedTensor)
        ]

    @property
    def place(self) -> str:
        """Which part of the module makes the call."""
        path, kind = self.module
        return f"in {path!r}, a {kind.rpartition('.')[2]}" if path else "in the top module"

    @property
    def moves_statistics(self) -> bool:
        """Whether it is a batch norm that updates running statistics."""
        given = self.arguments
        return self.op == "batch_norm" and given["training"] and given["running_mean"] is not None

    def symbols(self) -> set[Any]:
        """The free sizes that its arguments and results mention."""
        specs = [*self.results, *(value.spec for value in self.inputs)]
        leaves = [*pytree.tree_leaves(self.arguments), *(n for spec in specs for n in spec.shape)]
        return {s for leaf in leaves if isinstance(leaf, sympy.Basic) for s in leaf.free_symbols}

    def signature(self) -> tuple[Any, ...]:
        """Equal for two calls that do the same to their inputs, apart from the mode."""

        def key(leaf: Any) -> Any:
            if isinstance(leaf, TracedTensor):
                return leaf.call.arguments["name"] if leaf.call.op == "state" else leaf.spec
            if isinstance(leaf, torch.Tensor):
                dense = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
                return dense.view(torch.uint8).numpy().tobytes()
            return repr(leaf)

        settings = {k: x for k, x in self.arguments.items() if k != MODE_ARGUMENT.get(self.op)}
        leaves, structure = pytree.tree_flatten(settings)
        where = self.module, self.sets_precision
        return self.op, where, tuple(self.results), structure, tuple(map(key, leaves))


@dataclass(frozen=True)
class TracedTensor:
    """One result of a call."""

    call: TracedCall
    index: int = 0

    @property
    def spec(self) -> Spec:
        """Its type and shape."""
        return self.call.results[self.index]


def ancestors(values: Iterable[TracedTensor]) -> set[TracedCall]:
    """The calls that these values come from, directly or not."""
    found, pending = set(), [value.call for value in values]
    while pending:
        if (call := pending.pop()) not in found:
            found.add(call)
            pending += [value.call for value in call.inputs]
    return found


@dataclass(eq=False)
class UserGradient:
    """The user's own code for a gradient: a Function's `backward`, or a hook."""

    owner: TracedTensor  # the hook's tensor, or the first result of the "function" call
    is_hook: bool
    place: str
    position: int = 0  # rises in the order in which they are traced
    grads: list[TracedCall] = field(default_factory=list)  # what it is given
    calls: list[TracedCall] = field(default_factory=list)
    results: list[TracedTensor | None] = field(default_factory=list)
    is_final: bool = False  # it is `once_differentiable`
    problem: str = ""  # why it could not be traced


class SizeGuard(NamedTuple):
    """What the free sizes must satisfy for a trace to hold."""

    condition: Any
    is_branch: bool  # the module's own code tested it, so any output may depend on it


@dataclass
class Trace:
    """What a module computes in one mode. `calls` has only those that matter, in their order."""

    calls: list[TracedCall]
    inputs: list[TracedCall]
    outputs: list[tuple[str, TracedTensor]]  # with the name that the module gave each, or ""
    writes: list[tuple[TracedCall, TracedTensor]]  # the module's tensors that change, and to what
    effects: list[TracedCall]  # those that must run even if nothing reads their results
    backwards: Sequence[UserGradient]
    guards: Sequence[SizeGuard]
