"""What the planner, the back ends and the runtime pass to each other: values, steps, kernels."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hetu_bn.core.devices import BYTE, Call, Reader
from hetu_bn.core.dtypes import DType
from hetu_bn.core.placement import Context
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op

Order = tuple[int, ...]  # the axes as they lie in memory, outermost first


@dataclass(frozen=True)
class Opaque:
    """A library's private format. Kernels get such a value as an array of bytes."""

    name: str
    nbytes: int
    details: Any


Layout = Order | Opaque
Storage = Literal["arena", "feed", "variable", "prepared", "result"]


def plain(shape: Shape) -> Order:
    """The order of a C-contiguous array."""
    return tuple(range(len(shape)))


def strides(shape: Shape, order: Order, itemsize: int) -> Shape:
    """In bytes, for a dense array whose axes lie in this order."""
    result, step = [0] * len(shape), itemsize
    for axis in reversed(order):
        result[axis] = step
        step *= shape[axis]
    return tuple(result)


@dataclass(eq=False, slots=True)
class Value:
    """One tensor of a plan. A view has a `base`, whose memory it covers whole."""

    shape: Shape
    dtype: DType
    device: Context
    node: Op
    layout: Layout
    producer: Step | None = None
    base: Value | None = None
    storage: Storage = "arena"
    offset: int = 0

    @property
    def root(self) -> Value:
        """The value that owns the memory."""
        return self.base or self

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in its layout."""
        if isinstance(self.layout, Opaque):
            return self.layout.nbytes
        return self.size * self.dtype.itemsize

    @property
    def order(self) -> Order:
        """The layout; for an opaque one, the plain order that it would be converted to."""
        return plain(self.shape) if isinstance(self.layout, Opaque) else self.layout

    @property
    def form(self) -> tuple[Shape, DType, Shape]:
        """The shape, type and strides of the array that kernels get."""
        if isinstance(self.layout, Opaque):
            return (self.nbytes,), BYTE, (1,)
        return self.shape, self.dtype, strides(self.shape, self.layout, self.dtype.itemsize)

    def has_layout(self, layout: Layout) -> bool:
        """Whether its elements lie in memory as they would in this layout."""
        if isinstance(layout, Opaque) or isinstance(self.layout, Opaque):
            return layout == self.layout
        if layout == self.layout or self.size == 0:
            return True
        # Where an axis of size 1 stands makes no difference.
        ours, theirs = ([a for a in order if self.shape[a] != 1] for order in (self.layout, layout))
        return ours == theirs

    def sibling(self, layout: Layout, device: Context | None = None) -> Value:
        """A new value of this shape and type."""
        return Value(self.shape, self.dtype, device or self.device, self.node, layout)


def reshaped_order(value: Value, shape: Shape) -> Order | None:
    """The order in which the value's memory has this other shape, if there is one."""
    if value.has_layout(plain(value.shape)):
        return plain(shape)
    old = strides(value.shape, value.order, 1)
    runs = [(size, step) for size, step in zip(value.shape, old, strict=True) if size != 1]
    steps, size, step = list[int](), 1, 1
    for wanted in reversed(shape):
        while size % wanted:  # it spans the next axis too, which must lie just outside
            outer_size, outer_step = runs.pop()
            if size != 1 and outer_step != size * step:
                return None
            size, step = size * outer_size, step if size != 1 else outer_step
        steps.insert(0, step)
        size, step = size // wanted, step * wanted
    return tuple(sorted(range(len(shape)), key=lambda axis: (-steps[axis], shape[axis] == 1)))


def reshapable_order(value: Value, shape: Shape) -> Order:
    """An order near the value's own in which it has this other shape too.

    Axes that the reshape joins become neighbours. So a channel shuffle stays channels-last.
    """
    cuts = set(itertools.accumulate(shape, operator.mul))
    runs: list[list[int]] = [[]]
    for axis, count in enumerate(itertools.accumulate(value.shape, operator.mul)):
        runs[-1].append(axis)
        if count in cuts:
            runs.append([])
    runs.sort(
        key=lambda run: min((value.order.index(a) for a in run if value.shape[a] > 1), default=0)
    )
    return tuple(itertools.chain(*runs))


@dataclass
class Offer:
    """A back end's offer to run one step."""

    # (inputs, outputs, scratch) -> call. Arrays have the value's shape and its layout's strides;
    # an output that nothing needs is None. Binding again replaces the earlier binding.
    # A `NativeCall` is bound once, and joined with its neighbours; any other call is bound again
    # for each run if it uses a large feed or result.
    bind: Callable[[Sequence[Any], Sequence[Any], Any], Call]
    implementation: str = ""
    # By position. An input that is not listed may have any axis order; such an output is plain.
    input_layouts: Mapping[int, Layout] = field(default_factory=dict)
    output_layouts: Mapping[int, Layout] = field(default_factory=dict)
    scratch_bytes: int = 0
    # For an output, the inputs whose memory it may take when nothing reads them later.
    overwrites: Mapping[int, Sequence[int]] = field(default_factory=dict)
    # The call cannot fail and runs no Python code, so it may write variables where they are.
    atomic: bool = False
    # For a kernel that cannot raise: what checks a host copy of its first input. The runtime calls
    # it before the run writes any variable.
    input_check: Reader | None = None


# The reason of a back end that leaves a step to a later one at no cost.
NO_KERNEL = "no kernel for this op"
NOT_INSTALLED = "not installed"


class Refusal(NamedTuple):
    """Why a back end did not take a step. Without a back end, why its whole device did not."""

    backend: str | None
    reason: str

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}" if self.backend else self.reason


def in_words(refusals: Iterable[Refusal]) -> str:
    """All of them on one line."""
    return "; ".join(map(str, refusals))


@dataclass(eq=False, slots=True)
class Step:
    """One kernel call. `op` gives its attributes; `inputs` leaves out the shape-only ones."""

    op: Op
    inputs: list[Value]
    outputs: list[Value]
    device: Context
    nodes: list[Op]  # the user's nodes that this computes
    like: Value | None = None  # a shape-only input, whose layout suits the output
    # Whether it may be prepared: run once for each change of the weights, if it reads only those.
    preparable: bool = False
    # For a fused step, the steps that it stands for, in order. `op` is then that of the main one.
    parts: list[Step] = field(default_factory=list)
    needed: list[bool] = field(default_factory=list)  # by output
    # "prepare" runs when variables have changed; "commit" writes them, after all of "run".
    phase: Literal["prepare", "run", "commit"] = "run"
    backend: str = ""
    refusals: Sequence[Refusal] = ()  # of the back ends that were asked before that one
    kernel: Offer | None = None
    scratch: Value | None = None

    def __post_init__(self) -> None:
        self.needed = self.needed or [True] * len(self.outputs)

    @property
    def op_type(self) -> str:
        """That of the step's main op."""
        return self.op.op_type

    @property
    def implementation(self) -> str:
        """Which of its back end's kernels runs it."""
        return self.kernel.implementation if self.kernel else ""

    @property
    def fallback_reason(self) -> str | None:
        """Why the back ends that were asked first did not take it; None if none was."""
        return in_words(self.refusals) or None

    @property
    def part(self) -> str:
        """The part of the run that it belongs to: "forward", "gradient" or "update"."""
        return self.op.origin.part

    @property
    def writes(self) -> tuple[int, ...]:
        """The inputs that are variables, whose new values are its first outputs."""
        return self.op.writes if isinstance(self.op, Builtin) else ()

    @property
    def unfused(self) -> list[Step]:
        """The steps that it stands for, or itself."""
        return self.parts or [self]

    def set_input(self, index: int, value: Value) -> None:
        """Replaces an input, in the step's parts too."""
        old, self.inputs[index] = self.inputs[index], value
        for part in self.parts:
            part.inputs = [value if each is old else each for each in part.inputs]

    @property
    def results(self) -> list[Value]:
        """The outputs that something needs."""
        return [value for value, needed in zip(self.outputs, self.needed, strict=True) if needed]

    def __repr__(self) -> str:
        return f"<{self.op_type} {self.op.name} on {self.backend or self.device}>"


@dataclass(frozen=True)
class Options:
    """Everything but the graph and the feeds' shapes that a plan depends on."""

    device: Context
    backends: tuple[str, ...]
    threads: int
    optimize: bool = True
    allow_tf32: bool = False
    # Keep every write to a variable out of the steps, so that they can be watched or repeated.
    staged: bool = False
    # Whether the plan writes no variable, so that what it derives from weights can be kept.
    prepares: bool = False
    # Batch norms whose `inplace=True` proved unsafe.
    keep_input: frozenset[Op] = frozenset()
    # The optimizers' nodes that only add to their sums of gradients in this run.
    accumulating: frozenset[Op] = frozenset()
    # This process's place in a data-parallel job.
    rank: int = 0
    ranks: int = 1
    # For back ends to keep what equal steps of one plan can share.
    memo: dict[Any, Any] = field(default_factory=dict, init=False, compare=False, repr=False)
