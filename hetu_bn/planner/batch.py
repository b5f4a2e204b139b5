"""On a GPU, the same small work for every layer becomes one step.

Casts and reorders of the weights move to the start of the run. Those of the gradients, the running
statistics, and the copies that commit them move to its end. No other step changes its place.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from hetu_bn.backends.registry import choose
from hetu_bn.backends.shared.batching import MapKernel, batched
from hetu_bn.backends.steps import Step, Value
from hetu_bn.ops.base.planned import ReorderOp
from hetu_bn.planner.plan import Plan


def batch(plan: Plan) -> None:
    """Runs once every step has its kernel, and before values get their memory."""
    if not any(isinstance(step.kernel, MapKernel) for step in plan.steps):
        return
    copies = _commit_copies(plan)
    early = _from_variables(plan)
    late = {step: rank for step, rank in _for_the_commit(plan).items() if step not in early}
    others = [step for step in plan.steps if step not in early and step not in late]
    plan.steps = [
        *_joined(early, plan),
        *(step for step in others if step.phase != "commit"),
        *_joined(late, plan),
        *(step for step in others if step.phase == "commit"),
        *_joined(dict.fromkeys(copies, 0), plan),
    ]


def _can_join(step: Step) -> bool:
    """A step that touches a feed or a result would make the whole batch bind again in each run."""
    storages = {value.root.storage for value in (*step.inputs, *step.results)}
    return isinstance(step.kernel, MapKernel) and not storages & {"feed", "result"}


def _from_variables(plan: Plan) -> dict[Step, int]:
    """The maps that need only variables and make nothing larger, each ranked after its sources."""
    ranks: dict[Step, int] = {}
    made: dict[Value, int] = {}
    for step in filter(_can_join, plan.steps):
        roots = [value.root for value in step.inputs]
        largest = max((root.size for root in roots), default=0)
        known = all(root.storage == "variable" or root in made for root in roots)
        if known and all(value.size <= largest for value in step.outputs):
            ranks[step] = max((made.get(root, 0) for root in roots), default=0) + 1
            made.update(dict.fromkeys(step.outputs, ranks[step]))
    return ranks


def _for_the_commit(plan: Plan) -> dict[Step, int]:
    """The maps that only the commit waits for, each ranked before its readers."""
    ranks: dict[Step, int] = {}
    first_read: dict[Value, int] = {}
    needed_sooner = {value.root for value in plan.results if value}
    for step in reversed(plan.steps):
        roots = [value.root for value in step.inputs]
        if step.phase == "commit":
            continue
        if _can_join(step) and needed_sooner.isdisjoint(step.outputs):
            ranks[step] = min(first_read.get(value, 0) for value in step.outputs) - 1
            first_read.update({root: min(first_read.get(root, 0), ranks[step]) for root in roots})
        else:
            needed_sooner.update(roots)
    return dict(reversed(ranks.items()))


def _commit_copies(plan: Plan) -> list[Step]:
    """Steps in place of the copies into variables, which the runtime would make one by one."""
    steps = []
    for variable, value in plan.writes.items():
        if variable.device.kind == "gpu" and value.root.storage == "arena":
            with value.node.deriving():
                op = ReorderOp(name=variable.node.name)
            step = Step(op, [value], [variable.sibling(variable.layout)], variable.device, [])
            step.kernel, step.backend, _ = choose(step, plan.options)
            if isinstance(step.kernel, MapKernel):
                (written,), step.phase = step.outputs, "commit"
                written.base, written.producer, plan.writes[variable] = variable, step, written
                steps.append(step)
    return steps


def _joined(ranks: Mapping[Step, int], plan: Plan) -> list[Step]:
    """In the order of their ranks. Steps of one rank do not depend on each other."""
    groups: defaultdict[Hashable, list[Step]] = defaultdict(list)
    for step in sorted(ranks, key=ranks.__getitem__):
        assert isinstance(step.kernel, MapKernel)
        groups[ranks[step], step.device, step.op_type, step.kernel.key].append(step)
    steps = [batched(same, plan.options) if same[1:] else same[0] for same in groups.values()]
    for step in steps:
        for value in step.outputs:
            value.producer = step
    return steps
