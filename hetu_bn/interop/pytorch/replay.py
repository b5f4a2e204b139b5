"""Goes through an exported program and its notes, and gives the `Trace` that they amount to."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from hetu_bn.interop.pytorch.calls import Trace, TracedCall, TracedTensor, UserGradient, ancestors
from hetu_bn.interop.pytorch.notes import NOTE
from hetu_bn.interop.pytorch.recorder import Recorder, Tensor
from hetu_bn.interop.pytorch.tracing import ROOT, ExportedModule


def replay(program: ExportedModule, trained: Collection[str]) -> Trace:
    """The calls of one mode. `trained` names the parameters that take gradients in training."""
    # oneDNN's LSTM is one op, which could not be decomposed any further.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        return Replay(program, trained).trace()


class Replay(Recorder):
    """A note of some kind is read by the method `_on_<kind>`, which gets its tensors."""

    def __init__(self, program: ExportedModule, trained: Collection[str]) -> None:
        super().__init__(program.sizes.renamed())
        self.program, self.trained = program, trained
        self.note = 0  # the index of the one that is being read
        self.notes_read = 0
        self.inputs: dict[TracedCall, Any] = {}  # each with its example
        self.constants: list[tuple[TracedCall, Any]] = []
        self.state: dict[str, Tensor] = {}
        self.starts: dict[str, TracedCall] = {}
        self.backwards: dict[int, UserGradient] = {}  # by the note that announced each
        # The backward that is being read, where its calls begin, and the state at that point.
        self.backward: tuple[UserGradient, int, list[TracedTensor]]
        self.result: Trace | None = None
        self.first_pass: set[TracedCall] = set()
        self.repeats: list[list[TracedTensor]] = []  # outputs and state, after each later pass

    def trace(self) -> Trace:
        """Reads the whole program."""
        exported = self.program.exported
        examples = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
        for spec, example in zip(exported.graph_signature.input_specs, examples, strict=True):
            if not isinstance(example, torch.Tensor):
                continue
            if spec.kind == InputKind.USER_INPUT:
                call = self.add("input", {"name": spec.arg.name}, example)
                self.inputs[call] = example
            elif spec.kind == InputKind.PARAMETER or spec.persistent:
                continue  # the first note names these
            else:
                self.label = spec.target.removeprefix(f"{ROOT}.")
                call = self.add("constant", {"tensor": exported.constants[spec.target]}, example)
                self.constants.append((call, example))
            self.bind(example, Tensor(TracedTensor(call)))
        self._run(exported.graph_module, examples)
        assert self.result and self.notes_read == len(self.program.notes.entries)
        if self.repeats:
            self._require_same(*self.repeats)
        return self._pruned(self.result)

    def _pruned(self, trace: Trace) -> Trace:
        roots = [value for _, value in (*trace.outputs, *trace.writes)]
        needed = ancestors([*roots, *map(TracedTensor, trace.effects)])
        backwards, pending = [], list(self.backwards.values())
        while found := [each for each in pending if each.owner.call in needed]:
            backwards += found
            pending = [each for each in pending if each.owner.call not in needed]
            needed |= ancestors(filter(None, (x for each in found for x in each.results)))
            needed.update(grad for each in found for grad in each.grads)
        for each in self.backwards.values():
            each.calls = [call for call in each.calls if call in needed]
        trace.calls = [call for call in trace.calls if call in needed]
        trace.backwards = [each for each in self.backwards.values() if each in backwards]
        trace.guards = self.program.sizes.guards()
        return trace

    def _run(self, module: Any, examples: Sequence[Any]) -> Any:
        """Records a graph's ops, and returns the examples of its results."""
        known = dict(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True))
        for node in module.graph.nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                known[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
                path = path.removeprefix(ROOT).removeprefix(".")
                self.module = path, kind if path else ""
                self.label = getattr(node.target, "_overloadpacket", node.target).__name__
                known[node] = self._run_node(node.target, args, kwargs, node.meta.get("val"))

    def _run_node(self, target: Any, args: Any, kwargs: Any, example: Any) -> Any:
        if target is operator.getitem:
            return args[0][args[1]]
        if target is NOTE:
            tensors, self.note = args
            self.notes_read += 1
            kind, details = self.program.notes.entries[self.note]
            return getattr(self, f"_on_{kind}")(tensors, **details)
        if target is torch.ops.higher_order.wrap_with_autocast:
            outer, self.autocast = self.autocast, args[:3]
            results = self._run(args[4], args[5:])
            self.autocast = outer
            return results
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:  # within one of its ops
            outer_flag, self.tracks_gradients = self.tracks_gradients, args[0]
            results = self._run(args[1], args[2:])
            self.tracks_gradients = outer_flag
            return results
        if isinstance(target, torch._ops.OpOverload):
            return self.record(target, args, kwargs, example)
        self.bind_new(example, self.add(self.label, {}, example))  # a size, or unsupported
        return example

    def _on_start(self, state: Sequence[Any], names: Sequence[str], flags: Sequence[bool]) -> None:
        """A forward pass begins. A later one starts from the same values, under new calls."""
        if self.result:
            self.first_pass = self.first_pass or set(self.calls)
            for call, example in self.inputs.items():
                self.bind_new(example, self.add("input", call.arguments, example))
        for name, example, flag in zip(names, state, flags, strict=True):
            self.starts[name] = self.add("state", {"name": name}, example)
            self.bind(example, tensor := Tensor(TracedTensor(self.starts[name])))
            self.state[name] = tensor
            self._on_requires_grad([example], name, flag)

    def _on_finish(self, tensors: Sequence[Any], names: Sequence[str]) -> None:
        """A forward pass has ended. The tensors are its outputs, with these names, and state."""
        values = [self.value(x) for x in tensors[: len(names)]]
        for x in tensors[len(names) :]:  # without the `detach` that stands for a frozen parameter
            value = self.value(x)
            values.append(value.call.inputs[0] if value.call.op == "detach" else value)
        if self.result:
            self.repeats.append(values)
            return
        starts = [*self.starts.values(), *(call for call, _ in self.constants)]
        ends = [*values[len(names) :], *(self.value(x) for _, x in self.constants)]
        writes = [(a, b) for a, b in zip(starts, ends, strict=True) if b.call is not a]
        effects = [call for call in self.calls if call.op == "check" or call.moves_statistics]
        outputs = list(zip(names, values, strict=False))
        self.result = Trace([*self.calls], [*self.inputs], outputs, writes, effects, (), ())

    def _require_same(self, again: Sequence[TracedTensor], afresh: Sequence[TracedTensor]) -> None:
        """What the module has kept in Python from its first pass must not change its second."""
        kinds: dict[Any, int] = {}
        numbers: dict[TracedCall, int] = {}  # the same for calls that compute the same
        for call in self.calls:
            key = call.signature(), tuple((numbers[x.call], x.index) for x in call.inputs)
            numbers[call] = kinds.setdefault(key, len(kinds))
        first, second = ([(numbers[x.call], x.index) for x in xs] for xs in (afresh, again))
        kept = ancestors(again) & self.first_pass
        if first != second or any(map(self._varies, kept)):
            raise self.program.refusal(
                "it computes something else when it is called again, "
                f"because of {self.program.kept}; keep state in buffers, and use torch.rand"
            )

    def _varies(self, call: TracedCall) -> bool:
        """Whether a result that was kept from one run would be out of date in the next."""
        if call.op == "state":
            return self.program.training and call.arguments["name"] in self.trained
        is_random = call.overload and torch.Tag.nondeterministic_seeded in call.overload.tags
        return call.op == "input" or bool(is_random)

    def _on_grad_mode(self, _: Sequence[Any], tracks: bool) -> None:
        self.tracks_gradients = tracks

    def _on_requires_grad(self, tensors: Sequence[Any], name: str, flag: bool) -> None:
        if name in self.trained:
            self.bind(tensors[0], self.state[name] if flag else self.detached(self.state[name]))

    def _on_data(self, tensors: Sequence[Any], name: str | None) -> None:
        self.set_data(*tensors)
        if name:
            self.state[name] = self.tensor(tensors[0])

    def _on_check(self, tensors: Sequence[Any], truth: bool, place: str) -> None:
        self.add("check", {"self": self.value(tensors[0]), "truth": truth, "place": place}, tensors)

    def _on_hook(self, tensors: Sequence[Any], place: str) -> None:
        self.backwards[self.note] = UserGradient(self.value(tensors[0]), True, place)

    def _on_parameter_hook(self, _: Sequence[Any], name: str, place: str) -> None:
        self.backwards[self.note] = UserGradient(TracedTensor(self.starts[name]), True, place)

    def _on_function(self, tensors: Sequence[Any], outputs: int, place: str) -> None:
        values = [self.value(x) for x in tensors]
        call = self.add("function", {"values": values}, tensors[:outputs])
        for index, example in enumerate(tensors[:outputs]):
            self.bind(example, Tensor(TracedTensor(call, index)))
        self.backwards[self.note] = UserGradient(TracedTensor(call), False, place)

    def _on_backward(self, grads: Sequence[Any], owner: int, is_final: bool) -> None:
        backward = self.backwards[owner]
        self.backward = backward, len(self.calls), self._state_now()
        backward.position, backward.is_final = self.note, is_final
        for example in grads:
            backward.grads.append(self.add("gradient", {}, example))
            self.bind(example, Tensor(TracedTensor(backward.grads[-1])))

    def _on_backward_end(self, tensors: Sequence[Any], present: list[bool], problem: str) -> None:
        backward, start, state = self.backward
        found = iter([self.value(x) for x in tensors])
        backward.results = [next(found) if is_there else None for is_there in present]
        is_pure = state == self._state_now()
        backward.problem = problem or ("" if is_pure else "it writes to the module's own tensors")
        backward.calls = self.calls[start:]

    def _state_now(self) -> list[TracedTensor]:
        return [self.read(tensor) for tensor in self.state.values()]
