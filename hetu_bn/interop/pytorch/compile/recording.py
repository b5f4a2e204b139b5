"""What one node of Dynamo's graph does, in ATen's ops, and whether we can compute that."""

import operator
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from hetu_bn.interop.pytorch.calls import TracedCall, TracedTensor, ancestors, tensors_in
from hetu_bn.interop.pytorch.compile.nodes import Conversion
from hetu_bn.interop.pytorch.model import numpy_type
from hetu_bn.interop.pytorch.recorder import Recorder, Tensor
from hetu_bn.ops.base.arguments import require

# They give a tensor that exists, without any op. Other such calls act on autograd, or on Python.
_SELECTORS = operator.getitem, "contiguous"
_ORDERING = "sort", "argsort", "topk"
_CHECKED = "binary_cross_entropy", "index_select"
_DIVIDING = "div", "divide", "floor_divide", "remainder", "fmod"
_MOST_CALLS = 64  # for one of PyTorch's ops; beyond that, its own kernel is likely to be faster


def example_of(node: Any) -> Any:
    """What a node gives, with fake tensors and symbolic sizes."""
    return node.meta.get("example_value")


def memory_of(example: Any) -> set[int]:
    """A number for each piece of memory that the example's tensors lie in."""
    dense = (x for x in tensors_in(example) if _is_plain(x))
    return {x.untyped_storage()._cdata for x in dense}


def _is_plain(x: Any) -> bool:
    return type(x) is FakeTensor and x.layout == torch.strided and not x.is_nested


class Recording(NamedTuple):
    """The ops that a node dispatches, each with its arguments and result, and their effects."""

    node: Any
    ops: list[tuple[Any, Any, Any, Any]]
    result: Any
    autocast: tuple[str, Any, bool] | None
    written: set[int]  # the memory that it writes in place
    statistics: set[int]  # the memory of the running statistics that it moves

    def add_to(self, recorder: Recorder) -> dict[TracedCall, Any]:
        """Appends the calls. Returns an "input" for each tensor that the recorder has not met."""
        inputs = {}
        for source in self.node.all_input_nodes:
            for index, example in enumerate(tensors_in(example_of(source))):
                if id(example) not in recorder.tensors:
                    call = recorder.add("input", {"name": source.name}, example)
                    recorder.bind(example, Tensor(TracedTensor(call)))
                    inputs[call] = source, index
        recorder.autocast, recorder.label = self.autocast, self.node.name
        with torch.autocast("cpu", enabled=False, cache_enabled=False):
            for op in self.ops:
                recorder.record(*op)
        pairs = zip(tensors_in(self.result), tensors_in(example_of(self.node)), strict=True)
        for ours, dynamos in pairs:  # the second is what later nodes are given
            recorder.bind(dynamos, recorder.tensor(ours))
        return inputs


def record(node: Any, sizes: Mapping[Any, int]) -> Recording:
    """Raises an error that says why, if the node has to stay with PyTorch.

    `sizes` has an example of each symbol that stands for the size of a tensor.
    """
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), example_of)
    expected = tensors_in(example_of(node))
    _require_an_op(node, [*tensors_in((args, kwargs)), *expected])
    fake_mode = tensors_in((args, kwargs, expected))[0].fake_mode
    autocast = "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
    with (
        fake_mode,
        enable_python_dispatcher(),
        torch.autocast(*autocast, cache_enabled=False),  # a cached cast would go unseen
        # Here a mode sees `conv2d` and `batch_norm` before PyTorch takes them apart.
        torch._C._AutoDispatchBelowAutograd(),
        _Log() as log,
    ):
        if node.op == "call_method":
            result = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            result = node.target(*args, **kwargs)
    require(log.ops or node.target in _SELECTORS, "it is no op on tensors")
    forms = ([(x.dtype, str(x.shape)) for x in xs] for xs in (tensors_in(result), expected))
    require(operator.eq(*forms), "its result changes its shape or type")
    recording = Recording(node, log.ops, result, autocast if autocast[2] else None, set(), set())
    _try_out(recording, sizes)
    if recording.written and node.target is not operator.setitem:
        sources = map(example_of, node.all_input_nodes)
        require(any(x is example_of(node) for x in sources), "it writes to another tensor")
    return recording


def _require_an_op(node: Any, tensors: Collection[Any]) -> None:
    """Whatever else a graph calls could do harm if it were tried out."""
    target = node.target
    require(not isinstance(target, torch._ops.HigherOrderOperator), "it calls other code")
    package = (getattr(target, "__module__", None) or "").partition(".")[0]
    is_known = node.op == "call_method" or package in ("torch", "_operator", "builtins")
    leaves = pytree.tree_leaves(example_of(node))
    has_result = 0 < len(tensors_in(leaves)) == len(leaves) or target is operator.setitem
    require(node.op != "call_module" and is_known and has_result, "it is no op on tensors")
    require(not node.kwargs.get("requires_grad"), "it makes a leaf of autograd")
    for x in tensors:
        require(x.device.type == "cpu", f"its tensors are on {x.device.type}")
        require(_is_plain(x) and not x.is_neg(), "its tensors are not plain dense ones")
        numpy_type(x.dtype)


class _Log(TorchDispatchMode):
    """Lists the ops that are dispatched, and stops at one whose meaning a segment would lose."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[tuple[Any, Any, Any, Any]] = []
        self.tracks_gradients = torch.is_grad_enabled()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a tensor's device or layout
            return func(*args, **kwargs)
        require(func.namespace == "aten", "unsupported op")
        require(
            torch.Tag.inplace_view not in func.tags, "it reshapes or detaches a tensor in place"
        )
        require(torch.is_grad_enabled() == self.tracks_gradients, "it turns gradients on or off")
        require(kwargs.get("generator") is None, "it draws from a generator of its own")
        result = func(*args, **kwargs)
        require(tensors_in(result), "it is no op on tensors")
        self.ops.append((func, args, kwargs, result))
        return result


def _try_out(recording: Recording, sizes: Mapping[Any, int]) -> None:
    """Converts the node on its own, and fills in its effects."""
    recorder = Recorder({})
    examples = {
        call: tensors_in(example_of(source))[index]
        for call, (source, index) in recording.add_to(recorder).items()
    }
    require(
        len(recorder.calls) <= len(examples) + _MOST_CALLS * len(recording.ops), "unsupported op"
    )
    values = [recorder.value(x) for x in tensors_in(recording.result)]
    for call, example in examples.items():
        if (value := _base(recorder.tensor(example)).value).call is not call:
            recording.written.update(memory_of(example))
            values.append(value)
    for call in (call for call in recorder.calls if call.moves_statistics):
        values.append(TracedTensor(call))
        for name in "running_mean", "running_var":
            owner = call.arguments[name].call
            require(owner in examples, "its running statistics are no tensors of their own")
            recording.statistics.update(memory_of(examples[owner]))
    needed = ancestors(values)
    calls = [call for call in recorder.calls if call in needed]
    for call in calls:
        _require_alike(call)
    symbols = {symbol for call in calls for symbol in call.symbols()}
    # A plan is made for one value of each number, so any other that varies would make many.
    require(symbols <= sizes.keys(), "a number in it may change with each call")
    conversion = Conversion(calls, sizes)
    pytree.tree_map(conversion.node, values)


def _require_alike(call: TracedCall) -> None:
    """Raises for the ops of our table that a script could tell from PyTorch's."""
    given = call.arguments
    require(not (given.get("sparse") or given.get("sparse_grad")), "its gradient is sparse")
    require(call.op not in _ORDERING, "PyTorch's own is faster, and has its own order of ties")
    require("attention" not in call.op, "PyTorch's own needs less memory")
    # The last argument before the generator is a probability or a deviation.
    is_checked = call.op in _CHECKED or (
        call.op in ("bernoulli", "normal") and isinstance([*given.values()][-2], TracedTensor)
    )
    divides = call.op in _DIVIDING and not call.results[0].dtype.is_floating_point
    may_be_zero = divides and (isinstance(given["other"], TracedTensor) or given["other"] == 0)
    require(not (is_checked or may_be_zero), "PyTorch checks its values")


def _base(tensor: Tensor) -> Tensor:
    return _base(tensor.base) if tensor.base else tensor
