"""The rules for reading and writing at positions. They are the same for the CPU and a GPU."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpu_links.calls import aligned
from hetu_bn.backends.base import Backend
from hetu_bn.backends.shared.generated import Generator
from hetu_bn.backends.shared.pooling import max_pooling
from hetu_bn.backends.steps import Offer, Options, Order, Step, Value, plain
from hetu_bn.core.devices import Call, open_device
from hetu_bn.core.dtypes import FLOAT64, Array
from hetu_bn.kernels import ir
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.native import chain
from hetu_bn.kernels.program import Program, Store
from hetu_bn.kernels.take import Extents, Move
from hetu_bn.ops.nn.pooling import MaxPool2dGatherOp
from hetu_bn.ops.shape.take import (
    POSITION,
    AtPositionsOp,
    MergeRowsOp,
    PositionsOp,
    PutRowsOp,
    ScatterAddOp,
    TakeOp,
)


def _extents(table: Value, rows: Value, axis: int, order: Order) -> Extents:
    at = order.index(axis)
    outer, inner = (
        math.prod(rows.shape[a] for a in axes) for axes in (order[:at], order[at + 1 :])
    )
    return Extents(outer, table.shape[axis], rows.shape[axis], inner)


def _positions_program(op: PositionsOp, dtype: str) -> Program:
    """Stores the positions, with 0 for a bad index; whether there is one; and the largest."""
    index, (low, high) = ir.load(0, dtype).wide, map(ir.parameter, op.bounds)
    valid = (index >= low) & (index <= high) & ir.floor(index).eq(index)
    position = ir.select(valid, ir.select(index < 0, index + ir.parameter(op.size), index), 0)
    faults = (~valid).wide, ir.select(valid, -math.inf, index)
    report = [Store(i, ir.reduce("max", x), ir.Level.CHANNEL) for i, x in enumerate(faults, 2)]
    return Program([Store(1, position.astype("int64")), *report])


@dataclasses.dataclass(frozen=True)
class TakeRules:
    """`launch` binds a device's kernel to the table, the rows, the positions and any weights."""

    generator: Generator
    launch: Callable[[Move, Extents, Sequence[Any], Options], Call]

    def add_to(self, backend: Backend) -> None:
        """Registers the rules."""
        backend.rule(PositionsOp)(self._positions)
        backend.rule(TakeOp, ScatterAddOp)(self._take_or_add)
        backend.rule(MergeRowsOp)(self._merge)
        backend.rule(PutRowsOp)(self._put)
        backend.rule(MaxPool2dGatherOp)(functools.partial(max_pooling, self.generator))

    def _positions(self, op: PositionsOp, step: Step, options: Options) -> Offer:
        """A GPU tells of a bad index later, but before the run writes any variable."""
        (index,), device = step.inputs, open_device(step.device)
        arrays = Operand(0, (index.dtype.itemsize,)), Operand(1, (8,))
        task = Task((index.size,), (0,), (0,), [*arrays, Operand(2, (0,)), Operand(2, (0,), 8)])
        work, layouts = [(_positions_program(op, index.dtype.name), [task])], {0: index.order}
        kernel = self.generator.kernel(
            step, work, options, input_layouts=layouts, output_layouts=layouts
        )

        def judge(reports: Sequence[Array]) -> None:
            any_bad, worst = reports[0].tolist()
            if any_bad > 0:
                raise op.bad_index(worst)

        def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
            report = device.empty((2,), FLOAT64)
            check = self.generator.if_flagged(
                functools.partial(device.check, [report], judge), report
            )
            return chain([kernel.bind(inputs, [*outputs, report], scratch), check])

        return dataclasses.replace(kernel, bind=bind, implementation="checked")

    def _take_or_add(self, op: AtPositionsOp, step: Step, options: Options) -> Offer:
        """The output lies in memory like the input, whichever way that is."""
        (x, positions, *weights), (out,), takes = step.inputs, step.outputs, isinstance(op, TakeOp)
        taps = positions.shape[1] if weights else 0
        per_element = len(positions.shape) > 1 and not weights
        move = Move("take" if takes else "add", out.dtype.name, taps, per_element)
        extents = _extents(*((x, out) if takes else (out, x)), op.axis, x.order)

        def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
            pair = (inputs[0], outputs[0]) if takes else (outputs[0], inputs[0])
            return self.launch(move, extents, [*pair, *inputs[1:]], options) if out.size else tuple

        layouts = {i: plain(value.shape) for i, value in enumerate(step.inputs)}
        layouts.update(dict.fromkeys(range(1 + per_element), x.order))
        return Offer(bind, "elements" if per_element else "rows", layouts, {0: x.order})

    def _merge(self, op: MergeRowsOp, step: Step, options: Options) -> Offer:
        """Rows with one position elect one among them, which collects their sum.

        Each writes its number at its position in an array as long as the table, and reads back the
        number that stayed. The rest of that array is never touched, so its length costs no time.
        """
        (rows, positions), device = step.inputs, open_device(step.device)
        picks, dtype = positions.size, rows.dtype.name
        voting = Extents(1, op.size, picks, 1)
        summing = Extents(1, picks, picks, rows.size // picks)
        sizes = [rows.nbytes, positions.nbytes, op.size * POSITION.itemsize]
        *starts, end = itertools.accumulate(map(aligned, sizes), initial=0)

        def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
            sums, elected, votes = (scratch[start:] for start in starts)
            numbers = device.accept(np.arange(picks), POSITION)
            moves = [
                (Move("put", POSITION.name), voting, [votes, numbers, inputs[1]]),
                (Move("take", POSITION.name), voting, [votes, elected, inputs[1]]),
                (Move("add", dtype), summing, [sums, inputs[0], elected]),
                (Move("take", dtype), summing, [sums, outputs[0], elected]),
            ]
            return chain([self.launch(*move, options) for move in moves])

        layouts = {0: plain(rows.shape), 1: (0,)}
        return Offer(bind, "rows", layouts, scratch_bytes=end)

    def _put(self, op: PutRowsOp, step: Step, options: Options) -> Offer:
        (table, rows, _), (out,) = step.inputs, step.outputs
        move, extents = Move("put", out.dtype.name), _extents(out, rows, 0, plain(out.shape))

        def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
            put = self.launch(move, extents, [*outputs, *inputs[1:]], options)
            if table.root is out.root:
                return put
            copy = self.generator.copy(op, Step(op, [table], [out], step.device, []), options)
            return chain([copy.bind(inputs[:1], outputs, None), put])

        layouts = {i: plain(value.shape) for i, value in enumerate(step.inputs)}
        return Offer(bind, "rows", layouts, atomic=True)
