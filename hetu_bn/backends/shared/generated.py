"""The rules of a back end that generates its kernels. They are the same for the CPU and a GPU."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from hetu_bn.backends.base import Backend, Rule, require
from hetu_bn.backends.shared import foreach
from hetu_bn.backends.shared.compose import compose, epilogue, memory_order
from hetu_bn.backends.shared.memo import once
from hetu_bn.backends.steps import (
    NO_KERNEL,
    Offer,
    Opaque,
    Options,
    Order,
    Step,
    Value,
    plain,
    strides,
)
from hetu_bn.core.devices import Call
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.kernels import ir
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.native import chain
from hetu_bn.kernels.program import Program, Store
from hetu_bn.ops.base.described import DescribedOp
from hetu_bn.ops.base.foreach import ForEachOp
from hetu_bn.ops.shape.slicing import ConcatenateOp, EmbedOp, box

Work = Sequence[tuple[Program, Sequence[Task]]]


class Launch(Protocol):
    """One program and its tasks, as a link package runs them."""

    scratch_bytes: int

    @property
    def implementation(self) -> str: ...

    def bind(self, arrays: Sequence[Any], scratch: Any) -> list[Call]: ...


@dataclasses.dataclass(frozen=True)
class Generator:
    launch: Callable[[Program, Sequence[Task], Options], Launch]
    # (call, array): a call that may be left out while the array's first 8 bytes are 0.
    if_flagged: Callable[[Call, Any], Call] = lambda call, flag: call

    def backend(self, name: str, device_kind: str) -> Backend:
        backend = Backend(name, device_kind)
        backend.generates, backend.fused = True, self.described
        backend.rule(DescribedOp)(self.described)
        backend.rule(ConcatenateOp)(self.concatenate)
        backend.rule(EmbedOp)(self.embed)
        backend.rule(ForEachOp)(self.for_each)
        return backend

    def kernel(self, step: Step, work: Work, options: Options, **details: Any) -> Offer:
        """The programs run one after the other."""
        launches = [self.launch(program, tasks, options) for program, tasks in work]

        def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
            arrays = [*inputs, *outputs]
            return chain([call for each in launches for call in each.bind(arrays, scratch)])

        kernel = Offer(bind, scratch_bytes=max(each.scratch_bytes for each in launches), **details)
        if len(launches) == 1:
            kernel.implementation = kernel.implementation or launches[0].implementation
        return kernel

    def described(self, op: Op, step: Step, options: Options) -> Offer:
        require(isinstance(op, DescribedOp), NO_KERNEL)
        made = once(compose, step, options)
        return self.kernel(
            step,
            [(made.program, [made.task])],
            options,
            implementation="" if made.reduces else "map",
            input_layouts=made.input_layouts,
            output_layouts=made.output_layouts,
            overwrites=made.overwrites,
        )

    def after(self, library: Rule, step: Step, options: Options) -> Offer:
        """A library's kernel for the step's op, then its bias and epilogue as one pass in place."""
        call, (out,) = step.unfused[0], step.outputs
        assert isinstance(call.op, Builtin)
        bare = call.op.variant(roles=call.op.roles[:2])
        first = library(bare, Step(bare, call.inputs[:2], [out], step.device, []), options)
        if not step.parts and len(step.inputs) == 2:
            return first
        order = first.output_layouts[0]
        assert not isinstance(order, Opaque)
        made = epilogue(step, order, first.input_layouts)
        last = self.kernel(step, [(made.program, [made.task])], options)

        def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
            return chain(
                [first.bind(inputs[:2], outputs, scratch), last.bind(inputs, outputs, scratch)]
            )

        layouts = {**made.input_layouts, **first.input_layouts}
        scratch_bytes = max(first.scratch_bytes, last.scratch_bytes)
        return Offer(bind, first.implementation, layouts, {0: order}, scratch_bytes)

    def copy(self, op: Op, step: Step, options: Options) -> Offer:
        """Between any two orders of the axes."""
        (x,), (out,) = step.inputs, step.outputs
        operands = [_operand(0, x, x.order), _operand(1, out, out.order)]
        task = Task(out.shape, plain(out.shape), out.order, operands)
        return self.kernel(step, [(_cast(x, out), [task])], options, implementation="copy")

    def concatenate(self, op: ConcatenateOp, step: Step, options: Options) -> Offer:
        (out,), pieces = step.outputs, step.inputs
        begins = [[0] * len(out.shape) for _ in pieces]
        ends = itertools.accumulate(piece.shape[op.axis] for piece in pieces)
        for begin, end in zip(begins[1:], ends, strict=False):
            begin[op.axis] = end
        return self._place(step, begins, [], options)

    def embed(self, op: EmbedOp, step: Step, options: Options) -> Offer:
        (x,), (out,) = step.inputs, step.outputs
        inside, order, margins = box(op.begin, x.shape), memory_order(step, out.shape), []
        for axis, part in enumerate(inside):
            for start, stop in (0, part.start), (part.stop, out.shape[axis]):
                shape = (*x.shape[:axis], stop - start, *out.shape[axis + 1 :])
                target = _operand(1, out, order, [*(p.start for p in inside[:axis]), start])
                if start < stop:
                    margins.append(Task(shape, plain(shape), order, [target]))
        fill = Program([Store(0, ir.number(op.fill, out.dtype.name))])
        return self._place(step, [[part.start for part in inside]], [(fill, margins)], options)

    def _place(
        self, step: Step, begins: Sequence[Sequence[int]], more: Work, options: Options
    ) -> Offer:
        """Copies each input to where it begins in the output."""
        (out,), count = step.outputs, len(step.inputs)
        order = memory_order(step, out.shape)
        tasks: defaultdict[Any, list[Task]] = defaultdict(list)
        for index, (x, begin) in enumerate(zip(step.inputs, begins, strict=True)):
            operands = [_operand(index, x, order), _operand(count, out, order, begin)]
            tasks[x.dtype].append(Task(x.shape, plain(x.shape), order, operands))
        work = [(_cast(step.inputs[t[0].operands[0].array], out), t) for t in tasks.values()]
        layouts = {
            "input_layouts": dict.fromkeys(range(count), order),
            "output_layouts": {0: order},
        }
        return self.kernel(step, [*work, *more], options, implementation="copy", **layouts)

    def for_each(self, op: ForEachOp, step: Step, options: Options) -> Offer:
        """All of the op's tensors in one launch for each pass."""
        layouts = {index: plain(value.shape) for index, value in enumerate(step.inputs)}
        details = {"implementation": op.implementation, "input_layouts": layouts, "atomic": True}
        return self.kernel(step, list(foreach.programs(op, step)), options, **details)


def _operand(position: int, value: Value, order: Order, begin: Sequence[int] = ()) -> Operand:
    steps: Shape = strides(value.shape, order, value.dtype.itemsize)
    return Operand(position, steps, sum(i * step for i, step in zip(begin, steps, strict=False)))


def _cast(source: Value, target: Value) -> Program:
    return Program([Store(1, ir.load(0, source.dtype.name).astype(target.dtype.name))])
