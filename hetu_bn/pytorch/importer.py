"""Merges a module's traces for training and for inference into one graph.

A call that both traces have becomes one node. Where its inputs differ, the run's mode picks.
"""

import difflib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import sympy
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree as pytree

from hetu_bn.convert.model import Problems, require
from hetu_bn.convert.shapes import sizes_of
from hetu_bn.dtypes import FLOAT32, FLOATS
from hetu_bn.errors import UnsupportedError
from hetu_bn.graph.node import Op
from hetu_bn.graph.origin import name_scope
from hetu_bn.graph.variables import VariableOp, placeholder_op
from hetu_bn.ops.arguments import bad_argument
from hetu_bn.ops.basic import ConstantOp
from hetu_bn.ops.batch_norm.running import batch_counter
from hetu_bn.ops.modes import BranchOp, EnterBranchOp, RefuseTrainingOp, WithWritesOp, WriteInModeOp
from hetu_bn.ops.sized import AssumeOp
from hetu_bn.pytorch.aten import RULES
from hetu_bn.pytorch.aten.rules import Result
from hetu_bn.pytorch.calls import Call, Spec, Trace, Value
from hetu_bn.pytorch.lowering import lower
from hetu_bn.pytorch.model import TorchModel, as_array, numpy_type, require_module, variables_of
from hetu_bn.pytorch.symbols import as_size
from hetu_bn.pytorch.tracing import trace_modes

# For these ops, the argument that is `self.training` as a rule.
_MODE = {"batch_norm": "training", "dropout": "train", "feature_dropout": "train"}


def convert(module: Any, example_inputs: Any, freeze_batch_norm: bool) -> TorchModel:
    """What `from_torch` does."""
    require_module(module)
    if isinstance(example_inputs, torch.Tensor):
        example_inputs = (example_inputs,)
    is_sequence = isinstance(example_inputs, tuple | list)
    if not is_sequence or not any(map(torch.is_tensor, pytree.tree_leaves(example_inputs))):
        raise bad_argument("example_inputs", "a tuple of tensors", type(example_inputs), True)
    variables = variables_of(module)
    traces = trace_modes(module, tuple(example_inputs), freeze_batch_norm)
    model = _Import(module, variables, traces, freeze_batch_norm).build()
    if (shape := model.inputs[0].shape) and shape[0] is not None:
        problem = f"PyTorch's trace of this module takes only batches of {shape[0]}"
        warnings.warn(problem, stacklevel=3)
    if traces[0].refusal:
        warnings.warn(f"only inference will run, since {traces[0].refusal}", stacklevel=3)
    return model


def _pairs(training: Trace, inference: Trace) -> Iterator[tuple[Call | None, Call | None]]:
    """The calls of both, in an order that suits both, and side by side where they are alike."""
    ours, theirs = training.calls, inference.calls
    a, b = ([_signature(call) for call in calls] for calls in (ours, theirs))
    for tag, *ends in difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        left, right = ours[ends[0] : ends[1]], theirs[ends[2] : ends[3]]
        if tag == "equal":
            yield from zip(left, right, strict=True)
        else:
            yield from ((call, None) for call in left)
            yield from ((None, call) for call in right)


def _signature(call: Call) -> tuple[Any, ...]:
    def key(leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return leaf.call.arguments["name"] if leaf.call.op == "state" else leaf.spec
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes()
        return repr(leaf)

    settings = {name: x for name, x in call.arguments.items() if name != _MODE.get(call.op)}
    leaves, structure = pytree.tree_flatten(settings)
    return call.op, call.module, tuple(call.results), structure, tuple(map(key, leaves))


class _Import:
    def __init__(
        self,
        module: Any,
        variables: Mapping[str, VariableOp],
        traces: Sequence[Trace],
        frozen: bool,
    ) -> None:
        self.variables, self.traces, self.frozen = variables, traces, frozen
        self.problems = Problems(most_places=4)
        self.results: dict[Call, Sequence[Op]] = {}
        self.in_one_mode: set[Call] = set()
        self.read = {value for trace in traces for call in trace.calls for value in call.inputs}
        self.read.update(value for trace in traces for value in trace.outputs)
        self.symbols: dict[Any, Any] = {}
        self.inputs: dict[str, Op] = {}
        self.branch = functools.cache(_branch)
        self.enter = functools.cache(_enter)
        self.norms = {
            variables[name]: layer
            for path, layer in module.named_modules()
            if isinstance(layer, _BatchNorm)
            and (name := f"{path}.running_mean".removeprefix(".")) in variables
        }

    def build(self) -> TorchModel:
        training, inference = self.traces
        for twins in zip(training.inputs, inference.inputs, strict=True):
            self._input(*twins)
        for pair in _pairs(training, inference):
            self._convert(*pair)
        writes = [write for trace in self.traces for write in self._writes(trace)]
        for trace in self.traces:
            self._require_fresh_statistics(trace)
        if self.problems:
            raise UnsupportedError(f"the module cannot be converted:{self.problems}")

        outputs = []
        for index in range(max(len(training.outputs), len(inference.outputs))):
            # An output that one mode lacks, such as an auxiliary head, is computed as in the other.
            own = [self._node(t.outputs[index]) for t in self.traces if index < len(t.outputs)]
            result = self.branch(own[0], own[-1])
            outputs.append(WithWritesOp.of(self._guarded(result), writes, name=f"output_{index}"))
        return TorchModel(list(self.inputs.values()), outputs, {**self.inputs, **self.variables})

    def _input(self, *calls: Call) -> None:
        name, specs = calls[0].arguments["name"], [call.results[0] for call in calls]
        self.inputs[name] = node = _slot(name, min(specs, key=lambda spec: _is_free(spec.shape)))
        for spec in specs:
            if _is_free(spec.shape) and spec.shape[0].is_Symbol:
                self.symbols.setdefault(spec.shape[0], sizes_of(node)[0])

    def _guarded(self, result: Op) -> Op:
        """A trace holds only for the batch sizes for which the module takes the same path."""
        for training, trace in zip((True, False), self.traces, strict=True):
            for guard in dict.fromkeys(trace.guards):
                condition = guard.xreplace(dict.fromkeys(self.symbols, sympy.Symbol("batch")))
                problem = f"the module was traced for {condition}, and may act otherwise if not"
                size = as_size(guard, self.symbols)
                result = AssumeOp.of([size], result, problem=problem, training=training)
        if refusal := self.traces[0].refusal:
            result = RefuseTrainingOp(result, problem=refusal)
        return result

    def _node(self, value: Value) -> Op:
        return self.results[value.call][value.index]

    def _convert(self, training: Call | None, inference: Call | None) -> None:
        """One call, as either mode or both have it."""
        calls = [call for call in (training, inference) if call]
        call, mode = calls[0], None if calls[1:] else bool(training)
        path, kind = call.module
        place = f"in {path!r}, a {kind.rpartition('.')[2]}" if path else "in the top module"
        results: Sequence[Op] = []
        with self.problems.noting(f"aten.{call.label}", place), ExitStack() as scopes:
            for name in filter(None, path.split(".")):
                scopes.enter_context(name_scope(name))
            results = self._results(call, calls[-1], mode)
            lacking = [Value(c, i) for c in calls for i in range(len(results), len(c.results))]
            require(self.read.isdisjoint(lacking), "only its first result is supported")
        # Stand-ins for what is missing, so that later ops can be judged too.
        results = [*results, *(_slot("stand_in", spec) for spec in call.results[len(results) :])]
        self.results.update(dict.fromkeys(calls, results))
        if mode is not None and call.op not in ("input", "state"):
            self.in_one_mode.add(call)

    def _results(self, call: Call, twin: Call, mode: bool | None) -> Sequence[Op]:
        """`twin` is the same call in inference, unless only one `mode` has it."""
        if call.op in ("input", "state"):
            return [(self.inputs if call.op == "input" else self.variables)[call.arguments["name"]]]
        if call.op == "constant":
            return [ConstantOp(value=as_array(x)) for x in pytree.tree_leaves(call.arguments)]
        require(call.op in RULES or call.op == "put", "unsupported op")

        def plain(leaf: Any, other: Any) -> Any:
            if not isinstance(leaf, Value):
                return as_size(leaf, self.symbols)
            node = self._node(leaf)
            if mode is None:
                return self.branch(node, self._node(other))
            return node if leaf.call in self.in_one_mode else self.enter(node, mode)

        arguments = pytree.tree_map(plain, call.arguments, twin.arguments)
        if (flag := _MODE.get(call.op)) and twin.arguments[flag] != call.arguments[flag]:
            require(call.arguments[flag], "it trains in inference, and only then")
            arguments[flag] = None
        if call.op == "batch_norm":
            self._set_batch_norm(arguments)
        wanted = [
            Result([as_size(size, self.symbols) for size in spec.shape], numpy_type(spec.dtype))
            for spec in call.results
        ]
        return lower(call, arguments, wanted)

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
                    batch_counter(statistic, arguments["input"], 1, int(layer.num_batches_tracked))
        arguments["options"] = options

    def _writes(self, trace: Trace) -> Iterator[Op]:
        for target, value in trace.writes:
            with self.problems.noting(repr(target.label), "in the module"):
                require(target.op == "state", "it is updated, so it must be in the state_dict")
                variable = self.variables[target.label]
                is_counter = target.label.endswith("num_batches_tracked")
                if not (self.frozen and is_counter):
                    training = trace is self.traces[0]
                    yield WriteInModeOp(variable, self._node(value), training=training)

    def _require_fresh_statistics(self, trace: Trace) -> None:
        """Our running statistics move at the end of a run, and PyTorch's at once."""
        moved: set[Any] = set()
        for call in trace.calls:
            if call.op == "batch_norm" and call.arguments["training"] and not self.frozen:
                statistics = filter(None, map(call.arguments.get, ("running_mean", "running_var")))
                moved.update(value for value in statistics if value.call.op == "state")
            elif stale := moved.intersection(call.inputs):
                with self.problems.noting(
                    repr(stale.pop().call.arguments["name"]), "in the module"
                ):
                    raise ValueError("it is read after batch norm has updated it")


def _branch(training: Op, inference: Op) -> Op:
    return training if training is inference else BranchOp(training, inference)


def _enter(node: Op, training: bool) -> Op:
    is_fixed = isinstance(node, ConstantOp) or (isinstance(node, VariableOp) and not node.trainable)
    return node if is_fixed or node.dtype not in FLOATS else EnterBranchOp(node, training=training)


def _is_free(shape: Sequence[Any]) -> bool:
    return bool(shape) and not isinstance(shape[0], int)


def _slot(name: str, spec: Spec) -> Op:
    shape = [size if isinstance(size, int) else None for size in spec.shape]
    dtype = FLOAT32 if spec.dtype.is_complex and name == "stand_in" else numpy_type(spec.dtype)
    return placeholder_op(name, dtype=dtype, shape=shape)
