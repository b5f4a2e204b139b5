"""The loops over a tensor, written as LLVM code for each variant of a kernel.

A kernel's `reduce(at)` and `apply(at)` say what happens to one vector of up to WIDTH lanes. They
run as plain Python while the loops are written, so their branches cost nothing afterwards. Numba's
own front end would take seconds for each variant, and run-time flags would crowd the inner loop.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cpu_links.jit import lanes
from cpu_links.jit.batch_norm.tiling import COEFFICIENTS, SUMS
from cpu_links.jit.lanes import DOUBLE, I64, SINGLE, Lanes
from cpu_links.jit.launch import compile_cached, source_stamp

# What wide vectors leave is done with these and then one by one: masked stores are far slower.
_NARROW = 4
_AHEAD = 512  # how many elements further along a plane to prefetch


class Variant(NamedTuple):
    kernel: str  # the module's name
    element: str
    tail: int | None  # what wide vectors leave of a plane; None for columns
    features: tuple[str, ...]  # the stages, options and full-size arrays that there are
    streamed: tuple[str, ...]  # the outputs that are written past the cache
    input_cache: int  # the level that inputs are prefetched to


class _Writer:
    def __init__(self, builder: Any, variant: Variant, job: Any, part: Any) -> None:
        self.builder, self.variant, self.part = builder, variant, part
        self.kernel = importlib.import_module(variant.kernel)
        self.job = {}
        for name, (kind, offset) in self.kernel.JOB.fields.items():
            pointer = (DOUBLE if kind.kind == "f" else I64).as_pointer()
            self.job[name] = builder.load(builder.inttoptr(builder.add(job, I64(offset)), pointer))

    def offset(self, start: Any, count: Any, stride: Any) -> Any:
        return self.builder.add(start, self.builder.mul(count, stride))

    def slot(self, row: Any, slot: Any, element: str) -> Any:
        """An address in the scratch, whose rows have room for float64."""
        start = self.offset(self.job["scratch"], self.builder.mul(row, self.job["slots"]), I64(8))
        return self.offset(start, slot, I64(lanes.size_of(element)))

    def save_sum(self, which: int, slot: Any, value: Lanes) -> None:
        row = self.offset(I64(COEFFICIENTS + which), self.part, I64(SUMS))
        address = self.slot(row, slot, "float64")
        old = lanes.load(self.builder, address, "float64", value.width)
        lanes.store(address, "float64", old + value)

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any) -> Iterator[Any]:
        with cgutils.for_range_slice(self.builder, start, stop, step) as (index, _):
            yield index
            last = self.builder.block
        # Unrolling costs compile time and registers. A loop's node must be new, and name itself.
        module = self.builder.module
        node = module.add_metadata([str(len(module.metadata))])
        node.operands = node, module.add_metadata(["llvm.loop.unroll.disable"])
        last.terminator.set_metadata("llvm.loop", node)


class Site:
    """The vector at `index`, in a block whose coefficients and sums stay in registers."""

    def __init__(self, writer: _Writer, slot: Any, width: int) -> None:
        self.index: Any = None
        self.ahead: Any = None  # the index to prefetch
        self._writer, self._slot, self._width = writer, slot, width
        self._builder, self._variant = writer.builder, writer.variant
        self._start = writer.builder.block  # runs once for the block
        self._sums: dict[int, Any] = {}

    def has(self, feature: str) -> bool:
        return feature in self._variant.features

    def load(self, name: str) -> Lanes:
        """In the data's own precision: float32, unless that is float64."""
        address = self._address(name, self._variant.input_cache)
        return lanes.load(self._builder, address, self._variant.element, self._width)

    def store(self, name: str, value: Lanes) -> None:
        streams = name in self._variant.streamed
        # In the first level, the lines to be written would crowd out the inputs.
        address = self._address(name, prefetch_to=None if streams else 2)
        lanes.store(address, self._variant.element, value, streams)

    def coefficient(self, which: int, wide: bool = True) -> Lanes:
        """One that was set as float64 if `wide`, and else in the data's own precision."""
        element = "float64" if wide or self._variant.element == "float64" else "float32"
        with self._builder.goto_block(self._start):
            address = self._writer.slot(I64(which), self._slot, element)
            if self._variant.tail is None:
                return lanes.load(self._builder, address, element, self._width)
            pointer = self._builder.inttoptr(address, lanes.STORED[element].as_pointer())
            return self._repeated(self._builder.load(pointer))

    def number(self, name: str) -> Lanes:
        """One of the job's floats, in the data's own precision."""
        value = self._repeated(self._writer.job[name])
        return value if self._variant.element == "float64" else value.as_type(SINGLE)

    def add(self, which: int, term: Lanes, factor: Lanes | None = None) -> None:
        """Adds to one of the channel's sums, in float64."""
        builder, kind = self._builder, term.value.type
        if which not in self._sums:
            self._sums[which] = cgutils.alloca_once(builder, kind)
            with builder.goto_block(self._start):
                builder.store(kind(None), self._sums[which])
        old = Lanes(builder, builder.load(self._sums[which]))
        new = old + term if factor is None else term.fma(factor, old)
        builder.store(new.value, self._sums[which])

    def sums(self) -> dict[int, Lanes]:
        builder = self._builder
        return {which: Lanes(builder, builder.load(cell)) for which, cell in self._sums.items()}

    def _repeated(self, scalar: Any) -> Lanes:
        return Lanes(self._builder, lanes.repeated(self._builder, scalar, self._width))

    def _address(self, name: str, prefetch_to: int | None) -> Any:
        writer, size = self._writer, lanes.size_of(self._variant.element)
        if prefetch_to and self._width > _NARROW:
            ahead = writer.offset(writer.job[name], self.ahead, I64(size))
            for line in range(0, self._width * size, 64):
                lanes.prefetch(self._builder, self._builder.add(ahead, I64(line)), prefetch_to)
        return writer.offset(writer.job[name], self.index, I64(size))


Body = Callable[[Site], None]
Range = tuple[Any, Any]


def _planes(writer: _Writer, body: Body, rows: Range, channels: Range) -> None:
    builder, inner, tail = writer.builder, writer.job["inner"], writer.variant.tail or 0
    widths = writer.kernel.WIDTH, _NARROW, 1
    with writer.loop(*channels, I64(1)) as channel:
        wide, narrow, single = sites = [Site(writer, channel, width) for width in widths]
        with writer.loop(*rows, I64(1)) as row:
            start = writer.offset(builder.mul(row, writer.job["width"]), channel, inner)
            end = builder.add(start, builder.sub(inner, I64(tail)))
            with writer.loop(start, end, I64(widths[0])) as wide.index:
                wide.ahead = builder.add(wide.index, I64(_AHEAD))
                body(wide)
            split = tail - tail % _NARROW
            for site, positions in (narrow, range(0, split, _NARROW)), (single, range(split, tail)):
                for position in positions:
                    site.index = builder.add(end, I64(position))
                    body(site)
        totals: dict[int, Lanes] = {}
        for site in sites:
            for which, part in site.sums().items():
                totals[which] = part + totals[which].folded(part.width) if which in totals else part
        for which, total in totals.items():
            writer.save_sum(which, channel, total.folded(1))


def _columns(writer: _Writer, body: Body, rows: Range, columns: Range) -> None:
    builder, (start, stop) = writer.builder, columns
    next_tile, height = builder.mul(rows[1], writer.job["width"]), builder.sub(rows[1], rows[0])
    # Streamed rows are whole vectors.
    for width in (writer.kernel.WIDTH, _NARROW, 1)[: 1 if writer.variant.streamed else 3]:
        end = builder.add(start, builder.and_(builder.sub(stop, start), I64(-width)))
        with writer.loop(start, end, I64(width)) as column:
            site = Site(writer, column, width)
            with writer.loop(I64(0), height, I64(1)) as down:
                site.index = writer.offset(column, builder.add(rows[0], down), writer.job["width"])
                # The next tile is fetched in the order in which it lies, not that of its use.
                site.ahead = writer.offset(
                    writer.offset(next_tile, column, height), down, I64(width)
                )
                body(site)
            for which, total in site.sums().items():
                writer.save_sum(which, column, total)
        start = end


def _write(builder: Any, variant: Variant, args: Any) -> None:
    job, applying, part, first_row, last_row, first_slot, last_slot = args
    writer, walk = (
        _Writer(builder, variant, job, part),
        _columns if variant.tail is None else _planes,
    )
    for stage, comparison in ("reduce", "=="), ("apply", "!="):
        if stage in variant.features:
            tile = writer.job[f"{stage}_rows"]
            with (
                builder.if_then(builder.icmp_signed(comparison, applying, I64(0))),
                writer.loop(first_row, last_row, tile) as row,
            ):
                end = lanes.call(builder, "llvm.smin.i64", I64, builder.add(row, tile), last_row)
                walk(writer, getattr(writer.kernel, stage), (row, end), (first_slot, last_slot))
    if variant.streamed:  # other threads may read the outputs next
        lanes.call(builder, "llvm.x86.sse.sfence", ir.VoidType())


@intrinsic(prefer_literal=True)
def _loops(_: Any, text: Any, args: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        variant = Variant(*ast.literal_eval(text.literal_value))
        _write(builder, variant, cgutils.unpack_tuple(builder, values[1]))

    return types.void(text, args), generate


@functools.cache
def compiled(variant: Variant) -> Any:
    """A C function that takes one stage through a range of rows and a range of slots."""
    text, stamp = repr(tuple(variant)), source_stamp()

    def loops(job: int, applying: int, part: int, row: int, end: int, low: int, high: int) -> None:
        if stamp:
            _loops(text, (job, applying, part, row, end, low, high))

    name = f"{variant.kernel}.{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return compile_cached(loops, name, types.void(*[types.int64] * 7))
