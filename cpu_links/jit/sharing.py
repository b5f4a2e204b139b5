"""How work is divided: a kernel is cut into pieces, and so many workers take them."""

from typing import NamedTuple

from hetu_bn.kernels.ir import Expr, Operand

# Work is counted in elements of a simple map, of which a core does several in a nanosecond.
_GRAIN = 16384  # for each worker: with less, handing it over costs more than it saves
_PIECE = 32768
_MOST_PIECES = 8  # in a worker's share, so that one that is done can take some over
WHOLE = -1  # the phase in which a kernel runs all of its stages


class Split(NamedTuple):
    """One launch. The pieces run in any order, and all of them before the next launch starts."""

    workers: int
    pieces: int
    phase: int = WHOLE  # tells a kernel that is launched several times what to do


def team_size(work: float, threads: int) -> int:
    return max(1, min(threads, int(work) // _GRAIN))


def pieces_each(work: float, workers: int) -> int:
    """How many pieces a worker's share is worth cutting into."""
    return 1 if workers == 1 else max(1, min(_MOST_PIECES, int(work) // workers // _PIECE))


def split(work: float, units: int, threads: int, phase: int = WHOLE) -> Split:
    """For work that comes in so many equal units, of which each piece takes a range."""
    workers = min(team_size(work, threads), units)
    each = min(pieces_each(work, workers), units // workers)
    return Split(workers, workers * each, phase)


def is_even(count: int, threads: int) -> bool:
    """Whether so many items keep all threads about equally busy."""
    return -(-count // threads) * threads <= 1.15 * count


def divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if not count % each]


def share(count: Expr, part: Expr, parts: Operand) -> tuple[Expr, Expr]:
    """Inside a kernel: the range of one of several even parts."""
    return count * part // parts, count * (part + 1) // parts
