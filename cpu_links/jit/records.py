"""How a hand-written kernel is compiled and gets its arguments: as a record of named integers."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

from cpu_links.calls import Array, aligned
from cpu_links.jit import compiler, target
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.epilogue import Epilogue, EpilogueCode
from cpu_links.jit.sharing import Split, share
from cpu_links.jit.table import Table
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr

_Variant = TypeVar("_Variant", bound=Hashable)
_functions: dict[Hashable, int] = {}


def bind(
    body: Callable[[Emitter, Any, _Variant], None],
    variant: _Variant,
    fields: Mapping[str, int],
    splits: Sequence[Split],
    epilogue: Epilogue | None = None,
    arrays: Sequence[Array | None] = (),
    table: Sequence[int] = (),
) -> Table:
    """Launches of `body(code, job, variant)`, which is compiled once for each variant.

    `job` has as an expression each field, the `phase`, the `piece` among so many `pieces`, the
    worker's number `thread`, and the address of the `table`; and the `epilogue`'s code.
    """
    key = (
        body.__module__,
        body.__name__,
        variant,
        tuple(fields),
        epilogue and epilogue.key,
        target.current,
    )
    words = [*fields.values(), *(epilogue.words(arrays) if epilogue else ())]

    def write() -> str:
        code = Emitter(arguments=5)
        record, *others = code.arguments
        job = SimpleNamespace(**{name: code.load(record + 8 * i) for i, name in enumerate(fields)})
        job.phase, job.piece, job.pieces, job.thread = others
        job.epilogue = epilogue and EpilogueCode(code, epilogue, record + 8 * len(fields))
        job.table = record + 8 * len(words)
        body(code, job, variant)
        return code.source()

    if key not in _functions:
        _functions[key] = compiler.compile_function(key, write, reduce_strength=not table)
    return Table.launching(_functions[key], [*words, *table], splits)


def reserve(fields: dict[str, int], total: str = "stride", /, **sizes: int) -> None:
    """Adds parts to a scratch whose size is the field `total`. Their offsets become fields."""
    for name, nbytes in sizes.items():
        fields[name] = fields[total]
        fields[total] += aligned(nbytes)


def own_range(code: Emitter, job: Any, count: Expr) -> tuple[Expr, Expr]:
    """This piece's part of so many units."""
    first, last = share(count, job.piece, job.pieces)
    return code.let(first), code.let(last)


def lanes_for(channels: int) -> int:
    """The widest vector that fits in a pixel.

    No load or store is masked: if the channels fill no whole vectors, the last one overlaps.
    """
    return min(target.current.lanes, 1 << channels.bit_length() - 1)


def vectors(code: Emitter, count: Expr, lanes: int) -> Iterator[Expr]:
    """Yields in a loop: the first channel of each vector of a pixel."""
    with code.loop(0, count, lanes) as channel:
        yield code.let(ir.minimum(channel.index, count - lanes))


def within(index: Expr, size: Expr) -> Expr:
    """Whether 0 <= index < size."""
    return index.bitcast("uint64") < size.bitcast("uint64")


def fetch(code: Emitter, start: Expr, nbytes: Expr) -> None:
    """Prefetches a range of bytes."""
    with code.loop(start, start + nbytes, 64) as line:
        code.prefetch(line.index, 2)


def round_up(count: Any, multiple: Any) -> Any:
    return (count + (multiple - 1)) // multiple * multiple
