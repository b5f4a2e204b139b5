"""What ran where under `torch.compile`, and why."""

import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from hetu_bn.core.tables import Table

OURS = ""  # in place of a reason why PyTorch runs something
_MOST_OPS = 4  # named in one row


@dataclass(eq=False)
class Part:
    """Ops of a graph that run in one place. `runs` counts a segment's calls, by their reason."""

    ops: list[str]
    line: str
    reason: str = OURS
    runs: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False)
class GraphReport:
    """One of Dynamo's graphs. It is listed for as long as Dynamo keeps that graph."""

    ending: str  # the graph break, unless its function returns
    parts: list[Part] = field(default_factory=list)

    def __post_init__(self) -> None:
        _graphs[next(_numbers)] = self


_numbers = itertools.count()
_graphs: weakref.WeakValueDictionary[int, GraphReport] = weakref.WeakValueDictionary()


def compile_report() -> Table:
    """What has run where under `torch.compile(..., backend="hetu_bn")`, and why.

    The table has rows for each graph that PyTorch has captured: one for each run of ops that
    hetu_bn computes together, and one for each reason why ops stay with PyTorch. Graph breaks are
    listed below it.

    Example:
        model = torch.compile(model, backend="hetu_bn")
        model(images)
        print(ht.compile_report())
    """
    rows, notes = [], []
    for number, graph in enumerate(list(_graphs.values()), 1):
        left: dict[str, Part] = {}
        for part in graph.parts:
            if part.reason:
                left.setdefault(part.reason, Part([], part.line)).ops += part.ops
            for reason, count in part.runs.items():
                where = "PyTorch" if reason else "hetu_bn"
                rows.append([number, where, count, _counted(part.ops), reason, part.line])
        rows += [[number, "PyTorch", "", _counted(p.ops), why, p.line] for why, p in left.items()]
        if graph.ending:
            notes.append(f"graph {number} ends at a graph break: {graph.ending}")
    header = ["graph", "runs on", "calls", "ops", "why", "first at"]
    return Table.of(header, rows, ["graph", "calls"], notes if rows else ["nothing has run yet"])


def _counted(ops: Sequence[str]) -> str:
    common = Counter(ops).most_common(_MOST_OPS)
    rest = len(ops) - sum(count for _, count in common)
    named = ", ".join(f"{count} {op}" if count > 1 else op for op, count in common)
    return f"{named} and {rest} more" if rest else named
