"""Turns nodes into steps: resolves the mode, infers shapes, and folds away shape-only edges."""

import operator
from collections.abc import Iterable, Mapping, Sequence

from hetu_bn.backends.steps import Options, Step, Value, plain
from hetu_bn.core.errors import FeedError, GraphError, ShapeError
from hetu_bn.core.placement import Context, device_of
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.names import name_of
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import Leaf, VariableOp
from hetu_bn.ops.base.structure import BundleOp, SelectOp
from hetu_bn.ops.base.views import ReshapeOp
from hetu_bn.ops.base.writes import EffectOp, KeepUpdatesOp, LatestOp, WriteInModeOp, WriteOp
from hetu_bn.planner.memory import require_fits
from hetu_bn.planner.mode import is_training, only_inspects
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import prune


def lower(
    fetches: Sequence[Op], shapes: Mapping[Op, Shape], inference: bool | None, options: Options
) -> Plan:
    """`shapes` covers the feeds, and the variables that exist already."""
    order = topo_sort(fetches, shapes.__contains__)
    plan = Plan(options, is_training(order, inference))
    lowering = _Lowering(plan, shapes, only_inspects(order, inference))
    effects = (node for node in fetches if isinstance(node, EffectOp))
    left_out = {w for node in effects for w in node.left_out(node in options.accumulating)}
    for node in sorted(order, key=lambda node: node.id):
        if node in left_out:
            lowering.check_shapes(node)
        else:
            lowering.add(node, node)
    plan.results = [next(iter(lowering.values[node]), None) for node in fetches]
    lowering.add_updates()
    return plan


class _Lowering:
    def __init__(self, plan: Plan, shapes: Mapping[Op, Shape], inspects: bool) -> None:
        self.plan = plan
        self.shapes = shapes
        self.inspects = inspects  # so the layers keep their state as it is
        self.values: dict[Op, list[Value]] = {}
        self.latest: dict[Op, Value] = {}  # what modules have written to variables so far
        self.updating: list[Value] = []  # results whose steps update state, read or not

    def device(self, node: Op) -> Context:
        return device_of(node.ctx or self.plan.options.device)

    def add(self, node: Op, owner: Op) -> None:
        """`owner` is the user's node on whose behalf this one is there."""
        if isinstance(node, Leaf):
            self.values[node] = [self._leaf(node)]
            return
        input_shapes = self._input_shapes(node)
        shapes = self._output_shapes(node, input_shapes)
        if isinstance(node, WriteInModeOp | KeepUpdatesOp) and node.training == self.plan.training:
            value = self.values[node.inputs[-1]][0]
            if isinstance(node, WriteInModeOp):
                self.latest[node.inputs[0]] = value
            else:
                self.updating.append(value)
        if isinstance(node, LatestOp) and node.inputs[0] in self.latest:
            self.values[node] = [self.latest[node.inputs[0]]]
        elif isinstance(node, WriteInModeOp) and self.inspects:
            self.values[node] = self.values[node.inputs[0]]
        elif isinstance(node, SelectOp):
            self._select(node, shapes[0], owner)
        elif isinstance(node, BundleOp):
            self.values[node] = [self.values[source][0] for source in node.inputs]
        elif isinstance(node, EffectOp):
            for writer in filter(self.values.__contains__, node.writers):
                self._credit(self.values[writer][0], owner)
            self.values[node] = []
        elif (stand_in := self._resolve(node, input_shapes, shapes)) is not node:
            self.values[node] = self._add_subgraph(stand_in, owner)
            if node is owner:  # a part of it, such as an idle cast, may resolve to its input
                self._credit(self.values[node][0], owner)
        else:
            inputs = [self.values[source][0] for source in node.value_inputs]
            self.values[node] = self._emit(node, inputs, shapes, owner)

    def check_shapes(self, node: Op) -> None:
        self._output_shapes(node, self._input_shapes(node))

    def add_updates(self) -> None:
        """Adds the writes that go with the live steps, and chains writes to the same variable."""
        plan = self.plan
        writers = {step: step.op.id for step in plan.steps if step.writes}
        plan.steps = prune(plan.steps, [*plan.kept_values(), *self.updating])
        for step in list(plan.steps):
            if isinstance(step.op, Builtin):
                with step.op.deriving("update"):
                    update = step.op.updates()
                if update is not None and update.keeps_layer_state and self.inspects:
                    plan.spared += [self.values[update.inputs[i]][0] for i in update.writes]
                elif update is not None:
                    self._add_subgraph(update, update)
                    writers[plan.steps[-1]] = step.op.id
        # What reads other variables goes first, so that it can write in place before they change.
        last = sorted(
            writers,
            key=lambda s: (not (isinstance(s.op, Builtin) and s.op.reads_variables), writers[s]),
        )
        plan.steps = [*(step for step in plan.steps if step not in writers), *last]
        for step in last:
            for index, output in zip(step.writes, step.outputs, strict=False):
                variable = step.inputs[index]
                if variable in plan.writes:
                    _refuse_after_assignment(variable, plan.writes[variable], step)
                step.inputs[index] = plan.writes.get(variable, variable)
                plan.writes[variable] = output
        for step in plan.steps:
            if isinstance(step.op, Builtin):
                plan.reports += [step.outputs[index] for index in step.op.reports]
        plan.steps = prune(plan.steps, plan.kept_values())

    def _add_subgraph(self, root: Op, owner: Op) -> list[Value]:
        for node in topo_sort([root], self.values.__contains__):
            if node not in self.values:
                self.add(node, owner)
        return self.values[root]

    def _resolve(self, node: Op, input_shapes: list[Shape], shapes: Sequence[Shape]) -> Op:
        if not isinstance(node, Builtin):
            return node
        with node.deriving():
            return node.resolve(input_shapes, shapes[0], self.plan.training)

    def _input_shapes(self, node: Op) -> list[Shape]:
        shapes = [values[0].shape if values else () for values in map(self.values.get, node.inputs)]
        if node.output_index:
            shapes[0] = self.values[node.inputs[0]][node.output_index].shape
        return shapes

    def _output_shapes(self, node: Op, input_shapes: list[Shape]) -> Sequence[Shape]:
        if isinstance(node, Builtin):
            return node.checked_shapes(input_shapes)
        try:
            shapes = [_as_sizes(shape) for shape in node.output_shapes(input_shapes)]
        except GraphError:
            raise
        except (AssertionError, ValueError, TypeError, IndexError) as error:
            problem = f"infer_shape({input_shapes}) gave no shape: {error!r}"
            raise node.error(ShapeError, problem) from error
        return shapes

    def _leaf(self, node: Leaf) -> Value:
        is_variable = isinstance(node, VariableOp)
        if node in self.shapes:
            shape = self.shapes[node]
        elif is_variable:
            (shape,) = node.checked_shapes(self._input_shapes(node))
        else:
            raise node.error(FeedError, "this run needs a value for it in feed_dict")
        if node.declared_shape is not None and node.declared_shape != shape:
            raise node.error(ShapeError, f"expected shape {node.declared_shape}, got {shape}")
        value = Value(shape, node.dtype, self.device(node), node, plain(shape))
        value.storage = "variable" if is_variable else "feed"
        if not is_variable:
            self.plan.feeds[node] = value
        return value

    def _select(self, node: SelectOp, shape: Shape, owner: Op) -> None:
        value = self.values[node.inputs[0]][node.output_index]
        self._credit(value, owner)
        if value.shape != shape:
            with node.deriving():
                (value,) = self._emit(ReshapeOp(node, to=shape), [value], [shape], owner)
        self.values[node] = [value]

    def _credit(self, value: Value, owner: Op) -> None:
        """Lists the node among those that the value's step computes."""
        step = value.producer
        is_the_users = not (isinstance(owner, Builtin) and owner.keeps_layer_state)
        if step and step.nodes[-1] is not owner and is_the_users:
            step.nodes.append(owner)

    def _emit(self, op: Op, inputs: list[Value], shapes: Sequence[Shape], owner: Op) -> list[Value]:
        device = self.device(op)
        step = Step(op, inputs, [], device, [owner])
        for shape, dtype in zip(shapes, op.dtypes, strict=True):
            step.outputs.append(Value(shape, dtype, device, owner, plain(shape), step))
        require_fits(step.outputs[0])
        models = (op.inputs[i] for i in op.shape_inputs if i < len(op.inputs))
        step.like = next((self.values[node][0] for node in models), None)
        step.preparable = isinstance(op, Builtin) and op.preparable
        self.plan.steps.append(step)
        return step.outputs


def _refuse_after_assignment(variable: Value, earlier: Value, step: Step) -> None:
    """Updates of one variable build on each other, but an assignment would undo one of them."""
    assert earlier.producer is not None
    first = earlier.producer.op
    if WriteOp in (type(first), type(step.op)):  # and not a module's `ForwardWriteOp`
        problem = f"this run writes it twice, by an assignment\n  {first.origin}\nand by a write"
        raise GraphError(f"variable {name_of(variable.node)!r}: {problem}\n  {step.op.origin}")


def _as_sizes(shape: Iterable[int]) -> Shape:
    sizes = tuple(map(operator.index, shape))
    if any(size < 0 for size in sizes):
        raise ValueError(f"{sizes} has a negative size")
    return sizes
