"""A program as LLVM code. See `tiling` for the words used here.

The code knows no size: its record holds HEADER, the program's parameters, and the jobs. A job is
JOB's fields, each operand's address, and each loop's size and strides.

A unit is one part of one chunk. The jobs lie along a line, each as long as its `weight`, and a
piece takes the units in its stretch of that line.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cpu_links.jit import target
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.sharing import WHOLE, share
from cpu_links.jit.tiling import GAP, LINE, Tiling
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr, Level, minimum, select
from hetu_bn.kernels.program import Program, Stage

HEADER = ("jobs", "weight")
# `streamed` has a bit for each store of the last pass.
JOB = ("start", "weight", *Tiling._fields, "scratch", "streamed")
# What wide vectors leave is done with these and then one by one: masked stores are far slower.
_NARROW = 4
_MOST_INLINED = 8  # uses of exp, erf and the like. Only a long chain of activations has more.
_AHEAD = 512  # how many elements further along a plane to prefetch

Addresses = dict[int, Expr]  # by operand


class Variant(NamedTuple):
    """All that the code depends on, beside the program."""

    planes: bool
    accesses: tuple[tuple[int, str], ...]
    batch_loops: int
    outer_loops: int


class _Loop(NamedTuple):
    size: Expr
    strides: Callable[[int], Expr]


def vector_width(program: Program) -> int:
    """A cache line, unless so many sums of that width would not fit the registers."""
    fits = max(len(stage.reductions) for stage in program.stages) <= 3
    return LINE if fits else max(target.current.lanes, 2 * _NARROW)


def phase_of(stage: int, is_pass: bool) -> int:
    """The phase in which a stage's per-channel part, or else its pass, runs alone."""
    return 2 * stage + is_pass


def render(program: Program, variant: Variant) -> str:
    costly = sum(node.op in ir.TRANSCENDENTAL for node in program.nodes)
    code, operands = Emitter(5, shares_functions=costly > _MOST_INLINED), program.operand_count
    record, _, piece, pieces, _ = code.arguments
    for index, node in enumerate(program.parameters, len(HEADER)):
        code.bind(node, code.load(record + 8 * index, "float64"))
    words = len(JOB) + operands + (variant.batch_loops + variant.outer_loops + 3) * (1 + operands)
    stretch = [code.let(end) for end in share(code.load(record + 8), piece, pieces)]
    with code.loop(0, code.load(record)) as jobs:
        at = code.let(record + (jobs.index * words + len(HEADER) + len(program.parameters)) * 8)
        start, weight = code.load(at), code.load(at + 8)
        low, high = ir.maximum(stretch[0] - start, 0), minimum(stretch[1] - start, weight)
        with code.when(low < high):
            _Job(code, program, variant, at).write(low, high)
    return code.source()


class _Job:
    def __init__(self, code: Emitter, program: Program, variant: Variant, at: Expr) -> None:
        self.code, self.program, self.planes = code, program, variant.planes
        self.access, self._at, count = dict(variant.accesses), at, program.operand_count
        self.job = {name: self._word(index) for index, name in enumerate(JOB)}

        def loop(index: int) -> _Loop:
            start = len(JOB) + count + index * (1 + count)
            return _Loop(self._word(start), lambda operand: self._word(start + 1 + operand))

        *others, self.rows, self.channels, self.inner = map(
            loop, range(variant.batch_loops + variant.outer_loops + 3)
        )
        self.batch, self.outer = others[: variant.batch_loops], others[variant.batch_loops :]
        self.widths = vector_width(program), _NARROW, 1
        self.parts = code.let(self.job["row_parts"] * self.job["inner_parts"])

    def _word(self, index: int) -> Expr:
        return self.code.load(self._at + 8 * index)

    def write(self, *stretch: Expr) -> None:
        code, job, program, chunks = self.code, self.job, self.program, self.job["chunks"]
        _, phase, _, _, thread = code.arguments
        for stage in program.stages:
            for node in stage.coefficients:
                if node.level == Level.UNIFORM:
                    code.let(node)
        units, weight = _product(self.batch) * chunks * self.parts, job["weight"]
        grains = code.let((self.channels.size + job["grain"] - 1) // job["grain"])
        first, last = ((end * units + (weight >> 1)) // weight for end in stretch)
        with code.loop(first, last) as unit:
            chunk, part = code.let(unit.index // self.parts), code.let(unit.index % self.parts)
            self.item = chunk // chunks
            ends = share(grains, chunk % chunks, chunks)
            self.low, self.high = (
                code.let(minimum(end * job["grain"], self.channels.size)) for end in ends
            )
            # From one launch to the next, a chunk's slots have to stay.
            owner = select(phase.eq(WHOLE), thread, chunk)
            self.scratch = code.let(job["scratch"] + owner * job["scratch_bytes"])
            for depth, stage in enumerate(program.stages):
                if stage.channel_roots:
                    with code.when(phase.eq(WHOLE) | phase.eq(phase_of(depth, False))):
                        self._channels(stage, part)
                if stage.pass_roots:
                    with code.when(phase.eq(WHOLE) | phase.eq(phase_of(depth, True))):
                        self._pass(stage, part)

    def _addresses(self, operands: Sequence[int]) -> Addresses:
        """Where these operands' part of the current batch starts."""
        starts = {operand: self._word(len(JOB) + operand) for operand in operands}
        return self._moved(starts, self.batch, self.item)

    def _moved(self, addresses: Addresses, loops: Sequence[_Loop], flat: Expr) -> Addresses:
        for loop in reversed(loops):
            index = flat if loop is loops[0] else flat % loop.size
            addresses = {i: at + index * loop.strides(i) for i, at in addresses.items()}
            flat //= loop.size
        return {operand: self.code.let(at) for operand, at in addresses.items()}

    def _slot(self, node: Expr, slot: Expr, part: Expr | None = None) -> Expr:
        """The address of a saved value or, given a part, of a running reduction."""
        saved, reductions = self.program.saved, self.program.reductions
        if part is None:
            start, row = self.scratch, integer(saved.index(node))
        else:
            start = self.scratch + (part + 1) * GAP
            row = part * len(reductions) + (len(saved) + reductions.index(node))
        return start + row * self.job["slots"] * 8 + slot * ir.size_of(node.dtype)

    # A stage's per-channel part.

    def _channels(self, stage: Stage, part: Expr) -> None:
        code, depth = self.code, self.program.stages.index(stage)
        inputs = ir.walk(stage.channel_roots, lambda n: n.depth < depth or n.op == "reduce")
        loads = [node for node in inputs if node.op == "load" and not depth]
        earlier = [node for node in inputs if node.level and node.depth < depth]
        ended = [node for node in inputs if node.op == "reduce" and node.depth == depth]
        operands = [*(node.data for node in loads), *(s.operand for s in stage.channel_stores)]
        starts, count = self._addresses(operands), code.let(self.high - self.low)
        with code.loop(*share(count, part, self.parts)) as each:
            addresses = self._moved(starts, [self.channels], self.low + each.index)
            slot = each.index if self.planes else each.index * self.job["spread"]
            for node in loads:
                code.bind(node, code.load(addresses[node.data], node.dtype))
            for node in earlier:
                code.bind(node, code.load(self._slot(node, slot), node.dtype))
            if ended:
                self._collect(ended, slot)
            for store in stage.channel_stores:
                code.store(addresses[store.operand], store.value)
            values = [code.let(node) for node in stage.saved]

            def save(at: Expr, carried: list[Expr], values: list[Expr] = values) -> list[Expr]:
                for node, value in zip(stage.saved, values, strict=True):
                    code.store(self._slot(node, at), value)
                return carried

            if values:
                self._each_slot(slot, save, [])

    def _collect(self, reductions: Sequence[Expr], slot: Expr) -> None:
        """Joins what the parts, and a channel's columns, have reduced."""
        code = self.code
        with code.loop(0, self.parts, 1, [ir.identity(node) for node in reductions]) as parts:

            def join(at: Expr, totals: list[Expr]) -> list[Expr]:
                found = (code.load(self._slot(n, at, parts.index), n.dtype) for n in reductions)
                return list(map(_combine, reductions, totals, found))

            parts.carried = self._each_slot(slot, join, parts.carried)
        for node, value in zip(reductions, parts.carried, strict=True):
            code.bind(node, value)

    def _each_slot(
        self, first: Expr, body: Callable[[Expr, list[Expr]], list[Expr]], carried: list[Expr]
    ) -> list[Expr]:
        """For all slots of the channel whose first one is given."""
        if self.planes:
            return body(first, carried)
        spread, row = self.job["spread"], (self.high - self.low) * self.job["spread"]
        with self.code.loop(first, row * self.job["copies"], row, carried) as copy:
            with self.code.loop(copy.index, copy.index + spread, 1, copy.carried) as slot:
                slot.carried = body(slot.index, slot.carried)
            copy.carried = slot.carried
        return copy.carried

    # A stage's pass over the elements.

    def _pass(self, stage: Stage, part: Expr) -> None:
        code, job, rows = self.code, self.job, self.rows.size
        operands = list({*stage.loads.values(), *(store.operand for store in stage.stores)})
        starts, height = self._addresses(operands), job["reduce_rows"]
        if stage is self.program.stages[-1]:
            height = job["apply_rows"]
        if stage.reductions:
            with code.loop(0, job["slots"], 8) as slots:
                for node in stage.reductions:
                    code.store(self._slot(node, slots.index, part), ir.identity(node), 8)
        count, divisor = _product(self.outer) * rows, ir.maximum(rows, 1)
        first, last = map(code.let, share(count, part // job["inner_parts"], job["row_parts"]))
        lines = (self.inner.size + (LINE - 1)) // LINE
        ends = share(lines, part % job["inner_parts"], job["inner_parts"])
        span = [code.let(minimum(end * LINE, self.inner.size)) for end in ends]
        with code.loop(first // divisor, (last + divisor - 1) // divisor) as outer:
            addresses = self._moved(starts, self.outer, outer.index)
            top, end = first - outer.index * rows, minimum(last - outer.index * rows, rows)
            with code.loop(ir.maximum(top, 0), end, height) as tiles:
                block = tiles.index, code.let(minimum(tiles.index + height, end))
                if self.planes:
                    self._planes(stage, part, addresses, block, span)
                else:
                    self._columns(stage, part, addresses, block)

    def _planes(
        self,
        stage: Stage,
        part: Expr,
        starts: Addresses,
        block: Sequence[Expr],
        span: Sequence[Expr],
    ) -> None:
        code, reductions = self.code, stage.reductions
        ends = [span[0], *(code.let(span[0] + ((span[1] - span[0]) & -w)) for w in self.widths)]
        with code.loop(self.low, self.high) as channel:
            slot = channel.index - self.low
            plane = self._moved(starts, [self.channels], channel.index)
            for node in stage.coefficients:
                if node.level == Level.CHANNEL:
                    code.bind(node, code.load(self._slot(node, slot), node.dtype))
            wide = [code.let(node, self.widths[0]) for node in stage.coefficients]
            sums = [code.let(ir.identity(n), width) for width in self.widths for n in reductions]
            with code.loop(block[0], block[1], 1, sums) as row:
                addresses, count = self._moved(plane, [self.rows], row.index), len(reductions)
                before, row.carried = row.carried, []
                for k, width in enumerate(self.widths):
                    own = before[k * count : (k + 1) * count]
                    with code.loop(ends[k], ends[k + 1], width, own) as at:
                        for node, value in zip(stage.coefficients, wide, strict=True):
                            code.bind(node, code.lanes(value, 0, width))
                        site = self._site(addresses, self.inner, at.index)
                        ahead = {i: site[i] + _AHEAD * self._size(i) for i in site}
                        at.carried = self._vector(stage, site, ahead, width, at.carried)
                    row.carried += at.carried
            for k, node in enumerate(reductions):
                value, *narrower = row.carried[k :: len(reductions)]
                for other in narrower:
                    folded = code.across(value, ir.COMBINE[node.data], code.width_of(other))
                    value = _combine(node, folded, other)
                self._accumulate(node, slot, part, value)

    def _columns(self, stage: Stage, part: Expr, starts: Addresses, block: Sequence[Expr]) -> None:
        code, job, (top, bottom) = self.code, self.job, block
        count, start = code.let((self.high - self.low) * job["spread"] * job["copies"]), integer(0)
        corner = self._site(starts, self.inner, self.low * job["spread"])
        steps = {operand: self.rows.strides(operand) for operand in starts}
        is_whole = code.let(job["chunks"].eq(1))
        next_tile = {i: code.let(at + bottom * steps[i]) for i, at in corner.items()}
        corner = {i: code.let(at + top * steps[i]) for i, at in corner.items()}
        for width in self.widths:
            pace = code.let(select(is_whole, width, self.channels.size * job["spread"]))
            end, height = code.let(count & -width), code.let((bottom - top) * pace)
            with code.loop(start, end, width) as column:
                for node in stage.coefficients:
                    if node.level == Level.CHANNEL:
                        code.bind(
                            node, code.load(self._slot(node, column.index), node.dtype, width)
                        )
                    else:
                        code.bind(node, code.let(node, width))
                site = self._site(corner, self.inner, column.index)
                sums = [code.let(ir.identity(node), width) for node in stage.reductions]
                # Whole rows of the next tile are fetched in the order in which they lie.
                done = column.index * select(is_whole, bottom - top, 1)
                later = {i: code.let(next_tile[i] + done * self._size(i)) for i in site}
                with code.loop(0, height, pace, [*site.values(), *sums]) as row:
                    here = dict(zip(site, row.carried, strict=False))
                    ahead = {i: at + row.index * self._size(i) for i, at in later.items()}
                    sums = self._vector(stage, here, ahead, width, row.carried[len(site) :])
                    row.carried = [*(at + steps[i] for i, at in here.items()), *sums]
                for node, value in zip(stage.reductions, row.carried[len(site) :], strict=True):
                    self._accumulate(node, column.index, part, value)
            start = end

    def _size(self, operand: int) -> int:
        return ir.size_of(self.program.types[operand])

    def _site(self, addresses: Addresses, along: _Loop, index: Expr) -> Addresses:
        def stride(operand: int) -> ir.Operand:
            access = self.access[operand]
            return along.strides(operand) if access == "strided" else self._size(operand)

        return {
            i: at if self.access[i] == "same" else self.code.let(at + index * stride(i))
            for i, at in addresses.items()
        }

    def _vector(
        self, stage: Stage, site: Addresses, ahead: Addresses, width: int, sums: Sequence[Expr]
    ) -> list[Expr]:
        """The pass itself, on one vector. Returns the running reductions."""
        code, is_last = self.code, stage is self.program.stages[-1]

        def prefetch(operand: int, level: int) -> None:
            if width > _NARROW and self.access[operand] == "dense":
                for line in range(0, width * self._size(operand), 64):
                    code.prefetch(ahead[operand] + line, level)

        for level in (1,) if self.planes else (1, 2):
            with code.block() if self.planes else code.when(self.job["cache_level"].eq(level)):
                for operand in stage.loads.values():
                    prefetch(operand, level)
        for node, operand in stage.loads.items():
            access, stride = self.access[operand], self.inner.strides(operand)
            code.bind(node, code.read(site[operand], node.dtype, width, access, stride))
        values = [code.let(root, width) for root in stage.pass_roots]
        for bit, (store, value) in enumerate(zip(stage.stores, values, strict=False)):
            address = code.let(site[store.operand])
            if self.access[store.operand] == "strided":
                for lane in range(width):
                    at = address + self.inner.strides(store.operand) * lane
                    code.store(at, code.lanes(value, lane))
                continue
            streamed = ir.constant(False, "bool")
            if is_last and width * self._size(store.operand) >= 64:
                streamed = (self.job["streamed"] & 1 << bit).ne(0)
                with code.when(streamed):
                    code.store(address, value, streamed=True)
            with code.when(~streamed):
                # In the first level, the lines to be written would crowd out the inputs.
                prefetch(store.operand, 2)
                code.store(address, value)
        pairs = zip(stage.reductions, sums, strict=True)
        return [_accumulated(stage, node, total) for node, total in pairs]

    def _accumulate(self, node: Expr, slot: Expr, part: Expr, value: Expr) -> None:
        at = self.code.let(self._slot(node, slot, part))
        old = self.code.load(at, node.dtype, self.code.width_of(value))
        self.code.store(at, _combine(node, old, value))


def _combine(reduction: Expr, *values: Expr) -> Expr:
    return ir.COMBINE[reduction.data](*values)


def _accumulated(stage: Stage, reduction: Expr, total: Expr) -> Expr:
    (term,) = reduction.args
    computed_here = term.level == Level.ELEMENT and term not in stage.loads
    if (reduction.data, term.op) == ("add", "mul") and term.dtype in ir.FLOATS and computed_here:
        return ir.fma(*term.args, total)
    return _combine(reduction, total, term)


def _product(loops: Sequence[_Loop]) -> Expr:
    return loops[0].size * _product(loops[1:]) if loops[1:] else loops[0].size
