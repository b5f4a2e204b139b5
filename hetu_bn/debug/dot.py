"""Pictures of graphs and plans, through Graphviz."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hetu_bn.core.errors import HetuError
from hetu_bn.core.tables import printable
from hetu_bn.debug.blocks import READABLE, Scope
from hetu_bn.debug.boxes import Box, collapsed, graph_boxes, plan_boxes
from hetu_bn.debug.graphs import Drawable, FeedShapes, Graph
from hetu_bn.ops.base.arguments import bad_argument, integer
from hetu_bn.planner.plan import Plan

if TYPE_CHECKING:  # only drawing imports it, so that the other tools work without it
    import graphviz

INSTALL = (
    "install it with `apt install graphviz`, `brew install graphviz` "
    "or `conda install -c conda-forge graphviz`"
)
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
_ACROSS = {"color": "#00000040", "style": "dashed", "constraint": "false"}  # between two parts
_SHAPES = {"op": "box", "scope": "box", "feed": "ellipse", "variable": "note"}


def _label(*lines: str) -> str:
    """Shows these lines as they are. Graphviz would read \\x, &x; and <x> in them."""
    import graphviz

    shown = (printable(line) for line in lines if line)
    short = (s if len(s) <= _LONGEST_LINE else f"{s[: _LONGEST_LINE - 3]}..." for s in shown)
    text: str = graphviz.nohtml("\\n".join(graphviz.escape(s).replace("&", "&amp;") for s in short))
    return text


def _look(box: Box, colours: Mapping[str, str]) -> dict[str, str]:
    style, fill = "filled", "#ffb3b3" if box.has_error else "white"
    if len(box.backends) == 1:
        fill = colours[next(iter(box.backends))]
    elif box.backends:
        # The last stripe takes what is left, so that rounding cannot add up to more than 1.
        *first, last = (name for name in colours if name in box.backends)
        shares = (f"{colours[n]};{box.backends[n] / box.backends.total():.4f}" for n in first)
        style, fill = "striped", ":".join([*shares, colours[last]])
    return {
        "label": _label(*box.lines, box.shape, *box.weights),
        "tooltip": _label(box.tooltip or box.lines[0]),
        "shape": _SHAPES[box.kind],
        "style": style,
        "fillcolor": fill,
        **({"penwidth": "2", "width": "1.7"} if box.kind == "scope" else {"penwidth": "0.8"}),
    }


def _add_boxes(
    graph: "graphviz.Digraph",
    boxes: Mapping[Box, str],
    colours: Mapping[str, str],
    level: int = 0,
) -> None:
    """Adds the boxes under their ids, in a frame for each scope from this level on."""
    inner: dict[str, dict[Box, str]] = {}
    for box, box_id in boxes.items():
        if len(box.scope) == level:
            graph.node(box_id, **_look(box, colours))
        else:
            inner.setdefault(box.scope[level], {})[box] = box_id
    for name, members in inner.items():
        with graph.subgraph(name=f"cluster_{level}_{next(iter(members.values()))}") as frame:
            frame.attr(label=_label(name), style="rounded,dashed", color="#777777")
            _add_boxes(frame, members, colours, level + 1)


def _add_edges(graph: "graphviz.Digraph", ids: Mapping[Box, str]) -> None:
    has_forward = any(box.part == "forward" for box in ids)
    for (target, target_id), part in itertools.product(ids.items(), _PARTS):
        sources = [ids[source] for source in target.sources if source.part == part]
        if part != target.part == "update" and len(sources) > 3:
            # One bold edge stands for those from all over that part.
            source = sources[-1 if part == "gradient" else 0]
            graph.edge(source, target_id, ltail=f"cluster_{part}", penwidth="3", **_ACROSS)
            continue
        for source in sources:
            if part == target.part == "gradient" and has_forward:
                # Gradients climb back up, beside the forward nodes that they belong to.
                graph.edge(target_id, source, dir="back")
            else:
                graph.edge(source, target_id, **({} if part == target.part else _ACROSS))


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
        while depth and len(collapsed(boxes, depth, (), unit)) > READABLE:
            depth -= 1
    return collapsed(boxes, integer("depth", depth, 0), opened, unit)


def to_dot(
    nodes_or_plan: Drawable | Plan,
    *,
    depth: int | None = None,
    expand: Sequence[str] = (),
    feed_shapes: FeedShapes | None = None,
    name: str | None = None,
) -> str:
    """The picture that `draw` would render, as text in Graphviz's DOT language.

    It takes `draw`'s keywords, and works without the Graphviz program.
    """
    import graphviz

    if isinstance(nodes_or_plan, Plan):
        boxes = _shown(plan_boxes(nodes_or_plan), depth, expand, "step")
    else:
        boxes = _shown(graph_boxes(Graph(nodes_or_plan, feed_shapes, name)), depth, expand, "node")
    spare = itertools.cycle(_OTHER_BACKENDS)
    used = sorted({name for box in boxes for name in box.backends})
    colours = {name: _BACKENDS.get(name) or next(spare) for name in used}
    ids = {box: f"n{index}" for index, box in enumerate(boxes)}
    font = {"fontname": "Helvetica", "fontsize": "11"}
    graph = graphviz.Digraph("hetu_bn", edge_attr={"arrowsize": "0.6"})
    graph.attr(
        compound="true", newrank="true", nodesep="0.25", ranksep="0.28", labeljust="l", **font
    )
    graph.attr("node", color="#888888", height="0.3", margin="0.1,0.05", **font)
    for part, background in _PARTS.items():
        if members := {box: ids[box] for box in boxes if box.part == part}:
            with graph.subgraph(name=f"cluster_{part}") as frame:
                frame.attr(label=part, style="filled", color="#cccccc", fillcolor=background)
                _add_boxes(frame, members, colours)
    _add_edges(graph, ids)
    if colours:
        with graph.subgraph(name="cluster_legend", edge_attr={"style": "invis"}) as legend:
            legend.attr(label="back ends", color="#cccccc")
            for index, (backend, colour) in enumerate(colours.items()):
                legend.node(f"k{index}", _label(backend), shape="box", style="filled", color=colour)
            legend.edges(itertools.pairwise(f"k{index}" for index in range(len(colours))))
    return str(graph.source)


class Picture:
    """What `draw` returns, so that a notebook shows it."""

    def __init__(self, kind: str, data: bytes) -> None:
        self._kind, self._data = kind, data

    def _repr_svg_(self) -> str | None:
        return self._data.decode() if self._kind == "svg" else None

    def _repr_png_(self) -> bytes | None:
        return self._data if self._kind == "png" else None


def draw(
    nodes_or_plan: Drawable | Plan,
    path: str | os.PathLike[str] | None = None,
    *,
    depth: int | None = None,
    expand: Sequence[str] = (),
    feed_shapes: FeedShapes | None = None,
    name: str | None = None,
) -> Picture:
    """Draws a graph or a plan with Graphviz, and returns a picture that a notebook shows.

    A name scope can collapse into one box. Where a scope holds many nodes, or there are no scopes,
    repeated blocks are found and treated as scopes: "block3", or "blocks1-4" for a run of them.

    Args:
        nodes_or_plan: An executor, one node, several, or the result of `Executor.plan`.
        path: A file to write, which ends in .svg or .png.
        depth: How many levels of scopes stay open. By default, as many as fit in 60 boxes.
        expand: Scopes to open whatever the depth, such as "stage1/block2".
        feed_shapes: A shape for each placeholder. A node whose shapes do not fit is red.
        name: One of the executor's lists of nodes. By default, all of them.
    """
    import graphviz

    kind = "svg" if path is None else Path(path).suffix[1:].lower()
    if kind not in ("svg", "png"):
        raise bad_argument("path", "a file name that ends in .svg or .png", path)
    text = to_dot(nodes_or_plan, depth=depth, expand=expand, feed_shapes=feed_shapes, name=name)
    try:
        data = graphviz.pipe("dot", kind, text.encode(), quiet=True)
    except graphviz.ExecutableNotFound:
        raise HetuError(f"Graphviz is not installed (no `dot` on the PATH); {INSTALL}") from None
    except graphviz.CalledProcessError as error:
        raise HetuError(f"Graphviz failed: {error.stderr.decode(errors='replace')}") from None
    if path is not None:
        Path(path).write_bytes(data)
    return Picture(kind, data)
