"""Writes that happen together or not at all."""

import operator
import signal
import threading
from collections import deque
from collections.abc import Iterable

from hetu_bn.core.devices import Call


def run_atomically(calls: Iterable[Call], in_python: bool = False) -> None:
    """Makes all of these calls, without Ctrl-C coming between them.

    Python handles signals only between bytecodes, and a loop over C callables runs none. If some
    calls are `in_python`, the signal is held back until they have all been made.
    """
    on_main_thread = in_python and threading.current_thread() is threading.main_thread()
    if not (on_main_thread and callable(handler := signal.getsignal(signal.SIGINT))):
        deque(map(operator.call, calls), maxlen=0)
        return
    held = []
    try:
        signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
        run_atomically(calls)
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
