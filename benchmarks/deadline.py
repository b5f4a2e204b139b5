"""Runs measurements one after the other, within a time limit, whatever happens to one of them."""

import multiprocessing
import time
import traceback
from concurrent.futures import ProcessPoolExecutor


def _stop(pool):
    for process in multiprocessing.active_children():
        process.kill()
    pool.shutdown()


def results(jobs, seconds, seconds_each):
    """Yields `(result, None)` or `(None, what went wrong)` for each job, as soon as it is known.

    A job is a function that pickle can pass to a worker process. After a failure a new worker
    starts, since one bad memory access makes every later CUDA call of a process fail.
    """
    end, pool = time.monotonic() + seconds, None
    try:
        for job in jobs:
            limit = min(seconds_each, end - time.monotonic())
            if limit <= 0:
                yield None, "no time was left"
                continue
            pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            try:
                yield pool.submit(job).result(limit), None
                continue
            except TimeoutError:
                problem = f"stopped after {limit:.0f} s"
            except Exception as error:
                traceback.print_exception(error)
                problem = f"failed with {type(error).__name__}"
            _stop(pool)
            pool = None
            yield None, problem
    finally:
        if pool:
            _stop(pool)
