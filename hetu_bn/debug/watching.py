"""A callback on each step's values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hetu_bn.backends.steps import Step
from hetu_bn.core.devices import Call
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.runtime.executor import Executor
from hetu_bn.runtime.replay import host_copies, keep_original


@contextmanager
def watch(
    executor: Executor, callback: Callable[[Step, list[Any], list[Any]], object]
) -> Iterator[None]:
    """Inside, the executor calls `callback(step, inputs, outputs)` after each step of a run.

    The arrays are NumPy copies, and an output that nothing needs is None. If the callback raises,
    the run changes no state.
    """
    if not callable(callback):
        raise bad_argument("callback", "a function", callback, wrong_type=True)
    outer = executor._observer

    def observer(step: Step, inputs: Sequence[Any], outputs: Sequence[Any], call: Call) -> None:
        def watched() -> None:
            before = host_copies(step.inputs, inputs)
            call()
            callback(step, before, host_copies(step.outputs, outputs))

        keep_original(step, inputs)
        if outer is None:
            watched()
        else:
            outer(step, inputs, outputs, watched)

    executor._observer = observer
    try:
        yield
    finally:
        executor._observer = outer
