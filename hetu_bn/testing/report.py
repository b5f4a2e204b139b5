"""The back end or device that the table is run on, and the count of what it ran and declined."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hetu_bn.backends import registry
from hetu_bn.backends.base import Backend, Declined
from hetu_bn.backends.steps import NO_KERNEL, Options, Step
from hetu_bn.core.placement import Context
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.planned import ReorderOp, TransferOp
from hetu_bn.planner.plan import Plan
from hetu_bn.runtime.executor import Executor

FUSED = "fused steps"
NO_RULE = "no rule"


@dataclass
class Tally:
    """The steps of one op: how many the back end ran, and how many it declined, by reason."""

    ran: int = 0
    declined: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        reasons = [f"{reason} ({count})" for reason, count in self.declined.most_common(3)]
        others = len(self.declined) - len(reasons)
        return "; ".join([*reasons, *([f"{others} other reasons"] if others > 0 else [])])


class Report(list[str]):
    """The cases in which the back end ran a step. Print it for the steps of each op.

    Attributes:
        ops: By `op_type`, an object with the number of steps that `ran`, and a count of those
            that were `declined` for each reason.
    """

    def __init__(self, cases: Iterable[str], ops: dict[str, Tally]) -> None:
        super().__init__(cases)
        self.ops = dict(sorted(ops.items()))

    def __str__(self) -> str:
        known = {k: t for k, t in self.ops.items() if t.ran or t.declined.keys() - {NO_RULE}}
        width = max(map(len, ["op", *known]))
        lines = [f"{'op':{width}}    ran  declined  why"]
        for name, tally in known.items():
            lines.append(
                f"{name:{width}} {tally.ran:6} {tally.declined.total():9}  {tally}".rstrip()
            )
        if others := [name for name in self.ops if name not in known]:
            lines.append(f"no rule for {', '.join(others)}")
        return "\n".join(lines)


class Target:
    """Makes executors on the back end and device, and counts the steps of their plans."""

    def __init__(self, backend: str | None, device: Context) -> None:
        self.backend, self.device = backend, device
        names = [backend] if backend else [name for name in registry.DEFAULTS if name != "numpy"]
        found = (each for _, each in registry._candidates(device, names))
        self._backends = [each for each in found if each and self._is_tested(each.name)]
        self.ops: defaultdict[str, Tally] = defaultdict(Tally)
        self.kernels = 0  # how many steps have run, without the copies to and on the device
        self._used: set[object] = set()  # rules

    def _is_tested(self, name: str) -> bool:
        return name == self.backend if self.backend else name not in ("numpy", "device")

    def executor(
        self, nodes: Sequence[Op], optimize: bool = True, threads: int | None = None
    ) -> Executor:
        """A seeded executor."""
        backends = None if self.backend is None else [self.backend]
        return Executor(
            nodes,
            ctx=self.device,
            seed=0,
            backends=backends,
            optimize=optimize,
            num_threads=threads,
        )

    def covers(self, step: Step) -> bool:
        """Whether the step is one that is being tested."""
        return step.device == self.device and self._is_tested(step.backend)

    def ops_of(self, plan: Plan) -> tuple[set[str], set[str]]:
        """The ops that the back end runs in this plan, and those that its rules do not get."""
        ran, others = set[str](), set[str]()
        for step in (*plan.prepare, *plan.steps):
            for part in step.unfused:
                if not isinstance(part.op, TransferOp) and self._rules(part):
                    (ran if self.covers(step) else others).add(part.op_type)
        return ran, others

    def _rules(self, step: Step) -> list[Backend]:
        return [backend for backend in self._backends if backend.rule_for(step)]

    def note(self, plan: Plan) -> None:
        """Counts the steps of a plan."""
        for step in (*plan.prepare, *plan.steps):
            is_copy = isinstance(step.op, ReorderOp | TransferOp)
            if self.covers(step):
                self.kernels += not is_copy
                self._used.add(
                    next(b.rule_for(step) for b in self._backends if b.name == step.backend)
                )
                for part in step.unfused:
                    self.ops[part.op_type].ran += 1
                if step.parts:
                    self.ops[FUSED].ran += 1
            elif not is_copy and step.backend != "device":
                for part in step.unfused:
                    self.ops[part.op_type].declined[self._reason(part, plan.options)] += 1

    def _reason(self, step: Step, options: Options) -> str:
        """A plan keeps only one reason for a fused step, so this asks again for each op."""
        reasons = []
        for backend in self._backends:
            if rule := backend.rule_for(step):
                try:
                    rule(step.op, step, options)
                    reasons.append("it was part of another back end's step")
                except Declined as declined:
                    reasons.append(str(declined))
        return "; ".join(dict.fromkeys(r for r in reasons if r != NO_KERNEL)) or NO_RULE

    def idle_rules(self, is_whole: bool) -> list[str]:
        """The rules from other packages that have run no step, each with its reasons.

        One that has declined nothing counts only if the table `is_whole`, with all its draws.
        """
        idle = []
        for backend in (each for each in self._backends if each.name not in registry.DEFAULTS):
            rules = {k.__name__: rule for k, rule in backend._rules.items() if _is_in_the_table(k)}
            for name, rule in {**rules, FUSED: backend.fused}.items():
                reasons = str(self.ops.get(name, ""))
                if rule and rule not in self._used and (reasons or is_whole):
                    idle.append(f"the rule for {name} never ran{reasons and f': {reasons}'}")
        return idle


def _is_in_the_table(kind: type) -> bool:
    """Users' own ops are not, nor the importers' own, nor the ops between ranks."""
    between_ranks = kind.__name__.startswith(("AllReduce", "AllGather", "Agree"))
    is_ours = kind.__module__.startswith(("hetu_bn.ops.", "hetu_bn.planner."))
    return is_ours and not between_ranks
