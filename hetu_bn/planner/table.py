"""Tables for terminals and notebooks, and a plan as one."""

import html
import unicodedata
from collections.abc import Collection, Sequence
from typing import Self

from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ir import Opaque, Step, Value, plain
from hetu_bn.ops.basic import IdentityOp, SelectOp
from hetu_bn.ops.reduction import SumToOp


def printable(text: object) -> str:
    """On one line, with control characters spelled out so that no terminal obeys them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


class Table(str):
    """Aligned text, which a notebook shows as HTML."""

    _html: str

    @classmethod
    def of(
        cls,
        header: Sequence[str],
        rows: Sequence[Sequence[object]],
        numeric: Collection[str] = (),
        notes: Sequence[str] = (),
    ) -> Self:
        """The columns named in `numeric` align right. `notes` are lines below the table."""
        cells = [[printable(cell) for cell in row] for row in (header, *rows)]
        notes = [printable(note) for note in notes]
        widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
        sides = ["right" if title in numeric else "left" for title in header]

        def text_row(row: Sequence[str]) -> str:
            padded = []
            for cell, width, side in zip(row, widths, sides, strict=True):
                gap = " " * (width - _width(cell))
                padded.append(cell + gap if side == "left" else gap + cell)
            return "  ".join(padded).rstrip()

        def html_row(row: Sequence[str], tag: str) -> str:
            tagged = (
                f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(tagged)}</tr>"

        lines = [cells[0], ["-" * width for width in widths], *cells[1:]]
        table = cls("\n".join([*map(text_row, lines), *notes]))
        body = html_row(cells[0], "th") + "".join(html_row(row, "td") for row in cells[1:])
        below = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        table._html = f"<table>{body}</table>{below}"
        return table

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def subject(step: Step) -> Op:
    """The user's node that a step is named after."""
    for node in step.nodes:
        if node.id == step.op.id:  # the planner's variants of a node keep its id
            return node
    return step.outputs[0].node if step.outputs else step.op


def fused_nodes(step: Step) -> list[Op]:
    """The other nodes whose work the step does, less those that only pass a value on."""
    named, passive = subject(step), SelectOp | IdentityOp | SumToOp
    others = (node for node in dict.fromkeys(step.nodes) if node is not named)
    return [n for n in others if not isinstance(n, passive) and n.origin.part != "update"]


def _layout(value: Value) -> str:
    if isinstance(value.layout, Opaque):
        return value.layout.name
    if value.lies_as(plain(value.shape)):
        return "plain"
    if value.layout == (0, *range(2, len(value.shape)), 1):
        return "channels last"
    return "axes " + ",".join(map(str, value.layout))


def _parameters(step: Step) -> int:
    """The weights that the step computes with, in whatever format. A copy computes nothing."""
    weights = (v for v in step.inputs if isinstance(v.node, VariableOp) and v.node.trainable)
    return sum(value.size for value in weights) if step.nodes else 0


def plan_table(steps: Sequence[Step], note: str) -> Table:
    header = ["name", "op", "shape", "dtype", "parameters", "back end", "implementation"]
    header += ["layout", "bytes", "fused with", "fallback"]
    rows = []
    for step in steps:
        first, count = next(iter(step.results), None), _parameters(step)
        rows.append(
            [
                subject(step).name,
                step.op_type + (" (prepared)" if step.phase == "prepare" else ""),
                first.shape if first else "",
                first.dtype if first else "",
                f"{count:,}" if count else "",
                step.backend,
                step.implementation,
                _layout(first) if first else "",
                f"{sum(value.nbytes for value in step.results):,}",
                ", ".join(node.name for node in fused_nodes(step)),
                step.fallback_reason or "",
            ]
        )
    return Table.of(header, rows, ("parameters", "bytes"), [note])
