"""Turns an exported program into a list of pure calls of the ops in our table.

PyTorch's own functionalisation is not used: it forgets `no_grad` blocks, and so changes gradients.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from hetu_bn.pytorch.aten import RULES
from hetu_bn.pytorch.calls import Call, Spec, Trace, Value
from hetu_bn.pytorch.decompositions import decomposition_of

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
# Ops that may return their very argument.
_MAYBE_SAME = {"to", "type_as", "contiguous"}


@dataclass(eq=False)
class _Tensor:
    """A tensor that can be written to. A view is computed again once its base has changed."""

    value: Value
    base: _Tensor | None = None
    view: Value = field(init=False)  # how it comes from the base's value, its first argument
    seen: Value | None = None

    def __post_init__(self) -> None:
        self.view = self.value


def flatten(program: Any) -> Trace:
    """The calls of an `ExportedProgram`."""
    # oneDNN's LSTM is one op, which could not be decomposed any further.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        trace, is_settled = _flatten(program)
        return trace if is_settled else _flatten(program)[0]


def _flatten(program: Any) -> tuple[Trace, bool]:
    """The trace, and whether it holds: a decomposition may fix a batch that was free before."""
    recorder, signature = _Recorder(), program.graph_signature
    tensors = program.constants  # with the buffers that the state_dict leaves out
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    inputs, owned = {}, []
    for spec, example in zip(signature.input_specs, examples, strict=True):
        if not isinstance(example, torch.Tensor):
            continue
        if spec.kind == InputKind.USER_INPUT:
            source = Call("input", {"name": spec.arg.name}, [recorder.spec(example)])
            inputs[source] = example
        else:
            if spec.kind == InputKind.PARAMETER or spec.persistent:
                source = Call("state", {"name": spec.target}, [recorder.spec(example)])
            else:
                source = Call(
                    "constant", {"tensor": tensors[spec.target]}, [recorder.spec(example)]
                )
            owned.append((replace(source, label=spec.target), source, example))
        recorder.calls.append(source)
        recorder.bind(example, _Tensor(Value(source)))
    pairs = zip(signature.output_specs, recorder.run(program.graph_module, examples), strict=True)
    results = [result for spec, result in pairs if spec.kind == OutputKind.USER_OUTPUT]
    outputs = [recorder.value(x) for x in results if isinstance(x, torch.Tensor)]
    finals = [(named, source, recorder.value(example)) for named, source, example in owned]
    writes = [(named, final) for named, source, final in finals if final.call is not source]

    needed = {value.call for value in (*outputs, *(final for _, final in writes))}
    for call in reversed(recorder.calls):
        if call in needed:
            needed.update(value.call for value in call.inputs)
    calls, guards = [call for call in recorder.calls if call in needed], _guards(examples, inputs)
    is_settled = all(recorder.spec(x) == source.results[0] for source, x in inputs.items())
    return Trace(calls, list(inputs), outputs, writes, list(guards)), is_settled


def _guards(examples: Sequence[Any], inputs: Iterable[Call]) -> Iterator[Any]:
    batches = {size for call in inputs for size in call.results[0].shape[:1]}
    environment = next(x for x in examples if isinstance(x, FakeTensor)).fake_mode.shape_env
    for guard in environment.guards:
        condition = environment.replace(guard.expr)
        if condition.free_symbols and condition.free_symbols <= batches:
            yield condition


class _Recorder(TorchDispatchMode):
    """Follows ops on PyTorch's example tensors. As a mode, it sees those of a decomposition."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.tensors: dict[int, tuple[Any, _Tensor]] = {}  # by id, with what keeps that id alive
        self.numbers: dict[Any, Any] = {}  # the symbols that stand for `item()` of a constant
        self.tracks_gradients = True
        self.label, self.module = "", ("", "")

    def run(self, module: Any, examples: Sequence[Any]) -> Any:
        """Records a graph's ops, and returns the examples of its results."""
        known = dict(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True))
        for node in module.graph.nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                known[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                self.module = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
                self.label = getattr(node.target, "_overloadpacket", node.target).__name__
                known[node] = self._run_node(node.target, args, kwargs, node.meta.get("val"))

    def _run_node(self, target: Any, args: Any, kwargs: Any, example: Any) -> Any:
        if target is operator.getitem:
            return args[0][args[1]]
        if target is torch.ops.higher_order.wrap_with_autocast:
            return self.run(args[4], args[5:])
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            outer, self.tracks_gradients = self.tracks_gradients, args[0]
            results = self.run(args[1], args[2:])
            self.tracks_gradients = outer
            return results
        if isinstance(target, torch._ops.OpOverload):
            return self.record(target, args, kwargs, example)
        self._bind_new(example, self._add(self.label, {}, example))  # a size, or unsupported
        return example

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        example = func(*args, **(kwargs or {}))
        is_query = not any(map(torch.is_tensor, pytree.tree_leaves(example)))
        return example if is_query else self.record(func, args, kwargs or {}, example)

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
        tensors = [x for x in pytree.tree_leaves(given) if isinstance(x, torch.Tensor)]
        if example is None or (tensors and isinstance(example, _SYMBOLIC) and name != "item"):
            return example  # a check, or a size

        arguments = self._arguments({k: v for k, v in given.items() if not is_out or k != "out"})
        name = next((n for n in (f"{name}.{op._overloadname}", name) if n in RULES), name)
        if (call := self._folded(op, given, targets, example)) is None:
            function = decomposition_of(op, name, given, bool(targets))
            if (
                function
                and (found := self._decomposed(function, args, kwargs, example)) is not None
            ):
                return found
            call = self._add(name if len(targets) < 2 else "", arguments, example, op)
        if len(targets) == 1 and isinstance(target := given[targets[0]], torch.Tensor):
            self._write(self.tensors[id(target)][1], Value(call), self.tracks_gradients)
            return target
        aliased = tensors[0] if tensors and isinstance(tensors[0], FakeTensor) else None
        self._bind_new(example, call, aliased, (name, arguments, op))
        return example

    def _decomposed(self, function: Any, args: Any, kwargs: Any, example: Any) -> Any:
        fakes = [x for x in pytree.tree_leaves(example) if isinstance(x, FakeTensor)]
        if not fakes:
            return None
        try:
            with fakes[0].fake_mode, enable_python_dispatcher(), torch.no_grad(), self:
                result = function(*args, **kwargs)
        except Exception:  # the op is then reported as one that we lack
            return None
        if result is NotImplemented:
            return None
        # Inside another decomposition, it is the example that later ops will be given.
        for old, new in zip(pytree.tree_leaves(example), pytree.tree_leaves(result), strict=False):
            if isinstance(old, torch.Tensor) and id(new) in self.tensors:
                self.bind(old, self.tensors[id(new)][1])
        return example

    def _folded(self, op: Any, given: Any, targets: list[str], example: Any) -> Call | None:
        """An op on constants is left to PyTorch, whether or not we have it."""
        arguments = self._arguments(given)
        for leaf in pytree.tree_leaves(arguments):
            if isinstance(leaf, sympy.Basic) or (
                isinstance(leaf, Value) and leaf.call.op != "constant"
            ):
                return None
        if torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten":
            return None
        with _disable_current_modes(), torch.no_grad():
            real = pytree.tree_map_only(Value, _constant, arguments)
            real.update({name: real[name].clone() for name in targets})
            result = op(**real)
            if "empty" in op.__name__:
                result.zero_()
        if isinstance(example, _SYMBOLIC):
            self.numbers[example.node.expr] = result
        return self._add("constant", {"tensor": result}, example)

    def _add(self, name: str, arguments: dict[str, Any], example: Any, op: Any = None) -> Call:
        results = [self.spec(x) for x in pytree.tree_leaves(example) if isinstance(x, torch.Tensor)]
        self.calls.append(Call(name, arguments, results, op, self.label, self.module))
        return self.calls[-1]

    def _bind_new(self, example: Any, call: Call, first: Any = None, how: Any = ()) -> None:
        results = [x for x in pytree.tree_leaves(example) if isinstance(x, torch.Tensor)]
        base = self.tensors.get(id(first), (None, None))[1]
        for index, result in enumerate(results):
            tensor = _Tensor(Value(call, index))
            if base and result.untyped_storage()._cdata == first.untyped_storage()._cdata:
                name, arguments, op = how
                if name in _MAYBE_SAME:
                    self.bind(result, base)
                    continue
                tensor.base, tensor.seen = base, self._read(base)
                tensor.view = Value(replace(call, op=name, arguments=arguments, overload=op), index)
            if not self.tracks_gradients and call.op != "constant":
                detached = self._pure("detach", {"self": tensor.value}, tensor.value.spec)
                tensor = _Tensor(detached, tensor, tensor.value)
            self.bind(result, tensor)

    def bind(self, example: Any, tensor: _Tensor) -> None:
        """Lets an example stand for this tensor."""
        self.tensors[id(example)] = example, tensor

    def value(self, example: Any) -> Value:
        """What the tensor holds by now."""
        if id(example) not in self.tensors:  # a literal of a decomposition
            return Value(self._add("constant", {"tensor": example}, example))
        return self._read(self.tensors[id(example)][1])

    def _read(self, tensor: _Tensor) -> Value:
        if tensor.base and (now := self._read(tensor.base)) != tensor.seen:
            view = tensor.view.call
            again = replace(view, arguments={**view.arguments, next(iter(view.arguments)): now})
            if view.overload and now.call.op == "constant" and not _is_free(again):
                again = replace(again, op="constant", arguments={"tensor": _viewed(again, now)})
            self.calls.append(again)
            tensor.value, tensor.seen = Value(again, tensor.view.index), now
        return tensor.value

    def _write(self, tensor: _Tensor, new: Value, tracked: bool) -> None:
        if tensor.base:
            view, old = tensor.view, self._read(tensor.base)
            if view.call.op == "detach":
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
            self._write(tensor.base, put, tracked and view.call.op != "detach")
            if tracked:  # which spares taking the part out again
                tensor.value, tensor.seen = new, self._read(tensor.base)
        elif tracked or new.call.op == "constant" == tensor.value.call.op:
            tensor.value = new
        else:
            tensor.value = self._pure("overwrite", {"new": new, "old": tensor.value}, new.spec)

    def _pure(self, name: str, arguments: dict[str, Any], result: Spec) -> Value:
        self.calls.append(Call(name, arguments, [result], None, self.label, self.module))
        return Value(self.calls[-1])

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


def _constant(value: Value) -> Any:
    return pytree.tree_leaves(value.call.arguments["tensor"])[value.index]


def _is_free(call: Call) -> bool:
    return any(isinstance(leaf, sympy.Basic) for leaf in pytree.tree_leaves(call.arguments))


def _viewed(view: Call, base: Any) -> Any:
    """What a view op gives for another constant or real tensor."""
    with _disable_current_modes():
        real = pytree.tree_map_only(
            Value, _constant, {**view.arguments, next(iter(view.arguments)): base}
        )
        return view.overload(**real)
