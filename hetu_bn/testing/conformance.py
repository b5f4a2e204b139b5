"""Runs the op case table on a back end or a device."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.registry import named_backends
from hetu_bn.debug.statistics import peek
from hetu_bn.devices import open_device
from hetu_bn.dtypes import FLOAT64, FLOATS, Array, DType, as_dtype
from hetu_bn.errors import BackendWarning, BatchNormWarning, LabelError
from hetu_bn.graph.autodiff import gradients
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Variable
from hetu_bn.ops.arguments import bad_argument
from hetu_bn.placement import Ctx, as_context, device_of
from hetu_bn.runtime.executor import Executor
from hetu_bn.testing import variants
from hetu_bn.testing.backends import check_steps, compare_backends, default_tolerance, difference
from hetu_bn.testing.cases import CASES, Case
from hetu_bn.testing.scenarios import SCENARIOS
from hetu_bn.testing.settings import SETTINGS
from hetu_bn.testing.target import Target

Check = tuple[str, Callable[[], object]]  # what sets it apart within its case, and how to run it


def case_names() -> list[str]:
    """The names that `check_backend(cases=...)` accepts, in the order that it runs them."""
    return [*(case.name for case in (*CASES, *SETTINGS)), *SCENARIOS]


def _check_row(case: Case, target: Target, dtype: DType) -> None:
    """The value against the row's own answer, and two derivatives against NumPy."""
    arrays = case.arrays(dtype)
    feeds: dict[Op, Any] = {Variable(f"input{i}", dtype=dtype): x for i, x in enumerate(arrays)}
    node = case.build(*feeds)
    expected = case.expected(*(x.astype(FLOAT64) for x in arrays))
    weights = np.random.default_rng(1).standard_normal(expected.shape)
    first = gradients(node * node * weights, list(feeds))
    second = gradients([grad * grad for grad in first], list(feeds))
    where: dict[str, Any] = {"backends": target.backends, "ctx": target.device}
    target.note(compare_backends([node, *first, *second], feeds, inference=False, **where))
    alone = target.executor([node])  # without gradients, more is fused and folded
    target.note(check_steps(alone, feeds, False))
    (value,) = peek(alone, "default", None, feeds, inference=False)
    if problem := difference(value, expected, default_tolerance([dtype])):
        raise node.error(AssertionError, f"it gives {problem}")


class _Variants:
    """A row's value and first derivative, checked kernel by kernel on inputs of any size."""

    def __init__(self, case: Case, target: Target, dtype: DType) -> None:
        self.case, self.target, self.dtype = case, target, dtype
        self.inputs = [Variable(f"input{i}", dtype=dtype) for i in range(len(case.inputs))]
        self.node = case.build(*self.inputs)
        self.dy = Variable("output_gradient", dtype=self.node.dtype)
        self.nodes = [self.node, *gradients(self.node, self.inputs, self.dy)]

    def with_gradient(self, arrays: list[Array]) -> list[Array]:
        """The inputs, and a gradient for the output that they give."""
        shaped = (Variable("input", dtype=self.dtype, shape=x.shape) for x in arrays)
        shape: Any = self.case.build(*shaped).static_shape
        return [*arrays, np.random.default_rng(1).normal(size=shape).astype(self.dy.dtype)]

    def check(self, executor: Executor, arrays: Sequence[Array]) -> None:
        feeds: dict[Op, Array] = dict(zip([*self.inputs, self.dy], arrays, strict=True))
        plan = executor.plan(feed_shapes={node: x.shape for node, x in feeds.items()})
        if self.target.note(plan):
            check_steps(executor, feeds, False)

    def check_size(self, shapes: Sequence[tuple[int, ...]]) -> None:
        arrays = self.with_gradient(variants.filled(self.case, shapes, self.dtype))
        try:
            self.check(self.target.executor(self.nodes), arrays)
        except LabelError:
            # An axis that has shrunk may be too short for the row's indices.
            own = self.case.arrays(self.dtype)
            if all(new.size >= old.size for new, old in zip(arrays, own, strict=False)):
                raise

    def __iter__(self) -> Iterator[Check]:
        for label, shapes in variants.other_sizes(self.case):
            yield (
                f"{label}: {', '.join(map(str, shapes))}",
                functools.partial(self.check_size, shapes),
            )
        free = variants.free_inputs(self.case)
        if self.node.dtype in FLOATS:
            free.append(len(self.inputs))
        elif self.node.op_type == "CastOp":  # no standard says which integer a NaN becomes
            return
        own = self.with_gradient(self.case.arrays(self.dtype))
        executor = self.target.executor(self.nodes)
        for label, arrays in variants.other_values(own, free):
            yield label, functools.partial(self.check, executor, arrays)


def _checks(name: str, target: Target, dtype: DType) -> Iterator[Check]:
    if name in SCENARIOS:
        yield "", functools.partial(SCENARIOS[name], target, dtype)
    for case in (*CASES, *SETTINGS):
        if case.name == name:
            yield "", functools.partial(_check_row, case, target, dtype)
            yield from _Variants(case, target, dtype)


def _report(name: str, checks: Iterator[Check]) -> str:
    """Empty if all checks pass. Otherwise the first failure in full, and the others by name."""
    failures = []
    for label, check in checks:
        try:
            check()
        except Exception as error:
            raised = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
            notes = "".join(f"\n  {note}" for note in getattr(error, "__notes__", ()))
            failures.append((label, f"{raised}{error}{notes}"))
    if not failures:
        return ""
    (label, problem), *others = failures
    also = f"\n  it also fails with: {'; '.join(other for other, _ in others)}" if others else ""
    return f"case {name}{f' [{label}]' if label else ''}: {problem}{also}"


def check_backend(
    backend: str | None = None,
    *,
    ctx: Ctx = None,
    dtype: Any = np.float32,
    cases: Sequence[str] | None = None,
) -> list[str]:
    """Runs the conformance table, and returns the cases in which the back end ran a step.

    The table offers every built-in op with its first two derivatives, at small, large and odd
    sizes, and with NaN, infinity and extreme values. It also runs the optimizers, clipping, moving
    averages, the running statistics, dropout, and inputs on which a careless batch norm loses its
    accuracy.

    Args:
        backend: A back end's name. None checks the default back ends of the device.
        ctx: The device; the CPU by default.
        dtype: The floating-point type of the inputs.
        cases: Some of `case_names()`; all by default.

    Raises:
        AssertionError: One error lists every case that fails, also if a kernel raises. It is also
            raised if the whole table never reached the back end.

    >>> import hetu_bn as ht
    >>> ht.testing.check_backend("numpy", cases=["relu"])
    ['relu']
    """
    dtype, known = as_dtype(dtype), case_names()
    if dtype not in FLOATS:
        raise bad_argument("dtype", "a floating-point type", dtype)
    chosen = known if cases is None else [cases] if isinstance(cases, str) else list(cases)
    if unknown := [name for name in chosen if name not in known]:
        raise bad_argument("cases", "names from case_names()", unknown)
    # A missing back end or device is the caller's error, not a failure of every case.
    named_backends(backend or ())
    open_device(device := device_of(as_context(ctx or "cpu")))
    targets = {name: Target(backend, device) for name in known if name in chosen}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        for category in (BackendWarning, BatchNormWarning, RuntimeWarning):  # the table causes them
            warnings.simplefilter("ignore", category)
        reports = [_report(name, _checks(name, target, dtype)) for name, target in targets.items()]
    if failures := list(filter(None, reports)):
        raise AssertionError("\n".join([f"{len(failures)} of {len(chosen)} cases fail", *failures]))
    ran = [name for name, target in targets.items() if target.ran]
    if cases is None and not ran:
        raise AssertionError(
            f"no case ran on {backend or 'a fast back end'} on {device} in {dtype}"
        )
    return ran
