"""Tables for terminals and notebooks, and a plan as one."""

import html
import shutil
import textwrap
from collections.abc import Collection, Sequence
from typing import Self

from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ir import Opaque, Options, Step, Value, plain
from hetu_bn.ops.basic import IdentityOp, SelectOp
from hetu_bn.ops.reduction import SumToOp
from hetu_bn.planner.fallbacks import costly_fallback

_DEFAULT_WIDTH = 120  # where there is no terminal
_READABLE = 20  # rather than squeeze columns below this width, leave some out
_GAP = 2  # between columns; tabulate also keeps this much room beside a title


def printable(text: object) -> str:
    """On one line, with control characters spelled out so that no terminal obeys them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def _shortened(name: str, width: int) -> str:
    """Names differ at both ends, as in Conv2dOp_12 and layer1.bn2, so the middle goes."""
    tail = (width - 2) // 2
    return name if len(name) <= width else f"{name[: width - 2 - tail]}..{name[-tail:]}"


def _fit(columns: dict[str, list[str]], optional: Sequence[str], width: int) -> dict[str, int]:
    """The columns to show, each with its width."""
    from wcwidth import wcswidth

    least = {title: len(title) + _GAP for title in columns}
    wanted = {title: max([least[title], *map(wcswidth, cells)]) for title, cells in columns.items()}

    def squeezed(limit: int) -> dict[str, int]:
        return {title: max(min(size, limit), least[title]) for title, size in wanted.items()}

    def fits(limit: int) -> bool:
        return sum(size + _GAP for size in squeezed(limit).values()) - _GAP <= width

    empty = [title for title in optional if not any(columns[title])]
    for title in dict.fromkeys([*empty, *optional]):
        if not fits(width if title in empty else _READABLE):
            del wanted[title]
    return squeezed(next(filter(fits, range(width, 0, -1)), 0))


class Table(str):
    """Aligned text that fits the terminal. A notebook shows it as HTML, with nothing left out."""

    _html: str

    @classmethod
    def of(
        cls,
        header: Sequence[str],
        rows: Sequence[Sequence[object]],
        numeric: Collection[str] = (),
        notes: Sequence[str] = (),
        optional: Sequence[str] = (),
    ) -> Self:
        """Builds a table from rows of cells, with `notes` as lines below it.

        The columns named in `numeric` align right. In a narrow terminal those in `optional` are
        left out, in that order; then long names are shortened and other cells wrap.
        """
        from tabulate import tabulate  # slow to import, and most programs print no table

        cells = [[printable(cell) for cell in row] for row in rows]
        notes = [printable(note) for note in notes]
        sides = {title: "right" if title in numeric else "left" for title in header}
        columns = {title: [row[i] for row in cells] for i, title in enumerate(header)}
        width = shutil.get_terminal_size((_DEFAULT_WIDTH, 0)).columns
        widths = _fit(columns, optional, width)
        for title, size in widths.items():
            narrow = _shortened if title in ("name", "op", "layer", "scope") else textwrap.fill
            columns[title] = [narrow(cell, size) for cell in columns[title]]
        text = tabulate(
            {title: columns[title] for title in widths},
            headers="keys",
            disable_numparse=True,
            colalign=[sides[title] for title in widths] if rows else None,
        )
        hidden = [title for title in header if title not in widths and any(columns[title])]
        remarks = [f"a wider terminal also shows: {', '.join(hidden)}"] if hidden else []
        wrapped = [textwrap.fill(note, width, subsequent_indent="    ") for note in remarks + notes]
        table = cls("\n".join([text, *wrapped]))

        def html_row(row: Sequence[str], tag: str) -> str:
            tagged = (
                f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(row, sides.values(), strict=True)
            )
            return f"<tr>{''.join(tagged)}</tr>"

        body = html_row(header, "th") + "".join(html_row(row, "td") for row in cells)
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
    """The other nodes that the step computes, except those that only pass a value on."""
    named, passive = subject(step), SelectOp | IdentityOp | SumToOp
    others = (node for node in dict.fromkeys(step.nodes) if node is not named)
    return [n for n in others if not isinstance(n, passive) and n.origin.part != "update"]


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


def plan_table(steps: Sequence[Step], options: Options, note: str) -> Table:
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
                subject(step).name,
                step.op_type + (" (prepared)" if step.phase == "prepare" else ""),
                first.shape if first else "",
                first.dtype if first else "",
                f"{count:,}" if count else "",
                f"{step.backend} {mark}".strip(),
                step.implementation,
                _layout(first) if first else "",
                f"{sum(value.nbytes for value in step.results):,}",
                ", ".join(node.name for node in fused_nodes(step)),
            ]
        )
    notes = [f"{mark} fallback: {reason}" for reason, mark in footnotes.items()]
    optional = ["parameters", "bytes", "dtype", "layout", "fused with", "implementation", "shape"]
    return Table.of(header, rows, ("parameters", "bytes"), [*notes, note], optional)
