"""What a picture shows: boxes for nodes or steps, with name scopes collapsed into one box each."""

import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from hetu_bn.backends.steps import Step, Value
from hetu_bn.debug.blocks import Scope, Scopes
from hetu_bn.debug.graphs import Graph, in_creation_order
from hetu_bn.graph.names import Names
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Leaf, VariableOp
from hetu_bn.ops.base.foreach import ForEachOp
from hetu_bn.ops.base.writes import EffectOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.table import fused_nodes, subject


@dataclass(eq=False)
class Box:
    """A node, a step, or a collapsed scope."""

    kind: str  # "op", "feed", "variable", or "scope" for a collapsed one
    part: str
    scope: Scope
    lines: list[str]
    shape: str = ""
    tooltip: str = ""
    op_type: str | None = None
    has_error: bool = False
    backends: Counter[str] = field(default_factory=Counter)  # steps on each
    sources: list["Box"] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)  # a line for each variable that is its own


def _box(node: Op, names: Names, scopes: Scopes, op_type: str | None, shape: str) -> Box:
    """Without `op_type`, the box of a leaf."""
    kind = "op" if op_type else "variable" if isinstance(node, VariableOp) else "feed"
    name, origin = names[node], node.origin
    lines = [name, op_type] if op_type and op_type not in name else [name]
    tooltip = f"{os.path.basename(origin.file)}:{origin.line}"
    return Box(kind, origin.part, scopes[node], lines, shape, tooltip, op_type)


def _with_own_weights(boxes: Collection[Box]) -> list[Box]:
    """A variable that one forward box reads becomes a line of that box. A shared one stays."""
    readers = Counter(s for box in boxes if box.part == "forward" for s in set(box.sources))
    own = {box for box in boxes if box.kind == "variable" and readers[box] == 1}
    for box in boxes:
        if box.part == "forward":
            # A step that only copies the variable is called after it already.
            listed = (s for s in dict.fromkeys(box.sources) if s in own)
            box.weights = [f"{s.lines[0]}  {s.shape}" for s in listed if s.lines[0] != box.lines[0]]
        box.sources = [source for source in box.sources if source not in own]
    return [box for box in boxes if box not in own]


def graph_boxes(graph: Graph) -> list[Box]:
    """A box for each node, except an optimizer's own state."""
    scopes, faults = Scopes(graph.order, graph.names), graph.faults
    boxes: dict[Op, Box] = {}
    for node in graph.order:
        if not (isinstance(node, VariableOp) and node.kind == "slot"):
            op_type = None if isinstance(node, Leaf) else node.op_type
            writes = isinstance(node, ForEachOp) and node.writes and node not in faults
            shape = "" if writes else graph.shape_text(node).strip("?")
            boxes[node] = _box(node, graph.names, scopes, op_type, shape)
            if node in faults:
                boxes[node].has_error = True
                boxes[node].lines += textwrap.wrap(faults[node].partition(": ")[2], 40)
            inputs = node.writers if isinstance(node, EffectOp) else node.value_inputs
            boxes[node].sources = [boxes[source] for source in inputs if source in boxes]
    return _with_own_weights(boxes.values())


def plan_boxes(plan: Plan) -> list[Box]:
    """A box for each step, feed and variable."""
    order = in_creation_order([node for step in plan.steps for node in step.nodes])
    names, scopes = plan.names, Scopes(order, plan.names)
    boxes: dict[Step | Value, Box] = {}
    first_reader: dict[Value, Box] = {}

    def source(value: Value) -> Box:
        key = value.producer if value.producer in boxes else value.root
        assert key is not None
        if key not in boxes:
            boxes[key] = _box(value.root.node, names, scopes, None, str(value.root.shape))
        return boxes[key]

    for step in (*plan.prepare, *plan.steps):
        shape = str(step.results[0].shape) if step.results and not step.writes else ""
        box = _box(subject(step), names, scopes, step.op_type, shape)
        box.lines += [f"+ {names[node]}" for node in fused_nodes(step)]
        box.backends[step.backend] += 1
        details = box.tooltip, step.backend, step.implementation, step.fallback_reason
        box.tooltip = ", ".join(filter(None, details))
        written = set(step.writes)
        box.sources = [source(value) for i, value in enumerate(step.inputs) if i not in written]
        for value in step.inputs:  # a copy of a weight belongs with the step that asked for it
            if isinstance(value.node, VariableOp) and value.producer and not value.producer.nodes:
                source(value).part = first_reader.setdefault(value, box).part
        boxes[step] = box
    for value in filter(None, plan.results):
        source(value)
    return _with_own_weights(boxes.values())


def collapsed(boxes: Sequence[Box], depth: int, expand: Collection[Scope], unit: str) -> list[Box]:
    """Scopes stay open down to `depth`, and on the way to and inside each of `expand`."""

    faulty = [box.scope for box in boxes if box.has_error]

    def is_open(scope: Scope) -> bool:
        related = (scope[: len(path)] == path[: len(scope)] for path in expand)
        return len(scope) <= depth or any(related) or any(p[: len(scope)] == scope for p in faulty)

    groups: dict[tuple[str, Scope], Box] = {}
    contents: defaultdict[Box, Counter[str]] = defaultdict(Counter)
    shown: dict[Box, Box] = {}
    for box in boxes:
        prefixes = (box.scope[: n + 1] for n in range(len(box.scope)))
        closed = next((scope for scope in prefixes if not is_open(scope)), None)
        if closed is None:
            shown[box] = Box(**{**vars(box), "sources": []})
            continue
        if box.part == "update":  # these hardly depend on each other, and would stand in a row
            closed = ("layers' state",)
        if (box.part, closed) not in groups:
            groups[box.part, closed] = Box("scope", box.part, closed[:-1], [closed[-1]])
        group = shown[box] = groups[box.part, closed]
        group.backends += box.backends
        contents[group].update([box.op_type.removesuffix("Op")] if box.op_type else [])
    for group, counts in contents.items():
        group.lines.append(f"{counts.total()} {unit}{'' if counts.total() == 1 else 's'}")
        group.tooltip = ", ".join(f"{count} {op}" for op, count in counts.most_common())
        if group.part == "forward":
            main = [f"{count} {op}" for op, count in counts.most_common() if op != "Reorder"]
            group.lines.append(", ".join([*main[:2], "..."] if len(main) > 2 else main))
    # Weights are read again by the gradient and the update; those edges would hide the rest.
    read = {source for box in boxes if box.part == "forward" for source in box.sources}
    for box in boxes:
        for source in box.sources:
            if source.kind == "variable" and source in read and box.part != "forward":
                continue
            if shown[source] is shown[box]:
                continue
            # A gradient step may compute a forward value again for the block before it. That edge
            # back would fold the column of gradients.
            if source.part == box.part == "gradient" and shown[box] in shown[source].sources:
                continue
            if shown[source] not in shown[box].sources:
                shown[box].sources.append(shown[source])
            if source.part == box.part == "forward":  # a scope has the shape of what leaves it
                shown[source].shape = source.shape
    return list(dict.fromkeys(shown.values()))
