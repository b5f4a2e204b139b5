"""What the rewriting passes share: who reads what, replacing steps, and dropping dead ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from hetu_bn.backends.steps import Step, Value
from hetu_bn.graph.builtin import Builtin
from hetu_bn.planner.plan import Plan


def prune(steps: Sequence[Step], kept: Iterable[Value]) -> list[Step]:
    """The steps that matter, each told which of its outputs are needed."""
    needed = set(kept)
    live = []
    for step in reversed(steps):
        writes = bool(step.writes)
        step.needed = [writes or value in needed for value in step.outputs]
        if any(step.needed) or (isinstance(step.op, Builtin) and step.op.always_runs):
            live.append(step)
            needed.update(step.inputs)
    return live[::-1]


class Rewriter:
    """Changes take their place beside, or in place of, the steps that the plan had at the start."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.kept = set(plan.kept_values())
        self.readers: defaultdict[Value, dict[Step, None]] = defaultdict(dict)  # ordered sets
        self._places = {step: [step] for step in plan.steps}
        for step in plan.steps:
            self._connect(step)

    def each(self, *kinds: type) -> Iterable[Step]:
        """The steps with these ops, passing over any that are replaced meanwhile."""
        return (s for s, now in self._places.items() if isinstance(s.op, kinds) and s in now)

    def sole_reader(self, value: Value) -> Step | None:
        """The one step that reads this value, once, if nothing else needs it."""
        if value in self.kept or len(self.readers[value]) != 1:
            return None
        (reader,) = self.readers[value]
        return reader if reader.inputs.count(value) == 1 else None

    def insert_before(self, step: Step, *new: Step) -> None:
        at = self._places[step].index(step)
        self._places[step][at:at] = map(self._connect, new)

    def replace(self, step: Step, *new: Step) -> None:
        self.insert_before(step, *new)
        self._places[step].remove(step)
        for value in step.inputs:
            self.readers[value].pop(step, None)

    def finish(self) -> None:
        self.plan.steps = prune([step for now in self._places.values() for step in now], self.kept)

    def _connect(self, step: Step) -> Step:
        for value in step.inputs:
            self.readers[value][step] = None
        for value in step.outputs:
            value.producer = step
        return step
