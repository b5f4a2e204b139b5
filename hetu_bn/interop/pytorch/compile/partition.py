"""Rewrites Dynamo's graph: each run of nodes that we can compute becomes one call of a segment.

All other nodes stay as they are, and in their order. So PyTorch itself switches gradients and
`autocast` on and off, registers hooks, and writes to the graph's inputs.
"""

import functools
import operator
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.amp import autocast_mode
from torch.utils import _pytree as pytree

from hetu_bn.core.errors import BackendWarning
from hetu_bn.interop.pytorch.calls import TracedCall, tensors_in
from hetu_bn.interop.pytorch.compile.nodes import number
from hetu_bn.interop.pytorch.compile.recording import Recording, example_of, memory_of, record
from hetu_bn.interop.pytorch.compile.report import GraphReport, Part
from hetu_bn.interop.pytorch.compile.segment import (
    Segment,
    Signature,
    memory_order,
    needed,
    reason,
)
from hetu_bn.interop.pytorch.recorder import Recorder

_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size
# Given only numbers, these change nothing that an op could notice.
_HARMLESS = torch.tensor, torch._assert, torch._check, torch._C._log_api_usage_once


def partition(module: Any) -> Any:
    """A graph module that computes the same as this one."""
    cause = getattr(module, "compile_subgraph_reason", None)
    report = GraphReport(reason(cause.reason) if cause and cause.graph_break else "")
    rewriter = _Rewriter(module.graph, report)
    blocks = []  # what an op dispatches depends on `autocast`, so the graph's blocks count here
    try:
        for node in module.graph.nodes:
            rewriter.add(node)
            if node.target is autocast_mode._enter_autocast:
                blocks.append(node.target(*node.args))
            elif node.target is autocast_mode._exit_autocast:
                node.target(blocks.pop())
    finally:
        for block in reversed(blocks):
            autocast_mode._exit_autocast(block)
    result = torch.fx.GraphModule(module, rewriter.graph)
    result.report = report  # so that it is listed for as long as the graph lives
    return result


@functools.cache
def _warn_about_device(kind: str) -> None:
    problem = f"hetu_bn's back end runs on the CPU only, so tensors on {kind} stay with PyTorch"
    warnings.warn(problem, BackendWarning, stacklevel=1)


class _Rewriter:
    """Takes the old graph's nodes in order. Ours wait in `pending` until one comes that is not."""

    def __init__(self, old: Any, report: GraphReport) -> None:
        self.graph, self.report = torch.fx.Graph(), report
        self.new: dict[Any, Any] = {}  # by the old node
        self.pending: dict[Any, Recording] = {}
        self.seen: set[int] = set()  # the memory of all results so far
        self.made: set[int] = set()  # that which the pending nodes have allocated
        self.statistics: set[int] = set()  # and that of the running statistics which they move
        inputs = {node: example_of(node) for node in old.find_nodes(op="placeholder")}
        shapes = [x.shape for x in tensors_in([*inputs.values()]) if not x.is_nested]
        axes = {n.node._expr for shape in shapes for n in shape if isinstance(n, torch.SymInt)}
        # The graph has an argument for each free size.
        self.symbols = {
            x.node._expr: node
            for node, x in inputs.items()
            if isinstance(x, torch.SymInt) and x.node._expr in axes and x.node._expr.is_Symbol
        }
        self.sizes = {s: example_of(node).node.hint for s, node in self.symbols.items()}
        self.watched = _watched(old)

    def add(self, node: Any) -> None:
        example, sources = example_of(node), node.all_input_nodes
        for x in tensors_in(example):
            if x.device.type != "cpu":
                _warn_about_device(x.device.type)
        if memory_of([*map(example_of, sources)]) & self.statistics:
            self._flush()
        if self._can_go_first(node):
            self._copy(node)
        elif _is_number(node) and self._is_size(example):
            sizes = [self.new[each] for each in self.symbols.values()]
            self.new[node] = self.graph.call_function(
                _size_function(example, self.sizes), (*sizes,)
            )
        elif node.op == "output":
            self._flush()
            self._copy(node)
        else:
            try:
                recording = record(node, self.sizes)
            except Exception as error:  # whatever it is, PyTorch can still run the node
                self._leave(node, reason(error))
            else:
                self._take(recording)
        self.seen |= memory_of(example)

    def _can_go_first(self, node: Any) -> bool:
        """Whether PyTorch may run it ahead of the pending nodes, so that it ends no segment."""
        if node.op in ("placeholder", "get_attr") or _counts(node):
            return True
        sources = node.all_input_nodes
        is_harmless = node.target in _HARMLESS and all(map(_is_number, sources))
        return is_harmless or (_is_number(node) and self.pending.keys().isdisjoint(sources))

    def _is_size(self, example: Any) -> bool:
        numbers = example if isinstance(example, torch.Size) else [example]
        try:
            return all(number(_expression(n), self.sizes) is not None for n in numbers)
        except ValueError:
            return False

    def _take(self, recording: Recording) -> None:
        node = recording.node
        if not recording.written <= self.made:
            self._leave(node, "it writes to a tensor that PyTorch holds")
            return
        self.pending[node] = recording
        self.made |= memory_of(example_of(node)) - self.seen
        self.statistics |= recording.statistics
        if node in self.watched:
            self._flush()

    def _leave(self, node: Any, why: str) -> None:
        self._flush()
        self._copy(node)
        self.report.parts.append(Part([_name(node)], _line(node), why))

    def _copy(self, node: Any) -> None:
        self.new[node] = self.graph.node_copy(node, self.new.__getitem__)

    def _flush(self) -> None:
        """Ends the pending segment."""
        recordings, self.pending, self.made, self.statistics = self.pending, {}, set(), set()
        owners, views = _owners_and_views(recordings, self.new)
        if owners or any(each.statistics for each in recordings.values()):
            self._call_segment(recordings, owners)
        # PyTorch takes the views again, so that they share memory and gradients as they should.
        for node, same in views.items():
            if same:
                self.new[node] = self.new[same]
            else:
                self._copy(node)

    def _call_segment(self, recordings: Mapping[Any, Recording], owners: Sequence[Any]) -> None:
        recorder, inputs = Recorder({}), dict[TracedCall, Any]()
        for recording in recordings.values():
            inputs |= recording.add_to(recorder)
        examples = tensors_in([*map(example_of, owners)])
        calls = needed(recorder.calls, values := [*map(recorder.value, examples)])
        orders = [memory_order([*map(_hint, x.stride())]) for x in examples]
        mentioned = {symbol for call in calls for symbol in call.symbols()}
        symbols = {symbol: node for symbol, node in self.symbols.items() if symbol in mentioned}
        signature = Signature([*inputs], [*symbols], [*zip(values, orders, strict=True)])
        outside = [s for node in recordings for s in node.all_input_nodes if s not in recordings]
        outside = list(dict.fromkeys(outside))
        skipped = len(inputs) + len(symbols)
        names = [_name(node) for node, recording in recordings.items() if recording.ops]
        self.report.parts.append(part := Part(names, _line(next(iter(recordings)))))
        segment = Segment(calls, signature, _in_pytorch(recordings, outside, owners, skipped), part)

        tensors = [self._tensor(*place) for place in inputs.values()]
        arguments = [*tensors, *(self.new[node] for node in (*symbols.values(), *outside))]
        results = torch.fx.Proxy(self.graph.call_function(_function(segment), (*arguments,)))
        found = (results[index].node for index in range(len(examples)))
        for node in owners:
            self.new[node] = pytree.tree_map_only(
                torch.Tensor, lambda _: next(found), example_of(node)
            )

    def _tensor(self, node: Any, index: int) -> Any:
        """One of the tensors that an earlier node has given."""
        if isinstance(example_of(node), torch.Tensor):
            return self.new[node]
        return self.graph.call_function(_tensor_at, (self.new[node], index))


def _owners_and_views(
    members: Mapping[Any, Recording], done: Mapping[Any, Any]
) -> tuple[list[Any], dict[Any, Any]]:
    """How the nodes after a segment come by what they read of it.

    The segment gives the results of the owners, which have memory of their own. Each view has the
    node whose very tensor it returns, if it writes in place.
    """
    wanted = {n for n in members if any(u not in members and u not in done for u in n.users)}
    owners, views = [], {}
    for node in (node for node in reversed([*members]) if node in wanted):  # `wanted` grows
        example, sources = example_of(node), node.all_input_nodes
        if members[node].written:
            views[node] = next(source for source in sources if example_of(source) is example)
            wanted.add(views[node])
        elif memory_of(example) & memory_of([*map(example_of, sources)]):
            views[node] = None
            wanted.update(sources)
        else:
            owners.append(node)
    return owners[::-1], dict(reversed(views.items()))


def _watched(graph: Any) -> set[Any]:
    """The nodes after which a segment ends, since the gradient by their results may be asked for.

    That is so for a tensor that the graph both hands out and goes on with, as to a forward hook.
    Autograd has to see that the later results come from it.
    """
    nodes = [node for node in graph.nodes if not _is_number(node)]
    given = (example_of(x) for node in filter(_is_opaque, nodes) for x in node.all_input_nodes)
    handed_out = {id(x) for x in tensors_in([*given]) if x.requires_grad}
    watched, latest = set[Any](), dict[int, Any]()  # an op in place gives the same tensor again
    for node in nodes:
        own = example_of(node)
        read = {id(x) for x in map(example_of, node.all_input_nodes) if x is not own}
        if not _is_opaque(node):
            watched.update(latest[key] for key in read & handed_out)
        latest[id(own)] = node
    return watched


def _is_opaque(node: Any) -> bool:
    """Whether it may keep a tensor that it is given, or put a hook on it. So does the output."""
    gives_values = tensors_in(example_of(node)) or node.target is operator.setitem
    return not gives_values or isinstance(node.target, torch._ops.HigherOrderOperator)


def _in_pytorch(members: Any, outside: Sequence[Any], owners: Sequence[Any], skipped: int) -> Any:
    """A function that runs the nodes themselves. It takes the `outside` ones after some others."""
    graph = torch.fx.Graph()
    new = {node: graph.placeholder(node.name) for node in outside}
    for node in members:
        new[node] = graph.node_copy(node, new.__getitem__)
    graph.output([new[node] for node in owners])
    module = torch.fx.GraphModule({}, graph)
    return lambda *args: tensors_in(module.forward(*args[skipped:]))


def _function(segment: Segment) -> Any:
    def hetu_bn_segment(*args: Any) -> Any:
        return segment(*args)

    return hetu_bn_segment


def _size_function(example: Any, symbols: Mapping[Any, int]) -> Any:
    """Computes a size from the graph's free ones, so that it needs no tensor."""
    is_shape = isinstance(example, torch.Size)
    terms = [_expression(n) for n in (example if is_shape else [example])]
    kind = torch.Size if is_shape else lambda numbers: example.node.pytype(*numbers)

    def size(*numbers: int) -> Any:
        return kind([number(term, dict(zip(symbols, numbers, strict=True))) for term in terms])

    return size


def _tensor_at(tree: Any, index: int) -> Any:
    return tensors_in(tree)[index]


def _expression(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.expr


def _hint(size: Any) -> int:
    return int(size if isinstance(size, int) else size.node.hint)


def _is_number(node: Any) -> bool:
    return isinstance(example_of(node), _NUMBERS)


def _counts(node: Any) -> bool:
    """Whether it adds to a counter that nothing here reads, as a layer of batch norm does."""
    if node.target != "add_" or (counter := node.args[0]).op != "placeholder":
        return False
    is_scalar = example_of(counter).shape == () and example_of(counter).dtype == torch.int64
    return is_scalar and all(
        (user.target, user.all_input_nodes, len(user.users)) == ("add_", [counter], 0)
        for user in counter.users
    )


def _name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _line(node: Any) -> str:
    """The innermost line that leads to the node, outside PyTorch itself."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f"{Path(f).name}:{n}" for f, n in frames if not f.startswith(torch.__path__[0] + "/")]
    return own[-1] if own else ""
