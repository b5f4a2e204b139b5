"""Prepares an executor's next batches in a background thread.

The threads share only a `SimpleQueue` and plain locks, which are written in C. Ctrl-C can leave a
`Future` or a `Condition` locked for good, since they take their locks in Python code.
"""

import os
import threading
import weakref
from queue import SimpleQueue

from hetu_bn.core.dtypes import Array
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Draw
from hetu_bn.runtime.dataloader import DataloaderOp, draw_batches

Loaders = tuple[DataloaderOp, ...]
_STOP_SECONDS = 2  # how long the end of an executor or of the program waits for a batch
_FORK_SECONDS = 10


class _Job:
    """The batches of one run."""

    def __init__(self, loaders: Loaders, draw: Draw) -> None:
        self.loaders, self.draw = loaders, draw
        self.batches: dict[Op, Array] = {}
        self.error: BaseException | None = None
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def run(self) -> None:
        try:
            self.batches = draw_batches(self.loaders, self.draw)
        except BaseException as error:
            self.error = error
        self.unfinished.release()

    def cancel(self) -> None:
        self.loaders = ()

    def wait(self) -> None:
        with self.unfinished:
            pass


_Jobs = dict[tuple[Loaders, Draw], _Job]


def _work(queue: SimpleQueue[_Job | None]) -> None:
    while job := queue.get():
        job.run()
        del job  # an error's traceback may come to hold the executor


def _stop(thread: threading.Thread, queue: SimpleQueue[_Job | None], jobs: _Jobs) -> None:
    for job in jobs.values():
        job.cancel()
    queue.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(_STOP_SECONDS)


class _Worker:
    """A thread that runs jobs in order, for as long as this object lives."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.jobs: _Jobs = {}
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()
        self.thread = threading.Thread(None, _work, "hetu_bn prefetch", [self._queue], daemon=True)
        weakref.finalize(self, _stop, self.thread, self._queue, self.jobs)
        self.thread.start()
        _workers.add(self)

    def submit(self, loaders: Loaders, draw: Draw) -> _Job:
        self._queue.put(job := _Job(loaders, draw))
        return job

    def finish(self, seconds: float) -> None:
        """Waits this long at most for the queue to empty."""
        if self.thread.is_alive() and self.thread is not threading.current_thread():
            self._queue.put(job := _Job((), Draw("", 0, 0)))
            job.unfinished.acquire(timeout=seconds)


_workers: weakref.WeakSet[_Worker] = weakref.WeakSet()


def _before_fork() -> None:
    """In the middle of a batch, a thread may hold a lock that nothing in the child would free."""
    for worker in list(_workers):
        worker.finish(_FORK_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


class Prefetcher:
    """Gives an executor its batches.

    Only one thread reads data at a time, so a data set or a `batch_func` need not be thread-safe.
    """

    def __init__(self) -> None:
        self._worker: _Worker | None = None

    def wait(self, loaders: Loaders, draw: Draw) -> _Job | None:
        """Waits for these batches if they were prefetched, and else until the thread is idle."""
        if (worker := self._worker) is None:
            return None
        if worker.process != os.getpid():  # a forked child has none of its parent's threads
            self._worker = None
            return None
        job = worker.jobs.get((loaders, draw))
        (job or worker.submit((), draw)).wait()
        return job

    def take(self, loaders: Loaders, draw: Draw) -> dict[Op, Array]:
        """Returns this run's batches, and queues the following ones. Hold the store's lock."""
        job = self.wait(loaders, draw)
        if job is not None and job.error is not None:
            self._keep(loaders, draw, range(0))  # so that the next run tries again
            raise job.error
        batches = draw_batches(loaders, draw) if job is None else job.batches
        if ahead := max(node.loader(draw).prefetch for node in loaders):
            # This run's job stays as well, in case the run fails.
            start = draw.position + (job is None)
            self._keep(loaders, draw, range(start, draw.position + ahead + 1))
        return batches

    def _keep(self, loaders: Loaders, draw: Draw, positions: range) -> None:
        """Makes these positions the only ones that have jobs, among the runs of this name."""
        worker = self._worker = self._worker or _Worker()
        wanted = [(loaders, draw._replace(position=p)) for p in positions]
        for key in worker.jobs.keys() - wanted:
            if key[1].name == draw.name:
                worker.jobs.pop(key).cancel()
        for key in wanted:
            if key not in worker.jobs:
                worker.jobs[key] = worker.submit(*key)
