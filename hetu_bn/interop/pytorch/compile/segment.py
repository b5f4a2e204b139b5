"""A run of Dynamo's nodes that we compute together."""

import math
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from hetu_bn.backends.steps import Order, plain
from hetu_bn.core.errors import HetuError
from hetu_bn.interop.pytorch.calls import TracedCall, TracedTensor, ancestors
from hetu_bn.interop.pytorch.compile.nodes import Conversion, number, slot
from hetu_bn.interop.pytorch.compile.program import Call, Port, Program, result
from hetu_bn.interop.pytorch.compile.report import OURS, Part
from hetu_bn.interop.pytorch.model import numpy_type
from hetu_bn.ops.base.arguments import require
from hetu_bn.runtime.cache import Cache
from hetu_bn.runtime.runner import PLAN_LIMIT, STEP_LIMIT

# Without a layer, PyTorch is done with fewer values than this before a plan could be started.
_FEW_VALUES = 4096
_LAYERS = ("conv", "_conv", "linear", "batch_norm", "layer_norm", "group_norm", "instance_norm")
# The ops whose results autograd connects to none of their tensors, or to only the first.
_NO_SOURCE = ("detach", "new_", "zeros_like", "ones_like", "full_like", "empty_like", "rand")
_ONE_SOURCE = ("type_as", "view_as", "reshape_as", "expand_as", "to")


class Signature(NamedTuple):
    """What goes in and out of a segment. Its arguments start with the tensors and the sizes."""

    inputs: Sequence[TracedCall]
    symbols: Sequence[Any]
    outputs: Sequence[tuple[TracedTensor, Order]]  # each with the order that PyTorch would give it


def memory_order(strides: Sequence[int]) -> Order:
    """The axes as they lie in memory, outermost first."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


class Segment:
    """Runs the calls, with a program for each set of shapes.

    `in_pytorch` has the same arguments and results. It takes over where a program is not worth
    making, or cannot be made.
    """

    def __init__(
        self,
        calls: Sequence[TracedCall],
        signature: Signature,
        in_pytorch: Callable[..., Sequence[Any]],
        part: Part,
    ) -> None:
        self.calls, self.signature, self.in_pytorch, self.part = calls, signature, in_pytorch, part
        inputs = signature.inputs
        norms = [call for call in calls if call.moves_statistics]
        self.statistics = [
            inputs.index(call.arguments[name].call)
            for call in norms
            for name in ("running_mean", "running_var")
        ]
        read = {value.call for call in calls for value in _operands(call)}
        self.read = [index for index, call in enumerate(inputs) if call in read]
        self.cloned = {call.inputs[0].call for call in calls if call.op == "clone"}
        most = min(PLAN_LIMIT, max(STEP_LIMIT // (4 * len(calls)), 32))
        self.programs: Cache[Program | str] = Cache(lambda programs: len(programs) > most)

    def __call__(self, *args: Any) -> Sequence[Any]:
        """The outputs, as PyTorch would compute them."""
        tensors = [args[i] for i in self.read]
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            tensors = [*map(self._lasting, self.read, tensors)]
        call = self._planned(tensors, args)
        if isinstance(call, Call):
            try:
                outputs = call(tensors)
            except HetuError as error:  # such as a label out of range, for PyTorch to report
                call = reason(error)
            else:
                self.part.runs[OURS] += 1
                return outputs
        self.part.runs[call] += 1
        return self.in_pytorch(*args)

    def _planned(self, tensors: Sequence[Any], args: Sequence[Any]) -> Call | str:
        """A call that is ready to run, or why there is none."""
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            return "it is under a transform of torch.func, or in forward mode"
        sizes = args[len(self.signature.inputs) :][: len(self.signature.symbols)]
        key = sizes, *((x.shape, x.stride()) for x in tensors)
        statistics = [args[i] for i in self.statistics]
        if not all(x.is_contiguous() for x in statistics):
            return "its running statistics are not contiguous"
        try:
            # In a new context, which has no `ht.autocast` or `ht.context` of the caller's.
            program = self.programs.get(key, lambda: Context().run(self._program, tensors, sizes))
            if isinstance(program, str):
                return program
            return Call(program, tensors, statistics)
        except Exception as error:
            self.programs.entries[key] = reason(error)
            return reason(error)

    def _lasting(self, index: int, x: Any) -> Any:
        """The tensor for a backward pass to read. Only a weight is sure not to change by then."""
        is_weight = isinstance(x, torch.nn.Parameter) or (x.requires_grad and x.is_leaf)
        return x if is_weight and self.signature.inputs[index] not in self.cloned else x.clone()

    def _program(self, tensors: Sequence[Any], numbers: Sequence[int]) -> Program:
        sizes = dict(zip(self.signature.symbols, numbers, strict=True))

        def shape(call: TracedCall, index: int = 0) -> tuple[int, ...]:
            return tuple(number(size, sizes) for size in call.results[index].shape)

        counts = [math.prod(shape(c, i)) for c in self.calls for i in range(len(c.results))]
        require(min(counts), "a tensor is empty")
        has_layer = any(call.op.startswith(_LAYERS) for call in self.calls)
        require(has_layer or max(counts) >= _FEW_VALUES, "it is too little work to plan")
        inputs, given = [], {}
        for index, x in zip(self.read, tensors, strict=True):
            call = self.signature.inputs[index]
            is_expected = (x.shape, x.dtype) == (shape(call), call.results[0].dtype)
            require(is_expected, "a tensor has another shape or type than in the trace")
            order = plain(x.shape) if x.is_contiguous() else memory_order(x.stride())
            node = slot(call.arguments["name"], [x.shape[a] for a in order], numpy_type(x.dtype))
            inputs.append(Port(node, order))
            back = [order.index(axis) for axis in range(x.ndim)]
            given[call] = node if x.is_contiguous() else node.transpose(back)
        made = Conversion(self.calls, sizes, given)
        outputs = [Port(result(made.node(y), order), order) for y, order in self.signature.outputs]
        statistics = [(Port(old, (0,)), new) for old, new in made.statistics]
        return Program(inputs, outputs, self._sources(), statistics)

    def _sources(self) -> list[frozenset[int]]:
        """For each output, the tensors among those read that autograd connects it to."""
        found = {self.signature.inputs[index]: frozenset([i]) for i, index in enumerate(self.read)}

        def sources(value: TracedTensor) -> frozenset[int]:
            is_float = value.spec.dtype.is_floating_point
            return found.get(value.call, frozenset()) if is_float else frozenset()

        for call in self.calls:
            operands = [] if call.op.startswith(_NO_SOURCE) else _operands(call)
            if call.op in _ONE_SOURCE or call.op == "overwrite":
                operands = [operands[-1 if call.op == "overwrite" else 0]]
            found.setdefault(call, frozenset().union(*map(sources, operands)))
        return [sources(value) for value, _ in self.signature.outputs]


def _operands(call: TracedCall) -> list[TracedTensor]:
    """The tensors that its results are computed from."""
    if not call.moves_statistics:
        return call.inputs
    return [x for name in ("input", "weight", "bias") if (x := call.arguments[name])]


def needed(calls: Sequence[TracedCall], outputs: Sequence[TracedTensor]) -> list[TracedCall]:
    """Those of the calls that the outputs come from, or that move running statistics."""
    found = ancestors([*outputs, *(TracedTensor(call) for call in calls if call.moves_statistics)])
    return [call for call in calls if call in found]


def reason(error: Exception) -> str:
    """An error as the reason why PyTorch runs something."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
