"""Runs the op case table on a back end or a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.registry import named_backends
from hetu_bn.debug.statistics import peek
from hetu_bn.dtypes import FLOAT64, FLOATS, DType, as_dtype
from hetu_bn.graph.autodiff import gradients
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Variable
from hetu_bn.ops.arguments import bad_argument
from hetu_bn.placement import Ctx, as_context, device_of
from hetu_bn.planner.plan import Plan
from hetu_bn.runtime.executor import Executor
from hetu_bn.testing.backends import compare_backends, default_tolerance, difference
from hetu_bn.testing.cases import CASES, Case


def case_names() -> list[str]:
    return [case.name for case in CASES]


def _check_case(case: Case, dtype: DType, **where: Any) -> Plan:
    arrays = case.arrays(dtype)
    feeds: dict[Op, Any] = {Variable(f"input{i}", dtype=dtype): x for i, x in enumerate(arrays)}
    node = case.build(*feeds)
    expected = case.expected(*(x.astype(FLOAT64) for x in arrays))
    (value,) = peek(Executor([node], seed=0, **where), "default", None, feeds, inference=False)
    weights = np.random.default_rng(1).standard_normal(expected.shape)
    first = gradients(node * node * weights, list(feeds))
    second = gradients([grad * grad for grad in first], list(feeds))
    plan = compare_backends([node, *first, *second], feeds, inference=False, **where)
    if problem := difference(value, expected, default_tolerance([dtype])):
        raise node.error(AssertionError, f"it gives {problem}")
    return plan


def check_backend(
    backend: str | None = None,
    *,
    ctx: Ctx = None,
    dtype: Any = np.float32,
    cases: Sequence[str] | None = None,
) -> list[str]:
    """Checks every built-in op's value and first two derivatives; `cases` picks some by name.

    Without `backend`, checks the default back ends of the device `ctx`. Returns the cases in which
    the back end (or any but NumPy on that device) ran a step. One AssertionError lists all that
    fail; it is also raised if the whole table never reached the back end.
    """
    dtype, known = as_dtype(dtype), case_names()
    if dtype not in FLOATS:
        raise bad_argument("dtype", "a floating-point type", dtype)
    chosen = known if cases is None else [cases] if isinstance(cases, str) else list(cases)
    if unknown := [name for name in chosen if name not in known]:
        raise bad_argument("cases", "names from case_names()", unknown)
    backends = None if backend is None else named_backends(backend)
    device = device_of(as_context(ctx or "cpu"))
    ran, failures = [], []
    for case in CASES:
        if case.name not in chosen:
            continue
        try:
            plan = _check_case(case, dtype, backends=backends, ctx=device)
        except AssertionError as error:
            failures.append(f"case {case.name}: {error}")
            continue
        except Exception as error:
            error.add_note(f"in case {case.name}")
            raise
        # A copy to or from the device is no sign that it has a kernel for the case.
        used = {step.backend for step in plan.steps if step.nodes and step.device == device}
        if used & {backend} if backend else used - {"numpy"}:
            ran.append(case.name)
    if failures:
        raise AssertionError("\n".join([f"{len(failures)} of {len(chosen)} cases fail", *failures]))
    if cases is None and not ran:
        raise AssertionError(
            f"no case ran on {backend or 'a fast back end'} on {device} in {dtype}"
        )
    return ran
