"""From steps whose ops are described, fused or alone, to one program over their arrays."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hetu_bn.backends.steps import Layout, Opaque, Options, Order, Step, Value, plain, strides
from hetu_bn.core.shapes import Shape
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr, Level
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.program import Program, Store
from hetu_bn.ops.base.described import DescribedOp, Domain
from hetu_bn.ops.nn.convolution import ConvolutionPass


def domain_of(step: Step) -> Domain:
    assert isinstance(step.op, DescribedOp)
    return step.op.domain([x.shape for x in step.inputs], [y.shape for y in step.outputs])


def long_axes(shape: Shape) -> Shape:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


class Space(NamedTuple):
    """What the steps of one kernel run over: all of it, or one value for each channel."""

    shape: Shape
    reduced: Shape | None  # as in Domain, without axes of size 1

    @classmethod
    def of(cls, domain: Domain) -> "Space":
        if domain.reduced is None:
            return cls(domain.shape, None)
        return cls(domain.shape, tuple(a for a in long_axes(domain.shape) if a in domain.reduced))

    @property
    def kept(self) -> Shape:
        reduced = self.reduced
        return (
            () if reduced is None else tuple(a for a in long_axes(self.shape) if a not in reduced)
        )

    def axes(self, domain: Domain, form: Shape) -> Shape:
        """The axes here that a value of this form, in a step with this domain, runs along."""
        own = long_axes(form[len(form) - len(domain.shape) :])
        if domain.shape == self.shape:
            return own
        places = dict(zip(long_axes(domain.shape), self.kept, strict=True))
        return tuple(places[axis] for axis in own)


def memory_order(step: Step, shape: Shape) -> Order:
    """The order for an output: that of the largest input of its rank, so that none is copied."""
    likes = (part.like for part in step.unfused if part.like)
    models = [x for x in (*step.inputs, *likes) if len(x.shape) == len(shape)]
    best = max(models, key=lambda x: (x.size, not x.has_layout(plain(x.shape))), default=None)
    return plain(shape) if best is None else best.order


class Composition(NamedTuple):
    """A step as one program. Its inputs and outputs go by their positions."""

    program: Program
    task: Task
    reduces: bool
    input_layouts: Mapping[int, Layout]
    output_layouts: Mapping[int, Layout]
    overwrites: Mapping[int, Sequence[int]]


class Composer:
    """Collects the operands and expressions of described steps, taken in order.

    Operands refer to the step's inputs and then its outputs, by position.
    """

    def __init__(self, step: Step, space: Space, order: Order) -> None:
        self.space, self.order = space, order
        self.values: dict[Value, Any] = {}  # an expression, or a list of them
        self.operands: list[Operand] = []
        self.stores: list[Store] = []
        self.layouts: dict[Value, Order] = {}
        self._loads: dict[Operand, Expr] = {}
        self._positions = {v: i for i, v in reversed(list(enumerate(step.inputs + step.outputs)))}
        self._results = set(step.results)

    def add(self, part: Step) -> None:
        assert isinstance(part.op, DescribedOp)
        domain = domain_of(part)
        pairs = zip(part.inputs, domain.inputs, strict=True)
        inputs = [self.values.get(x) or self.load(x, domain, form) for x, form in pairs]
        results = part.op.describe(inputs, part.outputs[0].dtype.name, domain.channel_size)
        for value, form, result in zip(part.outputs, domain.outputs, results, strict=True):
            self.define(value, domain, form, result)

    def define(self, value: Value, domain: Domain, form: Shape, result: Any) -> None:
        """Rounded to the value's type even if it is not stored, so that fusion changes nothing."""
        rows = [
            row.astype(value.dtype.name)
            for row in ([result] if isinstance(result, Expr) else result)
        ]
        self.values[value] = rows[0] if isinstance(result, Expr) else rows
        if value in self._results:
            level = Level.ELEMENT if self._is_whole(domain, form) else Level.CHANNEL
            for row, operand in zip(rows, self._operands(value, domain, form), strict=True):
                self.stores.append(Store(len(self.operands), row, level))
                self.operands.append(operand)

    def finish(self, step: Step) -> Composition:
        program, (shape, reduced) = Program(self.stores), self.space
        # An unused operand gets strides of 0, or it could keep loops from being merged.
        operands = [
            operand if index in program.types else operand._replace(strides=(0,) * len(shape))
            for index, operand in enumerate(self.operands)
        ]
        task = Task(shape, plain(shape) if reduced is None else reduced, self.order, operands)
        inputs, outputs = (
            {i: self.layouts[value] for i, value in enumerate(values) if value in self.layouts}
            for values in (step.inputs, step.outputs)
        )
        donors = _overwrites(step, program, task)
        return Composition(program, task, reduced is not None, inputs, outputs, donors)

    def _is_whole(self, domain: Domain, form: Shape) -> bool:
        return self.space.axes(domain, form) == long_axes(self.space.shape)

    def _layout(self, value: Value, is_cropped: bool) -> Order:
        """The value's order in memory. One of full size gets the order of the kernel's loops."""
        if value.shape == self.space.shape or (is_cropped and len(value.shape) == len(self.order)):
            return self.layouts.setdefault(value, self.order)
        return self.layouts.setdefault(value, value.order)

    def load(self, value: Value, domain: Domain, form: Shape) -> Any:
        by_channel = set(self.space.axes(domain, form)) <= set(self.space.kept)
        level = Level.CHANNEL if by_channel and not self._is_whole(domain, form) else Level.ELEMENT
        operands = self._operands(value, domain, form)
        for operand in operands:
            if operand not in self._loads:
                self._loads[operand] = ir.load(len(self.operands), value.dtype.name, level)
                self.operands.append(operand)
        loads = [self._loads[operand] for operand in operands]
        return loads if len(form) > len(domain.shape) else loads[0]

    def _operands(self, value: Value, domain: Domain, form: Shape) -> list[Operand]:
        """One for each row of the value."""
        is_cropped = domain.box is not None and value not in self.values
        steps = strides(value.shape, self._layout(value, is_cropped), value.dtype.itemsize)
        offsets, sizes = [0], value.shape
        if domain.box and is_cropped:
            spans = [part.indices(size) for part, size in zip(domain.box, sizes, strict=True)]
            offsets = [sum(span[0] * step for span, step in zip(spans, steps, strict=True))]
            steps, sizes = tuple(s[2] * step for s, step in zip(spans, steps, strict=True)), form
        elif len(form) > len(domain.shape):
            offsets, steps, sizes = [row * steps[0] for row in range(form[0])], steps[1:], sizes[1:]
        by_axis = dict(
            zip(self.space.axes(domain, form), (steps[a] for a in long_axes(sizes)), strict=True)
        )
        along = tuple(by_axis.get(axis, 0) for axis in range(len(self.space.shape)))
        return [Operand(self._positions[value], along, offset) for offset in offsets]


def compose(step: Step, options: Options) -> Composition:
    spaces = [Space.of(domain_of(part)) for part in step.unfused]
    space = next((each for each in spaces if each.reduced is not None), spaces[0])
    composer = Composer(step, space, memory_order(step, space.shape))
    for part in step.unfused:
        composer.add(part)
    return composer.finish(step)


def epilogue(
    step: Step, order: Order, layouts: Mapping[int, Layout], result: Expr | None = None
) -> Composition:
    """The bias and the maps that follow a convolution or a product, whose inputs have `layouts`.

    They start from `result` or, without one, from what the step's output holds.
    """
    (call, *maps), (out,) = step.unfused, step.outputs
    composer, rank = Composer(step, Space(out.shape, None), order), len(out.shape)
    for index, layout in layouts.items():
        if not isinstance(layout, Opaque):
            composer.layouts[call.inputs[index]] = layout
    domain = Domain(out.shape, None, [], [])
    value = (result or composer.load(out, domain, out.shape)).real
    for bias in call.inputs[2:]:
        form = (1,) * (rank - len(bias.shape)) + bias.shape
        if isinstance(call.op, ConvolutionPass):
            form = (1, bias.size, *[1] * (rank - 2))
        value += composer.load(bias, domain, form).astype(value.dtype)
    composer.define(call.outputs[0], domain, out.shape, value)
    for part in maps:
        composer.add(part)
    return composer.finish(step)


def _overwrites(step: Step, program: Program, task: Task) -> Mapping[int, Sequence[int]]:
    """For each output, the inputs that are read only where and before it is written."""
    uses = defaultdict(list)
    for index, operand in enumerate(task.operands):
        if index in program.types:
            uses[operand.array].append(index)
    count, elementwise = len(step.inputs), program.element_operands

    def may_share(stored: int, loaded: int) -> bool:
        alike = task.operands[stored][1:] == task.operands[loaded][1:]
        return alike and loaded in elementwise and program.may_share(stored, loaded)

    def is_donor(output: int, value: Value) -> bool:
        pairs = list(itertools.product(uses[count + output], uses[step.inputs.index(value)]))
        return bool(pairs) and all(itertools.starmap(may_share, pairs))

    return {
        output: [index for index, value in enumerate(step.inputs) if is_donor(output, value)]
        for output in range(len(step.outputs))
    }
