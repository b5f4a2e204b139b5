"""The machine code with which a team of threads walks through a table of launches.

Whoever finishes the last piece of a launch deals out the next one: each worker gets a range of the
pieces, in its own slot. A worker takes its pieces from the front, and then other workers' from the
back. So the team never waits for a thread that has not started, only for a piece that has.

    deal the first launch, if this is thread 0
    repeat:
        wait for this thread's slot: spin, then yield the core, then sleep
        for each slot, starting with this thread's: take and run pieces until it is empty
        if those were the launch's last, deal the next one

A slot's `range` is one word, so that a piece is taken atomically: the number of workers, the end of
the range, and its start. A range for no workers tells the thread to leave.
"""

from typing import NamedTuple

from cpu_links.jit import compiler
from cpu_links.jit.emitter import Emitter, integer
from cpu_links.jit.sharing import share
from hetu_bn.core.first_use import MadeOnce
from hetu_bn.kernels.ir import Expr, minimum, select

_BITS = 24  # of each end of a range
_FOREVER = 2**62
_SPIN_NANOSECONDS = 3000  # before a waiting thread lets others on its core go first

# The words of a row in the table. One without a function sends the caller back to Python.
# One with a `condition` is passed over while the integer at that address is 0.
ROW = ("function", "record", "phase", "pieces", "workers", "condition")
ROW_BYTES = 8 * len(ROW)
# The words of a team. It starts with C functions, of which OpenMP's may be 0.
FUNCTIONS = ("acquire", "release", "clock", "yield", "work", "parallel", "number", "count")
TEAM = (*FUNCTIONS, "awake", "size", "present", "leaving", "deadline", "row")
# Then come the count of unfinished pieces and the slots, so many bytes apart: cache lines are
# fetched in pairs.
APART = 128
SLOT = ("range", "asleep", "lock")
FIRST_SLOT = 2 * APART


class Functions(NamedTuple):
    """Addresses of machine code."""

    # run(team, row, nanoseconds, threads) returns the row at which it stopped: one without a
    # function, or any once that much time has passed.
    run: int
    work: int  # work(team, thread)


@MadeOnce
def functions() -> Functions:
    run = compiler.compile_function("run", lambda: _Team(arguments=4).run())
    return Functions(run, compiler.compile_function("work", lambda: _Team(arguments=2).work()))


def now(code: Emitter, clock: Expr, buffer: Expr) -> Expr:
    """In nanoseconds, from C's `timespec_get`. The buffer holds two words."""
    code.call(clock, buffer, integer(1))
    return code.let(code.load(buffer) * 10**9 + code.load(buffer + 8, "int32").astype("int64"))


def _ends(word: Expr) -> tuple[Expr, Expr]:
    return word & 2**_BITS - 1, word >> _BITS & 2**_BITS - 1


def _has_pieces(word: Expr) -> Expr:
    start, end = _ends(word)
    return start < end


class _Team:
    """Writes one of the two `Functions`, whose first argument is the team's memory."""

    def __init__(self, arguments: int) -> None:
        self.code = Emitter(arguments)
        self._team, self._time = self.code.arguments[0], self.code.local(2)

    def load(self, name: str) -> Expr:
        return self.code.load(self._team + 8 * TEAM.index(name))

    def _store(self, **words: Expr) -> None:
        for name, value in words.items():
            self.code.store(self._team + 8 * TEAM.index(name), value)

    def _slot(self, thread: Expr, name: str = "range") -> Expr:
        return self.code.let(self._team + thread * APART + (FIRST_SLOT + 8 * SLOT.index(name)))

    def _field(self, row: Expr, name: str) -> Expr:
        return self.code.load(row + 8 * ROW.index(name))

    def _now(self) -> Expr:
        return now(self.code, self.load("clock"), self._time)

    def run(self) -> str:
        code, (team, row, nanoseconds, threads) = self.code, self.code.arguments
        size = code.let(minimum(threads, self.load("size")))
        self._store(row=row, deadline=self._now() + nanoseconds, present=size, leaving=integer(1))
        on_openmp = code.let(self.load("parallel").ne(0) & (size > 1))
        with code.when(on_openmp):
            self._store(leaving=integer(0))
            # A team of OpenMP's usual size: it ends the threads that a smaller one leaves out.
            code.call(self.load("parallel"), self.load("work"), team, integer(0), integer(0))
        with code.when(~on_openmp):
            code.call(self.load("work"), team, integer(0))
        return code.source(result=self.load("row"))

    def _join(self) -> Expr:
        """This thread's number. OpenMP does not pass it, and may have granted too few threads."""
        code = self.code
        on_openmp = self.load("parallel").ne(0) & self.load("leaving").ne(1)
        with code.maybe(on_openmp, [code.arguments[1]]) as asked:
            asked.carried = [code.call(self.load("number"))]
            with code.when(asked.carried[0].eq(0)):
                present = code.let(minimum(self.load("size"), code.call(self.load("count"))))
                self._store(present=present, leaving=present)
        return asked.carried[0]

    def work(self) -> str:
        code, thread = self.code, self._join()
        own, first = self._slot(thread), select(thread.eq(0), self.load("row"), 0)
        with code.when(thread < self.load("size")), code.loop(0, _FOREVER, 1, [first]) as turn:
            with code.when(turn.carried[0]):
                self._deal(turn.carried[0], may_pause=(turn.index > 0) | thread.ne(0))
            workers = code.let(self._wait(thread) >> 2 * _BITS)
            with code.loop(0, workers, 1, [integer(0)]) as other:
                owner = thread + other.index
                done = self._run_pieces(thread, select(owner < workers, owner, owner - workers))
                with code.maybe(done > 0, other.carried) as counted:
                    is_last = code.atomic("sub", self._team + APART, done).eq(done)
                    counted.carried = [select(is_last, self.load("row") + ROW_BYTES, 0)]
                other.carried = counted.carried
                other.goes_on = other.carried[0].eq(0) & ~_has_pieces(code.acquire(own))
            turn.carried, turn.goes_on = other.carried, workers > 0
            with code.when(workers.eq(0)):
                code.release(own, integer(0))
        return code.source()

    def _deal(self, start: Expr, may_pause: Expr) -> None:
        code = self.code
        with code.loop(start, _FOREVER, ROW_BYTES, [start]) as search:
            condition = self._field(search.index, "condition")
            with code.maybe(condition.ne(0), [integer(1)]) as wanted:
                wanted.carried = [code.load(condition)]
            search.carried, search.goes_on = [search.index], wanted.carried[0].eq(0)
        (row,) = search.carried
        is_late = may_pause & (self._now() > self.load("deadline"))
        stops = self._field(row, "function").eq(0) | is_late
        workers = code.let(
            select(stops, 0, minimum(self._field(row, "workers"), self.load("present")))
        )
        slots = code.let(select(stops, self.load("leaving"), workers))
        pieces = code.let(select(stops, slots, self._field(row, "pieces")))
        self._store(row=row)
        code.store(self._team + APART, pieces)
        with code.loop(0, slots) as each:
            first, end = share(pieces, each.index, slots)
            code.release(self._slot(each.index), (workers << _BITS | end) << _BITS | first)
        code.fence()  # either we see that a thread sleeps, or it sees its range
        with code.loop(0, slots) as each:
            asleep = self._slot(each.index, "asleep")
            with code.when(code.acquire(asleep)), code.when(code.atomic("xchg", asleep, 0)):
                code.call(self.load("release"), code.load(self._slot(each.index, "lock")))

    def _wait(self, thread: Expr) -> Expr:
        """Returns this thread's range, once it holds pieces."""
        code, own = self.code, self._slot(thread)
        word = code.acquire(own)
        with code.maybe(~_has_pieces(word), [word]) as waiting:
            since = self._now()
            with code.loop(0, _FOREVER, 1, waiting.carried) as poll:
                waited = abs(self._now() - since)  # the clock may be set back
                is_tired = code.let(waited >= self.load("awake"))
                with code.when(is_tired):
                    self._sleep(thread)
                with code.when(~is_tired & (waited > _SPIN_NANOSECONDS)):
                    code.call(self.load("yield"))
                poll.carried = [code.acquire(own)]
                poll.goes_on = ~_has_pieces(poll.carried[0])
            waiting.carried = poll.carried
        return waiting.carried[0]

    def _sleep(self, thread: Expr) -> None:
        """The slot's lock is held all along. Whoever clears `asleep` for us releases it once."""
        code, asleep = self.code, self._slot(thread, "asleep")
        code.atomic("xchg", asleep, 1)
        code.fence()
        with code.maybe(_has_pieces(code.acquire(self._slot(thread))), [integer(0)]) as too_late:
            too_late.carried = [code.atomic("xchg", asleep, 0)]
        with code.when(too_late.carried[0].eq(0)):
            code.call(self.load("acquire"), code.load(self._slot(thread, "lock")), integer(1))

    def _run_pieces(self, thread: Expr, owner: Expr) -> Expr:
        """Empties the owner's slot. Returns how many pieces this thread got."""
        code, slot, is_own = self.code, self._slot(owner), self.code.let(owner.eq(thread))
        with code.loop(0, _FOREVER, 1, [integer(0)]) as attempt:
            word = code.acquire(slot)
            # A launch has scratch only for its workers.
            attempt.goes_on = code.let(_has_pieces(word) & (thread < word >> 2 * _BITS))
            with code.maybe(attempt.goes_on, attempt.carried) as trying:
                is_ours = code.swap(slot, word, select(is_own, word + 1, word - 2**_BITS))
                with code.when(is_ours):
                    row, (start, end) = self.load("row"), _ends(word)
                    function, record, phase, pieces = (self._field(row, name) for name in ROW[:4])
                    code.call(
                        function, record, phase, select(is_own, start, end - 1), pieces, thread
                    )
                trying.carried = [trying.carried[0] + is_ours.astype("int64")]
            attempt.carried = trying.carried
        return attempt.carried[0]
