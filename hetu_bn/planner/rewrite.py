"""What the rewriting passes share: who reads what, replacing steps, and dropping dead ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from hetu_bn.graph.builtin import Builtin
from hetu_bn.ir import Step, Value
from hetu_bn.planner.plan import Plan


def writes_of(step: Step) -> tuple[int, ...]:
    return step.op.writes if isinstance(step.op, Builtin) else ()


def prune(steps: Iterable[Step], kept: Iterable[Value]) -> list[Step]:
    """The steps that matter, in order, each told which of its outputs are needed."""
    needed = set(kept)
    live = []
    for step in reversed(sorted(steps, key=lambda step: step.position)):
        writes = bool(writes_of(step))
        step.needed = [writes or value in needed for value in step.outputs]
        if any(step.needed) or (isinstance(step.op, Builtin) and step.op.always_runs):
            live.append(step)
            needed.update(step.inputs)
    return live[::-1]


class Rewriter:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.kept = set(plan.kept_values())
        # Dicts serve as ordered sets.
        self.steps: dict[Step, None] = {}
        self.readers: defaultdict[Value, dict[Step, None]] = defaultdict(dict)
        for step in plan.steps:
            self.add(step)

    def each(self, *kinds: type) -> Iterable[Step]:
        """The steps with these ops, passing over any that are replaced meanwhile."""
        return (s for s in list(self.steps) if isinstance(s.op, kinds) and s in self.steps)

    def sole_reader(self, value: Value) -> Step | None:
        """The one step that reads this value, once, if nothing else needs it."""
        if value in self.kept or len(self.readers[value]) != 1:
            return None
        (reader,) = self.readers[value]
        return reader if reader.inputs.count(value) == 1 else None

    def add(self, step: Step) -> None:
        self.steps[step] = None
        for value in step.inputs:
            self.readers[value][step] = None
        for value in step.outputs:
            value.producer = step

    def remove(self, step: Step) -> None:
        del self.steps[step]
        for value in step.inputs:
            self.readers[value].pop(step, None)

    def merge(self, members: Sequence[Step], merged: Step) -> bool:
        """Puts one step in place of several, if some member's position suits it."""
        if any(member.device != merged.device for member in members):
            return False
        after = max((v.producer.position for v in merged.inputs if v.producer), default=-1)
        readers = (r for value in merged.outputs for r in self.readers[value] if r not in members)
        before = min((reader.position for reader in readers), default=float("inf"))
        places = [member.position for member in members if after < member.position < before]
        if not places:
            return False
        merged.position = max(places)
        merged.nodes = [node for member in members for node in member.nodes]
        for member in members:
            self.remove(member)
        self.add(merged)
        return True

    def finish(self) -> None:
        self.plan.steps = prune(self.steps, self.kept)
