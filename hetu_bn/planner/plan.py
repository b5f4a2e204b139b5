"""The plan: the steps of one kind of run, and where every value lives."""

from dataclasses import dataclass, field

from hetu_bn.backends.steps import Options, Step, Value
from hetu_bn.core.placement import Context
from hetu_bn.core.tables import Table
from hetu_bn.graph.names import Names, names_for
from hetu_bn.graph.node import Op
from hetu_bn.planner.table import plan_table


@dataclass(eq=False, repr=False)
class Plan:
    """What an executor runs for one list of nodes, set of feed shapes and mode.

    `Executor.plan` returns it, and printing it gives a table. `steps` lists the kernel calls in
    order, each with `op_type`, `backend`, `implementation`, `fallback_reason` and `nodes`.
    `peak_bytes` is the memory that a run needs beside its feeds and variables.
    """

    options: Options
    training: bool
    steps: list[Step] = field(default_factory=list)
    # Steps that derive values from weights, and run again only when variables change.
    prepare: list[Step] = field(default_factory=list)
    feeds: dict[Op, Value] = field(default_factory=dict)
    results: list[Value | None] = field(default_factory=list)
    # For each variable that the run writes, its new value.
    writes: dict[Value, Value] = field(default_factory=dict)
    # Running statistics that the run leaves alone. It may still be the first to tell their size.
    spared: list[Value] = field(default_factory=list)
    # Outputs that say what to warn about; their step's op has `warnings(array)`.
    reports: list[Value] = field(default_factory=list)
    arena_bytes: dict[Context, int] = field(default_factory=dict)
    peak_bytes: int = 0
    names: Names = field(default_factory=names_for)  # those of the executor that is planning

    def kept_values(self) -> list[Value]:
        """The values that are read after the last step."""
        fetched = [value for value in self.results if value is not None]
        return [*fetched, *self.writes.values(), *self.reports]

    def __repr__(self) -> str:
        mode = "training" if self.training else "inference"
        return f"<{mode} plan: {len(self.steps)} steps, peak {self.peak_bytes:,} bytes>"

    def __str__(self) -> str:
        return str(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def _table(self) -> Table:
        steps = [*self.prepare, *self.steps]
        return plan_table(steps, self.options, self.names, repr(self).strip("<>"))
