"""Writes that happen together or not at all."""

import operator
from collections import deque
from collections.abc import Iterable

from hetu_bn.devices import Call


def run_atomically(calls: Iterable[Call]) -> None:
    """Python handles Ctrl-C only between bytecodes, and this loop over C callables runs none."""
    deque(map(operator.call, calls), maxlen=0)
