"""Gives each step a kernel and each value a layout, with copies wherever neighbours disagree."""

from hetu_bn.backends.registry import NoKernel, choose
from hetu_bn.backends.steps import (
    NO_KERNEL,
    Layout,
    Opaque,
    Options,
    Refusal,
    Step,
    Value,
    plain,
    reshapable_order,
    reshaped_order,
)
from hetu_bn.core.placement import HOST, Context
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.planned import ReorderOp, TransferOp
from hetu_bn.ops.base.views import ReshapeOp, TransposeOp
from hetu_bn.planner.memory import is_small
from hetu_bn.planner.plan import Plan


def select(plan: Plan) -> None:
    steps, plan.steps = plan.steps, []
    selector = _Selector(plan)
    for step in steps:
        if isinstance(step.op, ReshapeOp | TransposeOp):
            selector.add_view(step)
        elif refusals := _needs_the_host(step, plan.options):
            selector.add_on_host(step, refusals)
        else:
            selector.add(step)
    plan.results = [value and selector.as_result(value) for value in plan.results]
    for variable, value in plan.writes.items():
        plan.writes[variable] = selector.convert(value, variable.layout, variable.device)
    if plan.options.optimize and not plan.options.staged:
        _write_variables_in_place(plan)


def _needs_the_host(step: Step, options: Options) -> list[Refusal]:
    """Why the step's own device cannot run it. The CPU runs every op, and a GPU every built-in."""
    if step.device == HOST or (step.device.kind == "gpu" and isinstance(step.op, Builtin)):
        return []
    try:
        choose(step, options)
    except NoKernel as error:
        declined = [refusal for refusal in error.refusals if refusal.reason != NO_KERNEL]
        outcome = f"no back end runs this op on {step.device}, so it runs on the CPU"
        return [Refusal(None, outcome), *declined]
    return []


class _Selector:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.copies: dict[Value, list[Value]] = {}

    def add(self, step: Step) -> None:
        is_copy = isinstance(step.op, ReorderOp | TransferOp)
        if not is_copy:
            for index, value in enumerate(step.inputs):
                step.set_input(index, self.convert(value, value.order, step.device))
        step.kernel, step.backend, step.refusals = choose(step, self.plan.options)
        if not is_copy:
            for index, layout in step.kernel.input_layouts.items():
                step.set_input(index, self.convert(step.inputs[index], layout, step.device))
            for index, layout in step.kernel.output_layouts.items():
                step.outputs[index].layout = layout
            # Later steps may take their layout from a value that only this kernel sees.
            for value in {y for part in step.parts for y in part.outputs} - {*step.outputs}:
                if value.shape == step.outputs[0].shape:
                    value.layout = step.outputs[0].order
        from_weights = all(value.root.storage in ("variable", "prepared") for value in step.inputs)
        if self.plan.options.prepares and step.preparable and from_weights:
            step.phase = "prepare"
            for value in step.outputs:
                value.storage = "prepared"
        (self.plan.prepare if step.phase == "prepare" else self.plan.steps).append(step)

    def add_on_host(self, step: Step, refusals: list[Refusal]) -> None:
        step.device = HOST
        for value in step.outputs:
            value.device = HOST
        self.add(step)
        step.refusals = refusals

    def add_view(self, step: Step) -> None:
        (source,), (view,) = step.inputs, step.outputs
        source = self.convert(source, source.order, step.device)
        if isinstance(step.op, TransposeOp):
            permutation = step.op.permutation(len(view.shape))
            view.layout = tuple(permutation.index(axis) for axis in source.order)
        else:
            if reshaped_order(source, view.shape) is None:
                source = self.convert(source, reshapable_order(source, view.shape), step.device)
            view.layout = reshaped_order(source, view.shape) or plain(view.shape)
        view.base = source.root
        view.producer = source.producer
        if source.producer is not None:
            known = source.producer.nodes[-len(step.nodes) :]
            source.producer.nodes += [node for node in step.nodes if node not in known]

    def convert(self, value: Value, layout: Layout, device: Context) -> Value:
        """The value in this layout on this device. Each copy is made once for all its readers."""
        if value.device != device:
            layout_there = plain(value.shape)
            source = self.convert(value, layout_there, value.device)
            value = self._shared_copy(TransferOp, source, layout_there, device)
        if value.has_layout(layout):
            return value
        if isinstance(layout, Opaque) and isinstance(value.layout, Opaque):
            value = self.convert(value, value.order, device)
        return self._shared_copy(ReorderOp, value, layout, device)

    def as_result(self, value: Value) -> Value:
        """A large result is computed straight into the caller's array, which nothing may share."""
        value = self.convert(value, plain(value.shape), value.device)
        if is_small(value):
            return value
        is_stored = any(new.root is value.root for new in self.plan.writes.values())
        if value.root.storage != "arena" or is_stored:
            value = self._copy(ReorderOp, value, value.layout, value.device, preparable=False)
        value.root.storage = "result"
        return value

    def _shared_copy(self, kind: type[Op], value: Value, layout: Layout, device: Context) -> Value:
        copies = self.copies.setdefault(value, [])
        for copy in copies:
            if copy.device == device and copy.has_layout(layout):
                return copy
        copies.append(self._copy(kind, value, layout, device, preparable=True))
        return copies[-1]

    def _copy(
        self, kind: type, value: Value, layout: Layout, device: Context, preparable: bool
    ) -> Value:
        copy = value.sibling(layout, device)
        with value.node.deriving():
            op = kind(name=value.node.name)
        # A transfer runs on whichever of its two devices is not the CPU.
        runs_on = value.device if device.kind == "cpu" else device
        copy.producer = Step(op, [value], [copy], runs_on, [], preparable=preparable)
        self.add(copy.producer)
        return copy


def _write_variables_in_place(plan: Plan) -> None:
    """Moves updates that cannot fail or be interrupted to the commit, which saves a copy."""
    variable_of = {value: variable for variable, value in plan.writes.items()}
    changed: set[Value] = set()  # by the commit so far; staged values are copied at its very end
    inputs = (value for step in plan.steps for value in step.inputs)
    read = {value.root for value in (*inputs, *plan.results) if value}
    for step in plan.steps:
        written = set(step.writes)
        if not (written and step.kernel and step.kernel.atomic):
            continue
        # Results and other steps are read before the commit, when it would not have run yet.
        if not all(value in variable_of and value not in read for value in step.outputs):
            continue
        # It must not read a variable that an earlier part of the commit, or it itself, changes.
        own = {variable_of[value] for value in step.outputs}
        others = (value for index, value in enumerate(step.inputs) if index not in written)
        if any(value.root in changed or value.root in own for value in others):
            continue
        changed |= own
        step.phase = "commit"
        for value in step.outputs:
            value.base = variable_of[value]
    plan.steps.sort(key=lambda step: step.phase == "commit")
