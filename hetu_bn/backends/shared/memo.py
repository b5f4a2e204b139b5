"""Making kernels is most of planning, and networks repeat their layers: equal steps share one."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from hetu_bn.backends.steps import Options, Step, Value
from hetu_bn.graph.builtin import settings_of

_T = TypeVar("_T")


def once(make: Callable[[Step, Options], _T], step: Step, options: Options) -> _T:
    """`make(step, options)`, or what it gave for an equal step.

    So the result must refer to inputs and outputs by their positions, and hold no `Value`.
    """
    key = make, _signature(step)
    if key not in options.memo:  # the step is kept, since a key may hold an array's `id`
        options.memo[key] = make(step, options), step
    made: _T = options.memo[key][0]
    return made


def _signature(step: Step) -> tuple[object, ...]:
    numbers: dict[Value, int] = {}

    def number(values: Sequence[Value]) -> tuple[int, ...]:
        return tuple([numbers.setdefault(value, len(numbers)) for value in values])

    parts = tuple(
        (type(part.op), settings_of(part.op, lambda node: None), number(part.inputs))
        + (number(part.outputs), number([part.like] if part.like else []))
        for part in step.unfused
    )
    ends = number(step.inputs), number(step.outputs), tuple(step.needed)
    return parts, ends, tuple([(value.shape, value.dtype, value.order) for value in numbers])
