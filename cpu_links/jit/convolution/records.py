"""How a convolution kernel is compiled and gets its arguments: as one record of named integers."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

from cpu_links.calls import Array, Call
from cpu_links.jit import compiler, team
from cpu_links.jit.convolution.epilogue import Epilogue, EpilogueCode
from cpu_links.jit.emitter import Emitter
from cpu_links.jit.team import Team
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr

_Variant = TypeVar("_Variant", bound=Hashable)


_functions: dict[Hashable, int] = {}


def bind(
    body: Callable[[Emitter, Team, Any, _Variant], None],
    variant: _Variant,
    fields: Mapping[str, int],
    threads: int,
    epilogue: Epilogue | None = None,
    arrays: Sequence[Array | None] = (),
    table: Sequence[int] = (),
) -> Call:
    """A launch of `body(code, team, job, variant)`, which is compiled once for each variant.

    `job` has each field as an expression, the `epilogue`'s code, and the address of the `table`.
    """
    key = body, variant, tuple(fields), epilogue and epilogue.key
    words = [*fields.values(), *(epilogue.words(arrays) if epilogue else ())]
    if key not in _functions:
        code = Emitter()
        own = Team(code)
        job = SimpleNamespace(
            **{name: code.load(own.words + 8 * i) for i, name in enumerate(fields)}
        )
        job.epilogue = epilogue and EpilogueCode(code, epilogue, own.words + 8 * len(fields))
        job.table = own.words + 8 * len(words)
        body(code, own, job, variant)
        own.finish()
        _functions[key] = compiler.compile_function(code.source(), reduce_strength=not table)
    return team.launch(_functions[key], team.record([*words, *table], threads), threads)


def workers(code: Emitter, team: Team, job: Any) -> Iterator[Expr]:
    """Yields in a loop: the workers whose pieces this thread may take, its own first.

    The work is cut for `job.workers`. OpenMP may grant fewer threads, which then do several each.
    """
    for owner in team.owners():
        with code.loop(owner, job.workers, team.threads) as worker:
            yield worker.index


def lanes_for(channels: int) -> int:
    """The widest vector that fits in a pixel.

    No load or store is masked: if the channels fill no whole vectors, the last one overlaps.
    """
    return min(compiler.LANES, 1 << channels.bit_length() - 1)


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


def round_up(count: Any, multiple: int) -> Any:
    return (count + (multiple - 1)) // multiple * multiple
