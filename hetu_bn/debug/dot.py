"""Pictures of graphs and plans, through Graphviz."""

import itertools
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hetu_bn.debug.boxes import Box, Scope, collapsed, graph_boxes, plan_boxes
from hetu_bn.debug.tables import FeedShapes
from hetu_bn.errors import HetuError
from hetu_bn.graph.node import Op
from hetu_bn.ops.arguments import bad_argument, integer
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.table import printable

INSTALL = (
    "install it with `apt install graphviz`, `brew install graphviz` "
    "or `conda install -c conda-forge graphviz`"
)
_READABLE = 60  # boxes; beyond that, scopes collapse unless the caller gives a depth
_LONGEST_LINE = 80
_PARTS = {"forward": "#f3f7fc", "gradient": "#fdf5ee", "update": "#f3faf2"}
_BACKENDS = {
    "numba": "#8fd3b6",
    "onednn": "#9cc7ee",
    "numpy": "#fbd87f",
    "cudnn": "#c3e17c",
    "cupy": "#c9b6e8",
}
_OTHER_BACKENDS = ("#f2a9c4", "#d9b99b", "#a5e3e6", "#c8c8c8")
_ACROSS = 'color="#00000040" style=dashed constraint=false'  # an edge between two parts
_SHAPES = {"op": "box", "scope": "box", "feed": "ellipse", "variable": "note"}


def _quoted(*lines: str) -> str:
    """A DOT string that shows these lines as they are. Graphviz reads both \\x and &x; in them."""
    shown = (printable(line) for line in lines if line)
    short = (s if len(s) <= _LONGEST_LINE else f"{s[: _LONGEST_LINE - 3]}..." for s in shown)
    escaped = (s.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for s in short)
    return '"' + "\\n".join(escaped) + '"'


def _node(box: Box, colours: Mapping[str, str]) -> str:
    style, fill = "filled", "white"
    if len(box.backends) == 1:
        fill = colours[next(iter(box.backends))]
    elif box.backends:
        # The last stripe takes what is left, so that rounding cannot add up to more than 1.
        *first, last = (name for name in colours if name in box.backends)
        shares = (f"{colours[n]};{box.backends[n] / box.backends.total():.4f}" for n in first)
        style, fill = "striped", ":".join([*shares, colours[last]])
    return (
        f"label={_quoted(*box.lines, box.shape)} tooltip={_quoted(box.tooltip or box.lines[0])} "
        f'shape={_SHAPES[box.kind]} style={style} fillcolor="{fill}" '
        f"{'penwidth=2 width=1.7' if box.kind == 'scope' else 'penwidth=0.8'}"
    )


def _clusters(nodes: Mapping[Box, str], level: int, numbers: Iterator[int]) -> Iterator[str]:
    inner: dict[str, dict[Box, str]] = {}
    for box, statement in nodes.items():
        if len(box.scope) == level:
            yield statement
        else:
            inner.setdefault(box.scope[level], {})[box] = statement
    for name, members in inner.items():
        yield f"subgraph cluster_{next(numbers)} {{"
        yield f'label={_quoted(name)} style="rounded,dashed" color="#777777"'
        yield from _clusters(members, level + 1, numbers)
        yield "}"


def _edges(target: Box, ids: Mapping[Box, str], has_forward: bool) -> Iterator[str]:
    for part in _PARTS:
        sources = [ids[source] for source in target.sources if source.part == part]
        if part == target.part == "gradient" and has_forward:
            # Gradients climb back up, beside the forward nodes that they belong to.
            yield from (f"{ids[target]} -> {source} [dir=back]" for source in sources)
        elif part == target.part:
            yield from (f"{source} -> {ids[target]}" for source in sources)
        elif target.part == "update" and len(sources) > 3:
            # One bold edge stands for those from all over that part.
            source = sources[-1 if part == "gradient" else 0]
            yield f"{source} -> {ids[target]} [{_ACROSS} ltail=cluster_{part} penwidth=3]"
        else:
            yield from (f"{source} -> {ids[target]} [{_ACROSS}]" for source in sources)


def _shown(boxes: list[Box], depth: int | None, expand: Sequence[str], unit: str) -> list[Box]:
    scopes = {box.scope[:n] for box in boxes for n in range(1, len(box.scope) + 1)}
    opened: list[Scope] = []
    for path in [expand] if isinstance(expand, str) else expand:
        matches = [scope for scope in scopes if "/".join(scope) == path]
        if not matches:
            raise bad_argument("expand", f"among the scopes {sorted(map('/'.join, scopes))}", path)
        opened += matches
    if depth is None:
        depth = max(map(len, scopes), default=0)
        while depth and len(collapsed(boxes, depth, (), unit)) > _READABLE:
            depth -= 1
    return collapsed(boxes, integer("depth", depth, 0), opened, unit)


def to_dot(
    nodes_or_plan: Op | Sequence[Op] | Plan,
    *,
    depth: int | None = None,
    expand: Sequence[str] = (),
    feed_shapes: FeedShapes | None = None,
) -> str:
    """The picture in Graphviz's language.

    Name scopes deeper than `depth` collapse into one box each, except those in `expand` (paths
    such as "stage1/block2"). By default as many levels stay open as leaves the picture readable.
    """
    if isinstance(nodes_or_plan, Plan):
        boxes = _shown(plan_boxes(nodes_or_plan), depth, expand, "step")
    else:
        boxes = _shown(graph_boxes(nodes_or_plan, feed_shapes), depth, expand, "node")
    spare = itertools.cycle(_OTHER_BACKENDS)
    used = sorted({name for box in boxes for name in box.backends})
    colours = {name: _BACKENDS.get(name) or next(spare) for name in used}
    ids = {box: f"n{index}" for index, box in enumerate(boxes)}
    parts, numbers = {box.part for box in boxes}, itertools.count()
    font = 'fontname="Helvetica" fontsize=11'
    lines = [
        "digraph hetu_bn {",
        f"graph [{font} compound=true newrank=true nodesep=0.25 ranksep=0.28 labeljust=l]",
        f'node [{font} color="#888888" height=0.3 margin="0.1,0.05"]',
        "edge [arrowsize=0.6]",
    ]
    for part, background in _PARTS.items():
        if members := {b: f"{ids[b]} [{_node(b, colours)}]" for b in boxes if b.part == part}:
            lines.append(f"subgraph cluster_{part} {{")
            lines.append(f'label="{part}" style=filled color="#cccccc" fillcolor="{background}"')
            lines += [*_clusters(members, 0, numbers), "}"]
    lines += [edge for box in boxes for edge in _edges(box, ids, "forward" in parts)]
    if colours:
        lines += ["subgraph cluster_legend {", 'label="back ends" color="#cccccc"']
        for index, (name, colour) in enumerate(colours.items()):
            lines.append(
                f'k{index} [label={_quoted(name)} shape=box style=filled color="{colour}"]'
            )
        lines += [f"k{index} -> k{index + 1} [style=invis]" for index in range(len(colours) - 1)]
        lines.append("}")
    return "\n".join([*lines, "}"]) + "\n"


class Picture:
    """What `draw` returns, so that a notebook shows it."""

    def __init__(self, kind: str, data: bytes) -> None:
        self._kind, self._data = kind, data

    def _repr_svg_(self) -> str | None:
        return self._data.decode() if self._kind == "svg" else None

    def _repr_png_(self) -> bytes | None:
        return self._data if self._kind == "png" else None


def draw(
    nodes_or_plan: Op | Sequence[Op] | Plan,
    path: str | os.PathLike[str] | None = None,
    *,
    depth: int | None = None,
    expand: Sequence[str] = (),
    feed_shapes: FeedShapes | None = None,
) -> Picture:
    """Renders `to_dot`'s picture, and writes it to `path` (.svg or .png) if one is given."""
    kind = "svg" if path is None else Path(path).suffix[1:].lower()
    if kind not in ("svg", "png"):
        raise bad_argument("path", "a file name that ends in .svg or .png", path)
    text = to_dot(nodes_or_plan, depth=depth, expand=expand, feed_shapes=feed_shapes)
    if (program := shutil.which("dot")) is None:
        raise HetuError(f"Graphviz is not installed (no `dot` on the PATH); {INSTALL}")
    done = subprocess.run([program, f"-T{kind}"], input=text.encode(), capture_output=True)
    if done.returncode:
        raise HetuError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
    if path is not None:
        Path(path).write_bytes(done.stdout)
    return Picture(kind, done.stdout)
