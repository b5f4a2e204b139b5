"""Traces the user's own code for gradients: hooks, and the `backward` of an `autograd.Function`.

`torch.export` sees only a forward pass. So once that is over, each such piece of code is called in
the same trace, on tensors that stand for gradients.
"""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot
from torch.utils.hooks import RemovableHandle

from hetu_bn.interop.pytorch.notes import Notes, Unconvertible

_HIGHEST_ORDER = 3  # a `backward` may apply a Function, whose `backward` does so too, without end


class _Piece(NamedTuple):
    """Code to trace: from the gradients of `outputs` to those of the inputs."""

    note: int
    outputs: Sequence[Any]
    function: Callable[[list[Any]], Sequence[Any]]
    is_final: bool = False


class OwnGradients:
    """Collects the hooks and Functions of a forward pass, and then traces them."""

    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self.pieces: list[_Piece] = []
        self._seen: dict[int, Any] = {}  # each tensor by its id
        self._inside: dict[int, Any] = {}  # those that a Function's `forward` has just given
        self._read: dict[int, tuple[Any, int]] = {}  # its inputs, with the versions that it met
        self._place = ""  # where it runs
        self._nodes: set[Any] = set()  # of autograd's graph, as far as they are taken care of

    def before_call(self, arguments: Iterable[Any], in_function: bool) -> None:
        """Takes note of the tensors that a call is given."""
        if not in_function:
            self._inside, self._read = {}, {}
        self._place = (self._place or self.notes.here()) if in_function else ""
        for x in arguments if in_function else ():
            if _edge(x)[0] is not None:
                self._read.setdefault(id(x), (x, x._version))

    def after_call(self, results: Iterable[Any], in_function: bool) -> None:
        """Takes note of the tensors that a call gives."""
        for x in results:
            self._seen[id(x)] = x
            if in_function:
                self._inside[id(x)] = x

    def find_functions(self) -> None:
        """Notes each Function that has returned. Its results have it as their `grad_fn` by now."""
        changed = [x for x, version in self._read.values() if x._version != version]
        if any(x._is_view() for x in changed):
            raise Unconvertible("an autograd.Function changes a view in place")
        found: dict[Any, dict[int, Any]] = {}
        for x in (*self._inside.values(), *changed):
            node, index = _edge(x)
            if isinstance(node, BackwardCFunction) and node not in self._nodes:
                found.setdefault(node, {})[index] = x
        for node, outputs in found.items():
            self._nodes.add(node)
            dirty = [x for x in changed if x.grad_fn is node]
            inputs = [self._input(edge, dirty) for edge in node.next_functions if edge[0]]
            place = f"the backward of {node._forward_cls.__name__} ({self._place})"
            tensors = [*outputs.values(), *inputs]
            note = self.notes.add("function", tensors, outputs=len(outputs), place=place)
            made = [*self._inside.values()]
            function = functools.partial(self._run_function, node, list(outputs), made)
            self.pieces.append(_Piece(note, [*outputs.values()], function, _is_final(node)))
        self._place = "" if found else self._place

    def add_hook(self, x: Any, hook: Any) -> Any:
        """What `Tensor.register_hook` does."""
        hooks: OrderedDict[int, Any] = OrderedDict()
        hooks[(handle := RemovableHandle(hooks)).id] = hook
        self.add_hooks(self._note_hook(x), x, hooks)
        return handle

    def add_hooks(self, note: int, x: Any, hooks: Mapping[Any, Any]) -> None:
        """Has these hooks traced, but for any that are removed until then."""

        def run(grads: list[Any]) -> list[Any]:
            for hook in hooks.values():
                grads = grads if (new := hook(*grads)) is None else [new]
            return grads

        self.pieces.append(_Piece(note, [x], run))

    def _note_hook(self, x: Any) -> int:
        return self.notes.add("hook", [x], place=f"a hook ({self.notes.here()})")

    def reveal_node(self, x: Any) -> Any:
        """`x.grad_fn`, to which the module may then add hooks, as `register_backward_hook` does."""

        def run(grad: Any) -> Any:
            grads = _through(_hooks(node.register_prehook), (grad,))
            if any(hook(grads, grads) is not None for hook in _hooks(node.register_hook)):
                raise Unconvertible("it changes the gradients of one op; use a full backward hook")
            return grads[0]

        node = x.grad_fn
        if not (node is None or node in self._nodes or isinstance(node, BackwardCFunction)):
            self._nodes.add(node)
            self.add_hooks(self._note_hook(x), x, {0: run})
        return node

    def trace(self, finish: Callable[[], None]) -> None:
        """Calls each piece, last to first, and after each `finish`, which may refuse it."""
        for order in range(1, _HIGHEST_ORDER + 2):
            pieces, self.pieces = self.pieces, []
            for piece in reversed(pieces):
                grads = [torch.empty_like(x).requires_grad_().clone() for x in piece.outputs]
                self.notes.add("backward", grads, owner=piece.note, is_final=piece.is_final)
                results, problem = [], ""
                try:
                    if order > _HIGHEST_ORDER:
                        raise Unconvertible(
                            f"only derivatives up to order {_HIGHEST_ORDER} are traced"
                        )
                    results = list(piece.function(grads))
                    finish()
                except Exception as error:  # the forward pass is still of use
                    results, problem = [], self.notes.explain(error)
                present = [x is not None for x in results]
                tensors = [x for x in results if x is not None]
                self.notes.add("backward_end", tensors, present=present, problem=problem)

    def _input(self, edge: tuple[Any, int], dirty: list[Any]) -> Any:
        """The input of a Function whose gradient goes along this edge."""
        if hasattr(edge[0], "variable"):
            return edge[0].variable
        for x in reversed(self._seen.values()):
            if _edge(x) == edge:
                return x
        # Changed in place, it has lost that edge. Our trace still leads from it to its old value.
        if len(dirty) != 1:
            raise Unconvertible("an autograd.Function changes several inputs in place")
        return dirty[0]

    def _run_function(self, node: Any, indices: list[int], made: list[Any], grads: Any) -> Any:
        def traced(x: Any) -> Any:
            """A saved result comes back as another tensor, which the trace does not know."""
            if not _is_lost(x):
                return x
            for known in (*reversed(made), *self._seen.values()):
                if _memory(known) == _memory(x):
                    return known
            raise Unconvertible("it has saved a tensor that the trace does not know")

        by_index = dict(zip(indices, grads, strict=True))
        given = tuple(map(by_index.get, range(len(node._input_metadata))))
        given = _through(_hooks(node.register_prehook), given)
        with torch.set_grad_enabled(not _is_final(node)):
            context = _Context(node, tuple(map(traced, node.saved_tensors)))
            results = _backward_of(node)(context, *given)
        results = results if isinstance(results, tuple | list) else (results,)
        if len(results) < len(node.needs_input_grad):
            raise Unconvertible("it returns too few gradients")
        results = _through(_hooks(node.register_hook), tuple(results), given)
        return [x for x, needed in zip(results, node.needs_input_grad, strict=False) if needed]


class _Context:
    """A Function's `ctx`, with other saved tensors."""

    def __init__(self, node: Any, saved: tuple[Any, ...]) -> None:
        self._node, self.saved_tensors, self.saved_variables = node, saved, saved

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)


def _edge(x: Any) -> tuple[Any, int]:
    with suppress(RuntimeError):  # a view that was made without gradients, of what has changed
        return x.grad_fn, x.output_nr
    return None, 0


def _is_lost(x: Any) -> bool:
    """Whether it stands for a tensor that the trace has computed, without being that tensor."""
    return isinstance(x, FakeTensor) and not has_proxy_slot(x, get_proxy_mode().tracer)


def _memory(x: Any) -> tuple[Any, ...]:
    return x.untyped_storage()._cdata, repr((x.storage_offset(), x.shape, x.stride()))


def _backward_of(node: Any) -> Any:
    kind = node._forward_cls
    return kind.backward if kind.vjp is torch.autograd.Function.vjp else kind.vjp


def _is_final(node: Any) -> bool:
    """Whether its backward is `once_differentiable`."""

    def is_wrapper(function: Any) -> bool:
        code = getattr(function, "__code__", None)
        return code is not None and code.co_qualname.startswith("once_differentiable.")

    return is_wrapper(inspect.unwrap(_backward_of(node), stop=is_wrapper))


def _hooks(register: Callable[[Any], Any]) -> list[Any]:
    """The hooks on a node of autograd's graph. Only a handle leads to them."""
    handle = register(print)
    hooks = handle.hooks_dict_ref()
    handle.remove()
    return list(hooks.values())


def _through(hooks: Iterable[Any], grads: tuple[Any, ...], *more: Any) -> tuple[Any, ...]:
    for hook in hooks:
        grads = grads if (new := hook(grads, *more)) is None else tuple(new)
    return grads
