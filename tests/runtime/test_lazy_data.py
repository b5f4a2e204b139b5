"""Data sets that are read sample by sample, augmentation, and prefetching."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import hetu_bn as ht

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")
forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
PREFETCH = pytest.mark.parametrize("prefetch", [0, 3])


class Squares:
    """Like an HDF5 data set, it could also be read whole."""

    def __init__(self, count=23, on_read=lambda index: None):
        self.count, self.on_read, self.buffer = count, on_read, np.zeros(2)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        assert type(index) is int
        self.on_read(index)
        self.buffer[:] = index, index**2
        return self.buffer

    def __array__(self, *_, **__):
        raise AssertionError("it was read whole")


def executor_for(data, batch_size=1, seed=0, **options):
    node = ht.dataloader_op([ht.Dataloader(data, batch_size, **options)])
    return ht.Executor([node], seed=seed, backends=["numpy"])


def take(executor, count=1, name="default"):
    return [executor.run(name)[0].asnumpy().tolist() for _ in range(count)]


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "hetu_bn prefetch"}


def jitter(batch, rng):
    batch += rng.random(batch.shape)
    return batch


@PREFETCH
@pytest.mark.parametrize("options", [{}, {"shuffle": True, "drop_last": False, "augment": jitter}])
def test_a_lazy_data_set_gives_the_batches_of_an_array(options, prefetch):
    array = np.float32([[i, i**2] for i in range(23)])
    lazy = executor_for(Squares(), 5, prefetch=prefetch, **options)
    assert take(lazy, 12) == take(executor_for(array, 5, **options), 12)
    assert array[1].tolist() == [1, 1]


def test_only_the_first_sample_and_the_batch_are_read():
    read = []
    executor = executor_for(Squares(10**12, read.append), 3)
    assert read == [0] and executor.get_batch_num() == 10**12 // 3
    take(executor, 2)
    assert read == [0, 0, 1, 2, 3, 4, 5]


def test_a_data_frame_is_read_by_row():
    class Frame(Squares):
        def to_numpy(self, *_, **__):
            return np.eye(2)

        __array__ = to_numpy

    assert take(executor_for(Frame(), 2)) == [[[1, 0], [0, 1]]]


@PREFETCH
@pytest.mark.parametrize(
    "sample, message",
    [
        ([1, 2], r"raw_data\[3\]: expected shape \(\) as at \[2\], got \(2,\)"),
        ("cat.png", r"raw_data\[3\]: expected an array of real numbers"),
        ((np.ones(2), 1), "for inputs and labels, make every sample a tuple"),
    ],
)
def test_a_bad_sample_is_named(sample, message, prefetch):
    executor = executor_for(dict(enumerate([0, 1, 2, sample])), 2, prefetch=prefetch)
    assert take(executor) == [[0, 1]]
    with pytest.raises(ht.FeedError, match=message):
        executor.run()


@PREFETCH
@pytest.mark.parametrize("kind", [OSError, SystemExit])
def test_an_error_reaches_the_run_of_its_batch_which_can_be_tried_again(kind, prefetch):
    failures = [kind("the disk is asleep")]

    def fail_once(index):
        if index == 2 and failures:
            raise failures.pop()

    executor = executor_for(Squares(on_read=fail_once), prefetch=prefetch)
    assert take(executor, 2) == [[[0, 0]], [[1, 1]]]
    with pytest.raises(kind, match="the disk is asleep"):
        executor.run()
    assert take(executor, 2) == [[[2, 4]], [[3, 9]]]


def test_augmentation_differs_by_batch_and_seed_and_is_the_same_for_the_loaders_of_a_run():
    x, mask = (ht.dataloader_op([ht.Dataloader([0], 1, augment=jitter)]) for _ in "ab")
    executors = [ht.Executor([x, mask], seed=seed, backends=["numpy"]) for seed in (0, 1)]
    drawn = [[float(value) for value in each.run()] for each in executors * 3]
    assert all(a == b for a, b in drawn) and len({a for a, _ in drawn}) == 6


@PREFETCH
def test_a_checkpoint_resumes_the_batches_and_their_augmentation(prefetch, tmp_path):
    options = {"shuffle": True, "augment": jitter, "prefetch": prefetch}
    first, second = (executor_for(Squares(), 5, seed, **options) for seed in (1, 2))
    take(first, 3), take(second, 2)
    first.save(tmp_path, "file")
    expected = take(first, 6)
    for executor in (first, second):
        executor.load(tmp_path, "file")
        assert take(executor, 6) == expected


def test_it_reads_ahead_in_one_thread_at_a_time_and_each_batch_once():
    read = []
    data = Squares(on_read=lambda index: read.append((index, threading.current_thread().name)))
    x = ht.dataloader_op([ht.Dataloader(data, 1, "a", prefetch=2), ht.Dataloader(data, 1, "b")])
    y = ht.dataloader_op([ht.Dataloader(data, 1, "a")])
    executor = ht.Executor({"a": [x, y], "b": [x]})
    read.clear()
    take(executor, 2, "a"), take(executor, 1, "b")
    here, behind = (0, threading.current_thread().name), "hetu_bn prefetch"
    assert read == [here, here, *[(i, behind) for i in (1, 1, 2, 2, 3, 3)], here]


@pytest.mark.parametrize("fails", [False, True])
def test_the_thread_stops_with_its_executor(fails):
    before = workers()
    executor = executor_for({0: 0, 1: "text" if fails else 1}, prefetch=1)
    take(executor)
    (thread,) = workers() - before
    if fails:
        with pytest.raises(ht.FeedError):
            executor.run()
    del executor
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def stuck_at_sample_1():
    """An executor whose thread is in the middle of reading, and the event that lets it go on."""
    reading, go_on, process = threading.Event(), threading.Event(), os.getpid()

    def block(index):
        if index == 1 and os.getpid() == process:
            reading.set(), go_on.wait(60)

    executor = executor_for(Squares(on_read=block), prefetch=2)
    take(executor)
    assert reading.wait(60)
    return executor, go_on


def exit_code_of_a_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start(), child.join(60)
    return child.exitcode


@posix
@forks
def test_a_fork_waits_until_the_data_set_has_let_go_of_its_locks():
    lock, reading = threading.Lock(), threading.Event()

    def read_slowly(index):
        with lock:
            if index == 1:
                reading.set(), time.sleep(0.2)

    executor = executor_for(Squares(on_read=read_slowly), prefetch=1)
    take(executor)
    assert reading.wait(60)
    assert exit_code_of_a_fork(lambda: sys.exit(take(executor, 2)[1] != [[2, 4]])) == 0


@posix
@forks
def test_parent_and_child_both_go_on_after_a_fork_in_the_middle_of_a_batch(monkeypatch):
    monkeypatch.setattr("hetu_bn.runtime.prefetch._FORK_SECONDS", 0)
    (executor, go_on), expected = stuck_at_sample_1(), [[[i, i**2]] for i in range(1, 6)]
    assert exit_code_of_a_fork(lambda: sys.exit(take(executor, 5) != expected)) == 0
    go_on.set()
    assert take(executor, 5) == expected


@posix
@forks
@pytest.mark.timeout(120)
def test_a_data_set_may_fork():
    codes = []
    data = Squares(on_read=lambda _: codes.append(exit_code_of_a_fork(lambda: os._exit(7))))
    assert take(executor_for(data, prefetch=1), 3)[2] == [[2, 4]]
    assert codes[:3] == [7, 7, 7]


@posix
def test_ctrl_c_ends_a_wait_and_loses_no_batch():
    executor, go_on = stuck_at_sample_1()
    ctrl_c = threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        ctrl_c.start()
        executor.run()
    go_on.set()
    assert take(executor, 2) == [[[1, 1]], [[2, 4]]]


@pytest.mark.timeout(120)
def test_an_interrupt_at_any_call_in_prefetching_loses_no_batch():
    def interrupt(frame, event, argument):
        nonlocal countdown
        if not frame.f_code.co_filename.endswith("prefetch.py") or frame.f_code.co_name == "_stop":
            return None
        countdown -= event in ("call", "return")
        if countdown == 0:
            countdown = -1
            raise KeyboardInterrupt
        return interrupt

    for start in range(1, 1000):
        executor, countdown, got = executor_for(range(9), prefetch=2), start, []
        previous = sys.gettrace()
        sys.settrace(interrupt)
        try:
            got += take(executor)
            got += take(executor)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        assert got + take(executor, 5 - len(got)) == [[0], [1], [2], [3], [4]]
    assert 20 < start < 999
