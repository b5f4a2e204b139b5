"""A table of launches is one native call, which any number of threads may walk through."""

import contextlib
import inspect
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run, slots

import hetu_bn as ht
from cpu_links import cores, openmp
from cpu_links.calls import address
from cpu_links.jit import records, table
from cpu_links.jit.sharing import Split
from cpu_links.jit.table import Table

PIECES = 200


@pytest.fixture(autouse=True)
def many_cpus(monkeypatch):
    monkeypatch.setattr(cores, "logical", lambda: 64)


def count_runs(code, job, variant):
    """Each piece notes its runs, its thread, and how many pieces had ended before it."""
    if variant[0]:  # thread 0 ends a piece only after all others have ended
        with code.when(job.thread.eq(0)), code.loop(0, 2**62) as waiting:
            waiting.goes_on = code.acquire(job.ended) < job.pieces - 1
    at = job.log + (job.phase * PIECES + job.piece) * 24
    code.atomic("add", at, 1)
    code.store(at + 8, job.thread)
    code.store(at + 16, code.atomic("add", job.ended, 1))


def logging(splits, holds_up=False):
    log, ended = np.zeros((len(splits), PIECES, 3), np.int64), np.zeros(1, np.int64)
    fields = {"log": address(log), "ended": address(ended)}
    return (
        records.bind(count_runs, (holds_up, inspect.getsource(count_runs)), fields, splits),
        log,
        ended,
    )


@pytest.mark.parametrize("on_openmp", [False, True])
@pytest.mark.parametrize("threads", [1, 3, 8, 64])
def test_each_piece_runs_once_and_after_the_launch_before_it(threads, on_openmp):
    rng = np.random.default_rng(threads)
    workers = rng.integers(1, threads + 1, 30).tolist()
    splits = [Split(n, int(rng.integers(n, PIECES)), phase) for phase, n in enumerate(workers)]
    call, log, ended = logging(splits)
    for runs in range(1, 6):
        ended[0] = before = 0
        with openmp.sharing(threads) if on_openmp else contextlib.nullcontext():
            call()
        for (count, pieces, _), rows in zip(splits, log, strict=True):
            assert rows[:, 0].tolist() == [runs] * pieces + [0] * (PIECES - pieces)
            assert rows[:, 1].max() < count
            assert sorted(rows[:pieces, 2]) == list(range(before, before := before + pieces))


def test_others_take_the_share_of_a_thread_that_is_held_up():
    call, log, _ = logging([Split(3, 12, 0)], holds_up=True)
    call()
    assert (log[0, :12, 0] == 1).all() and (log[0, :12, 1] == 0).sum() <= 1


def test_rows_with_a_condition():
    (first, log, _), flag, seen = logging([Split(2, 4, 0)]), np.zeros(1, np.int64), []
    check = Table.calling(lambda: seen.append(log[0, 0, 0]), flag)
    call = Table.joined([first, check, first.only_if(flag), first])
    call()
    assert (seen, log[0, 0, 0]) == ([], 2)
    flag[0] = 1
    call()
    assert (seen, log[0, 0, 0]) == ([3], 5)


def test_threads_that_end_leave_their_helpers_to_the_next():
    def count():
        logging([Split(4, 8, 0)])[0]()
        return {each for each in threading.enumerate() if each.name.startswith("hetu_bn ")}

    helpers = []
    for _ in range(4):
        with ThreadPoolExecutor(1) as pool:
            helpers.append(pool.submit(count).result())
    assert len(helpers[0]) >= 3 and helpers[1:] == helpers[:-1]


def network(depth, size=24, **options):
    rng = np.random.default_rng(0)
    (h, labels), feeds = slots(rng.standard_normal((8, 3, size, size), "f"), np.arange(8))
    for index in range(depth):
        h = ht.conv_op(h, ht.init.he_normal((16, 16 if index else 3, 3, 3)), padding=1)
        h = ht.dropout_op(ht.relu_op(ht.batch_normalization_op(h, None, None)), 0.9)
    logits = ht.max_pool_op(h, 2).mean((2, 3)) @ ht.init.he_normal((16, 10))
    loss = ht.softmaxcrossentropy_sparse_op(logits, labels).mean()
    nodes = [logits.argmax(1), ht.optim.MomentumOptimizer().minimize(loss)]
    return run(nodes, feeds, seed=0, **options)[1], feeds


def test_a_training_step_is_one_call_and_its_commit_another(monkeypatch):
    executor, feeds = network(3, num_threads=3)
    executor.run(feed_dict=feeds)  # the running statistics now have their sizes
    calls, call, commit = [], Table.__call__, Table.uninterruptible
    monkeypatch.setattr(Table, "__call__", lambda self: calls.append("run") or call(self))
    monkeypatch.setattr(Table, "uninterruptible", lambda t: calls.append("commit") or commit(t))
    monkeypatch.setattr(records, "bind", None)  # nothing is bound again for another large feed
    executor.run(feed_dict={node: array.copy() for node, array in feeds.items()})
    assert calls == ["run", "commit"]
    assert {step.backend for step in executor.plan().steps} == {"numba"}


def test_a_long_run_can_be_interrupted_and_then_changes_nothing(monkeypatch):
    executor, feeds = network(3, num_threads=3)
    before, stops = executor.state_dict(), []

    def interrupt_in_the_middle(frame, event, _):
        if event == "line" and frame.f_locals.get("at", 0) > frame.f_locals.get("first", 0) + 500:
            stops.append(frame.f_locals["at"] < frame.f_locals["end"])
            signal.default_int_handler(signal.SIGINT, frame)
        return interrupt_in_the_middle if frame.f_code is Table.__call__.__code__ else None

    monkeypatch.setattr(table, "_PAUSE_NANOSECONDS", 0)
    tracer = sys.gettrace()
    with pytest.raises(KeyboardInterrupt):
        try:
            sys.settrace(interrupt_in_the_middle)
            executor.run(feed_dict=feeds)
        finally:
            sys.settrace(tracer)
    assert stops == [True]
    np.testing.assert_equal(executor.state_dict(), before)
    # It pauses after each launch, and still gives what it gives in one go.
    executor.run(feed_dict=feeds)
    monkeypatch.undo()
    other, other_feeds = network(3, num_threads=3)
    other.run(feed_dict=other_feeds)
    np.testing.assert_equal(*(list(each.state_dict().values()) for each in (executor, other)))
