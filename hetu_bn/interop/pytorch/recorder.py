"""Turns ATen's ops, with their views and writes, into pure calls of the ops in our table.

PyTorch's own functionalisation is not used: it forgets `no_grad` blocks, and so changes gradients.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hetu_bn.interop.pytorch.aten import RULES
from hetu_bn.interop.pytorch.calls import Spec, TracedCall, TracedTensor, tensors_in
from hetu_bn.interop.pytorch.decompositions import decomposition_of

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
# Ops that may return their very argument.
_MAYBE_SAME = {"to", "type_as", "contiguous"}
_CASTABLE = torch.float32, torch.float16, torch.bfloat16


@dataclass(eq=False)
class Tensor:
    """A tensor that can be written to. A view is computed again once its base has changed."""

    value: TracedTensor
    base: Tensor | None = None
    view: TracedTensor = field(init=False)  # how it comes from the base's value, its first argument
    seen: TracedTensor | None = None

    def __post_init__(self) -> None:
        self.view = self.value


class Recorder(TorchDispatchMode):
    """Follows ops on PyTorch's example tensors. As a mode, it sees those of a decomposition."""

    def __init__(self, renamed: Mapping[Any, Any]) -> None:
        super().__init__()
        self.calls: list[TracedCall] = []
        self.tensors: dict[int, tuple[Any, Tensor]] = {}  # by id, with what keeps that id alive
        self.numbers = dict(renamed)  # and the symbols that stand for `item()` of a constant
        self.tracks_gradients = True
        self.autocast: tuple[str, Any, bool] | None = None  # the device, type and flag of a block
        self.label, self.module = "", ("", "")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        example = func(*args, **(kwargs or {}))
        return self.record(func, args, kwargs or {}, example) if tensors_in(example) else example

    def record(self, op: Any, args: Any, kwargs: Any, example: Any) -> Any:
        """Takes note of an op, and returns the example of its result."""
        schema, name = op._schema, op._schema.name.removeprefix("aten::")
        given = {a.name: a.default_value for a in schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        targets = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        is_out = any(a.is_out for a in schema.arguments)
        if targets and not is_out:  # `add_` or `__iand__`
            name = (
                name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
            )
        if torch.Tag.inplace_view in op.tags:  # `squeeze_` and the like change no values
            targets = []
        tensors = tensors_in(given)
        if example is None or (tensors and isinstance(example, _SYMBOLIC) and name != "item"):
            return example  # a check, or a size

        if self._is_autocast(op) and not targets and (cast := _autocast_type(tensors, example)):
            return self._record_in_type(cast, op, args, kwargs, example)

        arguments = self._arguments({k: v for k, v in given.items() if not is_out or k != "out"})
        name = next((n for n in (f"{name}.{op._overloadname}", name) if n in RULES), name)
        if (call := self._folded(op, given, targets, example)) is None:
            function = decomposition_of(op, name, given, bool(targets))
            if (
                function
                and (found := self._decomposed(function, args, kwargs, example)) is not None
            ):
                return found
            call = self.add(name if len(targets) < 2 else "", arguments, example, op)
        if len(targets) == 1 and isinstance(target := given[targets[0]], torch.Tensor):
            self._write(self.tensor(target), TracedTensor(call), self.tracks_gradients)
            return target
        aliased = tensors[0] if tensors and isinstance(tensors[0], FakeTensor) else None
        self.bind_new(example, call, aliased, (name, arguments, op))
        return example

    def _is_autocast(self, op: Any) -> bool:
        """Whether a block of the module's own casts this op's operands."""
        if self.autocast is None or not self.autocast[2]:
            return False
        key = f"Autocast{self.autocast[0].upper()}"
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))

    def _record_in_type(self, dtype: Any, op: Any, args: Any, kwargs: Any, example: Any) -> Any:
        """The trace has the operands as they were before `autocast` cast them."""

        def cast(x: Any) -> Any:
            if x.dtype not in _CASTABLE or x.dtype == dtype:
                return x
            with _disable_current_modes(), x.fake_mode:
                result = torch.empty_like(x, dtype=dtype)
            return self.record(torch.ops.aten._to_copy.default, (x,), {"dtype": dtype}, result)

        args, kwargs = pytree.tree_map_only(FakeTensor, cast, (args, kwargs))
        return self.record(op, args, kwargs, example)

    def _decomposed(self, function: Any, args: Any, kwargs: Any, example: Any) -> Any:
        fakes = [x for x in pytree.tree_leaves(example) if isinstance(x, FakeTensor)]
        if not fakes:
            return None
        block = nullcontext() if self.autocast is None else torch.autocast(*self.autocast)
        try:
            with fakes[0].fake_mode, enable_python_dispatcher(), torch.no_grad(), block, self:
                result = function(*args, **kwargs)
        except Exception:  # the op is then reported as one that we lack
            return None
        if result is NotImplemented:
            return None
        # Inside another decomposition, it is the example that later ops will be given.
        for old, new in zip(pytree.tree_leaves(example), pytree.tree_leaves(result), strict=False):
            if isinstance(old, torch.Tensor) and id(new) in self.tensors:
                self.bind(old, self.tensor(new))
        return example

    def _folded(self, op: Any, given: Any, targets: list[str], example: Any) -> TracedCall | None:
        """An op on constants is left to PyTorch, whether or not we have it."""
        arguments = self._arguments(given)
        for leaf in pytree.tree_leaves(arguments):
            if isinstance(leaf, sympy.Basic) or (
                isinstance(leaf, TracedTensor) and leaf.call.op != "constant"
            ):
                return None
        if torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten":
            return None
        with _disable_current_modes(), torch.no_grad():
            real = pytree.tree_map_only(TracedTensor, _constant, arguments)
            real.update({name: real[name].clone() for name in targets})
            result = op(**real)
            if "empty" in op.__name__:
                result.zero_()
        if isinstance(example, _SYMBOLIC):
            self.numbers[example.node.expr] = result
        return self.add("constant", {"tensor": result}, example)

    def add(self, name: str, arguments: dict[str, Any], example: Any, op: Any = None) -> TracedCall:
        """Appends a call whose results are like the example's tensors."""
        results = [self.spec(x) for x in tensors_in(example)]
        where = self.label, self.module, self.autocast is not None
        self.calls.append(TracedCall(name, arguments, results, op, *where))
        return self.calls[-1]

    def bind_new(self, example: Any, call: TracedCall, first: Any = None, how: Any = ()) -> None:
        """Lets the example stand for the call's results, which may be views of `first`."""
        base = self.tensors.get(id(first), (None, None))[1]
        for index, result in enumerate(tensors_in(example)):
            tensor = Tensor(TracedTensor(call, index))
            if base and _shares_memory(result, first):
                name, arguments, op = how
                if name in _MAYBE_SAME:
                    self.bind(result, base)
                    continue
                tensor.base, tensor.seen = base, self.read(base)
                tensor.view = TracedTensor(
                    replace(call, op=name, arguments=arguments, overload=op), index
                )
            if not self.tracks_gradients and call.op != "constant":
                tensor = self.detached(tensor)
            self.bind(result, tensor)

    def detached(self, tensor: Tensor) -> Tensor:
        """A view that passes no gradient on."""
        value = self.read(tensor)
        return Tensor(self._pure("detach", {"self": value}, value.spec), tensor, value)

    def set_data(self, example: Any, values: Any) -> None:
        """`example.data = values`: it shares their memory, and keeps its place in autograd."""
        arguments = {"new": self.value(values), "old": self.value(example)}
        value = self._pure("overwrite", arguments, arguments["new"].spec)
        self.bind(example, Tensor(value, self.tensor(values), arguments["new"]))

    def tensor(self, example: Any) -> Tensor:
        """What an example stands for."""
        return self.tensors[id(example)][1]

    def bind(self, example: Any, tensor: Tensor) -> None:
        """Lets an example stand for this tensor."""
        self.tensors[id(example)] = example, tensor

    def value(self, example: Any) -> TracedTensor:
        """What the tensor holds by now."""
        if id(example) not in self.tensors:  # a literal of a decomposition
            return TracedTensor(self.add("constant", {"tensor": example}, example))
        return self.read(self.tensor(example))

    def read(self, tensor: Tensor) -> TracedTensor:
        """The tensor's value, after all writes to it or to its base."""
        if tensor.base and (now := self.read(tensor.base)) != tensor.seen:
            view = tensor.view.call
            again = replace(view, arguments={**view.arguments, next(iter(view.arguments)): now})
            if view.overload and now.call.op == "constant" and not _is_free(again):
                again = replace(again, op="constant", arguments={"tensor": _viewed(again, now)})
            self.calls.append(again)
            tensor.value, tensor.seen = TracedTensor(again, tensor.view.index), now
        return tensor.value

    def _write(self, tensor: Tensor, new: TracedTensor, tracked: bool) -> None:
        if tensor.base:
            view, old = tensor.view, self.read(tensor.base)
            is_detached = view.call.op in ("detach", "overwrite")
            if is_detached:
                put = new
            elif {old.call.op, new.call.op} == {"constant"} and not _is_free(view.call):
                with _disable_current_modes():
                    whole = _constant(old).clone()
                    pytree.tree_leaves(_viewed(view.call, whole))[view.index].copy_(_constant(new))
                put = self._pure("constant", {"tensor": whole}, old.spec)
            else:
                how = {key: value for key, value in list(view.call.arguments.items())[1:]}
                parts = [list(spec.shape) for spec in view.call.results]
                where = {"view": view.call.op, "how": how, "part": view.index, "parts": parts}
                put = self._pure("put", {"old": old, "new": new, **where}, old.spec)
            self._write(tensor.base, put, tracked and not is_detached)
            if tracked:  # which spares taking the part out again
                tensor.value, tensor.seen = new, self.read(tensor.base)
        elif tracked or new.call.op == "constant" == tensor.value.call.op:
            tensor.value = new
        else:
            tensor.value = self._pure("overwrite", {"new": new, "old": tensor.value}, new.spec)

    def _pure(self, name: str, arguments: dict[str, Any], result: Spec) -> TracedTensor:
        self.calls.append(TracedCall(name, arguments, [result], None, self.label, self.module))
        return TracedTensor(self.calls[-1])

    def spec(self, example: Any) -> Spec:
        """An example's type and shape."""
        return Spec(example.dtype, tuple(map(self._number, example.shape)))

    def _arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        def plain(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [plain(entry) for entry in x]
            return self.value(x) if isinstance(x, torch.Tensor) else self._number(x)

        return {name: plain(x) for name, x in given.items()}

    def _number(self, x: Any) -> Any:
        if not isinstance(x, _SYMBOLIC):
            return x
        expression = x.node.expr.xreplace(self.numbers)
        return expression if getattr(expression, "free_symbols", ()) else x.node.pytype(expression)


def _shares_memory(a: Any, b: Any) -> bool:
    is_dense = a.layout == b.layout == torch.strided
    return bool(is_dense and a.untyped_storage()._cdata == b.untyped_storage()._cdata)


def _autocast_type(operands: list[Any], example: Any) -> Any:
    """The type of the result, if some operand has yet to be cast to it."""
    dtype = next((x.dtype for x in tensors_in(example) if x.dtype in _CASTABLE), None)
    return dtype if any(x.dtype in _CASTABLE and x.dtype != dtype for x in operands) else None


def _constant(value: TracedTensor) -> Any:
    return pytree.tree_leaves(value.call.arguments["tensor"])[value.index]


def _is_free(call: TracedCall) -> bool:
    return any(isinstance(leaf, sympy.Basic) for leaf in pytree.tree_leaves(call.arguments))


def _viewed(view: TracedCall, base: Any) -> Any:
    """What a view op gives for another constant or real tensor."""
    with _disable_current_modes():
        real = pytree.tree_map_only(
            TracedTensor, _constant, {**view.arguments, next(iter(view.arguments)): base}
        )
        return view.overload(**real)
