"""A plan as a table."""

from collections.abc import Sequence

from hetu_bn.backends.steps import Opaque, Options, Step, Value, plain
from hetu_bn.core.tables import Table
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.names import Names
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.planner.fallbacks import costly_fallback


def subject(step: Step) -> Op:
    """The user's node that a step is named after."""
    for node in step.nodes:
        if node.id == step.op.id:  # the planner's variants of a node keep its id
            return node
    return step.outputs[0].node if step.outputs else step.op


def fused_nodes(step: Step) -> list[Op]:
    """The other nodes that the step does work for: no view, and none that passes a value on."""
    working = {value.node.id for part in step.unfused for value in part.outputs}
    others = {n.id: n for n in step.nodes if n.id in working and n.origin.part != "update"}
    others.pop(subject(step).id, None)
    return [node for node in others.values() if not (isinstance(node, Builtin) and node.is_passive)]


def _layout(value: Value) -> str:
    if isinstance(value.layout, Opaque):
        return value.layout.name
    if value.has_layout(plain(value.shape)):
        return "plain"
    if value.layout == (0, *range(2, len(value.shape)), 1):
        return "channels last"
    return "axes " + ",".join(map(str, value.layout))


def _parameters(step: Step) -> int:
    """The weights that the step computes with, in whatever format. A copy computes nothing."""
    weights = (v for v in step.inputs if isinstance(v.node, VariableOp) and v.node.trainable)
    return sum(value.size for value in weights) if step.nodes else 0


def plan_table(steps: Sequence[Step], options: Options, names: Names, note: str) -> Table:
    """A row for each step, and a footnote for each reason why steps fell back at some cost."""
    header = ["name", "op", "shape", "dtype", "parameters", "back end", "implementation"]
    header += ["layout", "bytes", "fused with"]
    rows = []
    footnotes: dict[str, str] = {}
    for step in steps:
        first, count = next(iter(step.results), None), _parameters(step)
        reason = costly_fallback(step, options)
        mark = footnotes.setdefault(reason, f"[{len(footnotes) + 1}]") if reason else ""
        rows.append(
            [
                names[subject(step)],
                step.op_type + (" (prepared)" if step.phase == "prepare" else ""),
                first.shape if first else "",
                first.dtype if first else "",
                f"{count:,}" if count else "",
                f"{step.backend} {mark}".strip(),
                step.implementation,
                _layout(first) if first else "",
                f"{sum(value.nbytes for value in step.results):,}",
                ", ".join(names[node] for node in fused_nodes(step)),
            ]
        )
    notes = [f"{mark} fallback: {reason}" for reason, mark in footnotes.items()]
    optional = ["parameters", "bytes", "dtype", "layout", "fused with", "implementation", "shape"]
    return Table.of(header, rows, ("parameters", "bytes"), [*notes, note], optional)
