"""Tables that fit a terminal, and show as HTML in a notebook."""

import html
import shutil
import textwrap
from collections.abc import Collection, Sequence
from typing import Self

_DEFAULT_WIDTH = 120  # where there is no terminal


_READABLE = 20  # rather than squeeze columns below this width, leave some out


_GAP = 2  # between columns; tabulate also keeps this much room beside a title


def printable(text: object) -> str:
    """On one line, with control characters spelled out so that no terminal obeys them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def _shortened(name: str, width: int) -> str:
    """Names differ at both ends, as in conv2d_weight:12 and layer1.bn2, so the middle goes."""
    tail = (width - 2) // 2
    return name if len(name) <= width else f"{name[: width - 2 - tail]}..{name[-tail:]}"


def _fit(columns: dict[str, list[str]], optional: Sequence[str], width: int) -> dict[str, int]:
    """The columns to show, each with its width."""
    from wcwidth import wcswidth

    least = {title: len(title) + _GAP for title in columns}
    wanted = {title: max([least[title], *map(wcswidth, cells)]) for title, cells in columns.items()}

    def squeezed(limit: int) -> dict[str, int]:
        # A name is what one looks up elsewhere, so it gets more room.
        room = {title: limit * 3 // 2 if title == "name" else limit for title in wanted}
        return {title: max(min(size, room[title]), least[title]) for title, size in wanted.items()}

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
