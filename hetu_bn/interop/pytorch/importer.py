"""Merges a module's traces for training and for inference into one graph.

A call that both traces have becomes one node. Where its inputs differ, the run's mode picks.
"""

import difflib
import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree as pytree

from hetu_bn.core.dtypes import FLOAT32, FLOATS
from hetu_bn.core.shapes import FREE
from hetu_bn.graph.builtin import input_filter
from hetu_bn.graph.node import Op
from hetu_bn.graph.origin import name_scope
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import PlaceholderOp, VariableOp
from hetu_bn.interop.model import Problems
from hetu_bn.interop.nodes import CheckOp, FunctionOp, GradientSlotOp, OwnGradient, Template
from hetu_bn.interop.pytorch.aten import RULES
from hetu_bn.interop.pytorch.aten.rules import Result
from hetu_bn.interop.pytorch.calls import (
    MODE_ARGUMENT,
    Spec,
    Trace,
    TracedCall,
    TracedTensor,
    UserGradient,
    ancestors,
)
from hetu_bn.interop.pytorch.lowering import lower
from hetu_bn.interop.pytorch.model import ModuleState, TorchModel, as_array, numpy_type
from hetu_bn.interop.pytorch.outputs import Outputs
from hetu_bn.interop.pytorch.symbols import as_size
from hetu_bn.interop.pytorch.tracing import ExportedModule
from hetu_bn.ops.base import modes
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.base.basic import ConstantOp, stop_gradient_op
from hetu_bn.ops.base.structure import IdentityOp
from hetu_bn.ops.base.writes import KeepUpdatesOp, LatestOp, WriteInModeOp
from hetu_bn.ops.norm.batch_norm.running import batch_counter
from hetu_bn.ops.shape.functions import as_type, sizes_of
from hetu_bn.ops.shape.sized import InputOp


def _pairs(
    training: Trace, inference: Trace
) -> Iterator[tuple[TracedCall | None, TracedCall | None]]:
    """The calls of both, in an order that suits both, and side by side where they are alike."""
    ours, theirs = training.calls, inference.calls
    a, b = ([call.signature() for call in calls] for calls in (ours, theirs))
    for tag, *ends in difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        left, right = ours[ends[0] : ends[1]], theirs[ends[2] : ends[3]]
        if tag == "equal":
            yield from zip(left, right, strict=True)
        else:
            yield from ((call, None) for call in left)
            yield from ((None, call) for call in right)


class Import:
    """Makes the nodes for both traces. Unless there are `problems`, `model` then gives the result.

    Attributes:
        troubled: The free sizes of the calls that could not be converted.
    """

    def __init__(
        self, module: Any, program: ExportedModule, traces: Sequence[Trace], frozen: bool
    ) -> None:
        self.traces, self.frozen, self.trained = traces, frozen, program.trained
        self.state = ModuleState(module, program.trained, _optional(traces))
        self.problems = Problems(most_places=4)
        self.troubled: set[Any] = set()
        self.results: dict[TracedCall, Sequence[Op]] = {}
        self.in_one_mode: set[TracedCall] = set()
        backwards = [each for trace in traces for each in trace.backwards]
        calls = [call for trace in traces for call in trace.calls]
        calls += [call for each in backwards for call in each.calls]
        # A gradient by one of these is asked for, so each needs a node that is its own.
        self.marked = {value for trace in traces for _, value in trace.outputs}
        self.marked.update(each.owner for each in backwards if each.is_hook)
        self.read = self.marked | {value for call in calls for value in call.inputs}
        self.read.update(value for trace in traces for _, value in trace.writes)
        self.read.update(value for each in backwards for value in each.results if value)
        self.forward_pass: dict[Op, Op] = {}
        self.functions: dict[TracedCall, OwnGradient] = {}
        self.branch, self.enter = functools.cache(modes.branch), functools.cache(_enter)
        self.norms = {
            self.state.nodes[name]: layer
            for path, layer in module.named_modules()
            if isinstance(layer, _BatchNorm)
            and (name := f"{path}.running_mean".removeprefix(".")) in self.state.nodes
        }
        self.inputs = {
            call.arguments["name"]: _slot(InputOp, call.arguments["name"], call.results[0])
            for call in traces[0].inputs
        }
        slots = list(self.inputs.values())
        self.symbols = {
            s: sizes_of(slots[i])[axis] for s, (i, axis) in program.sizes.places.items()
        }
        self.outputs = Outputs(slots, self.symbols)
        # These come first, so that a run reports them, and not some op that they lead astray.
        for training, trace in zip((True, False), traces, strict=True):
            for guard in trace.guards:
                with self.problems.noting("a condition on sizes", "in the module"):
                    self.outputs.add_guard(guard, training)
                if self.problems and not self.troubled:
                    self.troubled |= guard.condition.free_symbols
        written = (target.arguments.get("name") for t in traces for target, _ in t.writes)
        self.latest = {name: LatestOp(self.state.nodes[name]) for name in written if name}
        for pair in _pairs(*traces):
            self._convert(*pair)
        for training, trace in zip((True, False), traces, strict=True):
            self._add_effects(trace, training)
            self._require_fresh_statistics(trace)

    def model(self, refusal: str) -> TorchModel:
        """`refusal` says why a training run is to fail, if it is."""
        named = [[(name, self._node(x)) for name, x in trace.outputs] for trace in self.traces]
        outputs = self.outputs.build(named[0], named[1], self.branch, refusal)
        self.forward_pass.update((node, node) for node in topo_sort(outputs))
        for training, trace in zip((True, False), self.traces, strict=True):
            self._add_backwards(trace.backwards, training)
        nodes = {**self.inputs, **self.state.nodes}
        nodes |= {node.name: node for node in outputs if node.name not in nodes}
        return TorchModel(list(self.inputs.values()), outputs, nodes, self.state.views)

    def _node(self, value: TracedTensor) -> Op:
        return self.results[value.call][value.index]

    def _convert(self, training: TracedCall | None, inference: TracedCall | None) -> None:
        """One call, as either mode or both have it."""
        calls = [call for call in (training, inference) if call]
        call, mode = calls[0], None if calls[1:] else bool(training)
        results: Sequence[Op] | None = None
        with self.problems.noting(f"aten.{call.label}", call.place), ExitStack() as scopes:
            for name in filter(None, call.module[0].split(".")):
                scopes.enter_context(name_scope(name))
            if call.sets_precision:  # which `ht.autocast` must then leave alone
                scopes.callback(input_filter.reset, input_filter.set(None))
            found = self._results(call, calls[-1], mode)
            lacking = [TracedTensor(c, i) for c in calls for i in range(len(found), len(c.results))]
            require(self.read.isdisjoint(lacking), "only its first result is supported")
            results = [
                node
                if call.op in ("input", "state")
                or not self.marked & {TracedTensor(c, i) for c in calls}
                else IdentityOp(node)
                for i, node in enumerate(found)
            ]
        if results is None:
            results = []
            self.troubled |= call.symbols()
        # Stand-ins for what is missing, so that later ops can be judged too.
        missing = [_slot(PlaceholderOp, "", spec) for spec in call.results[len(results) :]]
        self.results.update(dict.fromkeys(calls, [*results, *missing]))
        if mode is not None and call.op not in ("input", "state"):
            self.in_one_mode.add(call)

    def _results(self, call: TracedCall, twin: TracedCall, mode: bool | None) -> Sequence[Op]:
        """`twin` is the same call in inference, unless only one `mode` has it."""
        if call.op == "input":
            return [self.inputs[call.arguments["name"]]]
        if call.op == "state":
            return [self._state(call.arguments["name"])]
        if call.op == "constant":
            return [ConstantOp(value=as_array(x)) for x in pytree.tree_leaves(call.arguments)]
        if call.op == "gradient":
            return [_slot(GradientSlotOp, "gradient", call.results[0])]
        require(call.op in RULES or call.op in ("put", "function", "check"), "unsupported op")

        def plain(leaf: Any, other: Any) -> Any:
            if not isinstance(leaf, TracedTensor):
                return as_size(leaf, self.symbols)
            node = self._node(leaf)
            if mode is None:
                node = self.branch(node, self._node(other))
            elif leaf.call not in self.in_one_mode:
                node = self.enter(node, mode)
            return as_type(node, numpy_type(leaf.spec.dtype)) if call.sets_precision else node

        arguments = pytree.tree_map(plain, call.arguments, twin.arguments)
        if call.op == "function":
            own = self.functions[call] = self.functions[twin] = OwnGradient(self.forward_pass)
            return FunctionOp.results(arguments["values"], len(call.results), own)
        if call.op == "check":
            problem = f"a test found NaN or infinity ({arguments['place']}), and the trace lacks"
            problem += " the branch that the module takes then"
            return [CheckOp(arguments["self"], truth=arguments["truth"], problem=problem)]
        if (flag := MODE_ARGUMENT.get(call.op)) and twin.arguments[flag] != call.arguments[flag]:
            require(call.arguments[flag], "it trains in inference, and only then")
            arguments[flag] = None
        if "adaptive_avg_pool" in call.op:  # PyTorch writes the axis's own size for a None
            own = call.arguments["self"].spec.shape[-len(sizes := call.arguments["output_size"]) :]
            rows = zip(arguments["output_size"], sizes, own, strict=True)
            arguments["output_size"] = [None if new == old else size for size, new, old in rows]
        if call.op == "batch_norm":
            self._set_batch_norm(arguments)
        wanted = [
            Result([as_size(size, self.symbols) for size in spec.shape], numpy_type(spec.dtype))
            for spec in call.results
        ]
        return lower(call, arguments, wanted)

    def _state(self, name: str) -> Op:
        node = self.latest.get(name, self.state.nodes[name])
        is_frozen_alias = self.state.owners[name].trainable and name not in self.trained
        return stop_gradient_op(node) if is_frozen_alias else node

    def _set_batch_norm(self, arguments: dict[str, Any]) -> None:
        mean, options = arguments["running_mean"], {}
        if self.frozen:
            arguments["training"] = False
        if (layer := self.norms.get(mean)) is not None:
            options = {
                "sync": isinstance(layer, torch.nn.SyncBatchNorm),
                "name": mean.name.rpartition(".")[0] or None,
            }
            if layer.momentum is None:
                arguments["momentum"] = None
                for statistic in mean, arguments["running_var"]:
                    batch_counter(statistic, statistic, 0, int(layer.num_batches_tracked))
        arguments["options"] = options

    def _add_effects(self, trace: Trace, training: bool) -> None:
        layers: dict[str, list[Op]] = {}  # each batch norm's nodes, by the name of its counter
        for call in trace.effects:
            node = self._node(TracedTensor(call))
            if call.op == "check":
                self.outputs.add_effect(node)
            elif not self.frozen:
                self.outputs.add_effect(KeepUpdatesOp(node, training=training))
                mean = call.arguments["running_mean"].call.arguments.get("name", "")
                counter = mean.removesuffix("running_mean") + "num_batches_tracked"
                layers.setdefault(counter, []).append(node)
        for target, value in trace.writes:
            name = target.arguments.get("name", target.label)
            with self.problems.noting(repr(name), "in the module"):
                require(target.op == "state", "it is updated, so it must be in the state_dict")
                require(
                    name not in self.state.shared, "it is updated, and another shares its memory"
                )
                if not (self.frozen and name.endswith("num_batches_tracked")):
                    variable = self.state.nodes[name]
                    new = as_type(self._node(value), variable.dtype)
                    write = WriteInModeOp(variable, new, training=training)
                    self.outputs.add_effect(write, *layers.get(name, ()))

    def _add_backwards(self, backwards: Sequence[UserGradient], training: bool) -> None:
        # In the order in which they were traced: one may read what an earlier one has kept.
        traced = sorted(backwards, key=lambda each: each.position)
        templates = {each: self._template(each, training) for each in traced}
        for each in backwards:
            owner = each.owner.call
            node = self._node(each.owner)
            if owner.op == "state":
                node = self.state.nodes[owner.arguments["name"]]
            if each.is_hook:
                own = vars(node).setdefault("gradient_hook", OwnGradient(self.forward_pass))
            else:
                own = self.functions[owner]
            (own.training if training else own.inference).append(templates[each])

    def _template(self, backward: UserGradient, training: bool) -> Template:
        failure = f"there is no gradient through {backward.place}"
        if backward.problem:
            return Template((), (), f"{failure}: {backward.problem}")
        self.problems = Problems(most_places=1)  # these stop only a backward pass
        for call in backward.calls:
            self._convert(*((call, None) if training else (None, call)))
        if self.problems:
            return Template((), (), f"{failure}:{self.problems}")
        results = [None if value is None else self._node(value) for value in backward.results]
        if backward.is_final:
            problem = f"{backward.place} is `once_differentiable`"
            results = [
                x if x is None else modes.RefuseGradientOp(x, problem=problem) for x in results
            ]
        return Template([self._node(TracedTensor(call)) for call in backward.grads], results)

    def _require_fresh_statistics(self, trace: Trace) -> None:
        """Our running statistics move at the end of a run, and PyTorch's at once."""
        moved: set[Any] = set()
        for call in trace.calls:
            if call.op == "batch_norm" and call.arguments["training"] and not self.frozen:
                statistics = filter(None, map(call.arguments.get, ("running_mean", "running_var")))
                moved.update(value for value in statistics if value.call.op == "state")
            elif stale := moved.intersection(call.inputs):
                with self.problems.noting(repr(stale.pop().call.arguments["name"]), call.place):
                    raise ValueError("it is read after batch norm has updated it")


def _optional(traces: Sequence[Trace]) -> set[str]:
    """The state that some output takes along only to move running statistics.

    A checkpoint may lack it, as one does that was saved without those layers.
    """
    moving = ancestors(TracedTensor(call) for trace in traces for call in trace.effects)
    by_output = [ancestors([value]) for _, value in traces[0].outputs]
    return {
        call.arguments["name"]
        for call in traces[0].calls
        if call.op == "state" and call in moving and not all(call in each for each in by_output)
    }


def _enter(node: Op, training: bool) -> Op:
    is_fixed = isinstance(node, ConstantOp) or (isinstance(node, VariableOp) and not node.trainable)
    if is_fixed or node.dtype not in FLOATS:
        return node
    return modes.EnterBranchOp(node, training=training)


def _slot(kind: type[PlaceholderOp], name: str, spec: Spec) -> Op:
    """A slot without a name only stands in for what could not be converted."""
    shape = tuple(size if isinstance(size, int) else FREE for size in spec.shape)
    dtype = FLOAT32 if spec.dtype.is_complex and not name else numpy_type(spec.dtype)
    return kind(name=name, element_type=dtype, declared_shape=shape)
