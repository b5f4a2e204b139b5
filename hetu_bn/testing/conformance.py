"""Runs the conformance table on a back end or a device."""

import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hetu_bn.backends.registry import named_backends
from hetu_bn.core.devices import open_device
from hetu_bn.core.dtypes import FLOAT32, FLOATS, as_dtype
from hetu_bn.core.errors import BackendWarning, BatchNormWarning
from hetu_bn.core.placement import HOST, Ctx, as_context, device_of
from hetu_bn.ops.base.arguments import bad_argument, integer, number
from hetu_bn.testing.backends import Mismatch
from hetu_bn.testing.protocol import PROMISES
from hetu_bn.testing.ranges import CASES, SHARES
from hetu_bn.testing.report import Report, Target
from hetu_bn.testing.scenarios import SCENARIOS
from hetu_bn.testing.search import Search

# The files that call rules, kernels and a device's methods.
_EXITS = {
    Path(__file__).parents[1] / name
    for name in ("extend.py", "testing/guards.py", "core/devices.py")
}


def case_names() -> list[str]:
    """The names that `check_backend(cases=...)` accepts, in the order that it runs them."""
    return [*PROMISES, *CASES, *SCENARIOS]


def _explained(error: Exception) -> str:
    """What a check found, or else the traceback from where the error left this package."""
    if isinstance(error, Mismatch):
        return str(error).splitlines()[0]
    report = traceback.TracebackException.from_exception(error)
    exits = [i for i, frame in enumerate(report.stack[:-1]) if Path(frame.filename) in _EXITS]
    del report.stack[: max(exits, default=0) + 1]
    return "".join(report.format()).rstrip().replace("\n", "\n  ")


class _Check:
    """The table on one back end, in one type."""

    def __init__(self, backend: str | None, ctx: Ctx, dtype: Any, seed: int, effort: float) -> None:
        self.dtype = as_dtype(dtype)
        if self.dtype not in FLOATS:
            raise bad_argument("dtype", "a floating-point type", dtype)
        self.seed, self.effort = integer("seed", seed), number("effort", effort, 0, 1000)
        # A missing back end or device is the caller's error, not a failure of every case.
        named_backends(backend or ())
        open_device(device := device_of(as_context(ctx or "cpu")))
        self.target = Target(backend, device)
        self.ran: dict[str, bool] = {}

    def failure(self, name: str, draw: Mapping[str, Any] | None = None) -> str:
        """Runs one case. Returns its report if it fails, and else an empty text."""
        before = self.target.kernels
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            for category in (BackendWarning, BatchNormWarning, RuntimeWarning):  # the table's own
                warnings.simplefilter("ignore", category)
            report = self._drawn(name, draw) if name in CASES else self._fixed(name)
        self.ran[name] = self.target.kernels > before
        return report and f"case {name}: {report}"

    def _fixed(self, name: str) -> str:
        try:
            if name in SCENARIOS:
                SCENARIOS[name](self.target, self.dtype)
            elif self.target.device != HOST:
                PROMISES[name](open_device(self.target.device), self.dtype)
        except Exception as error:
            return f"{_explained(error)}\n  repeat with {self._call(name)})"
        return ""

    def _drawn(self, name: str, draw: Mapping[str, Any] | None) -> str:
        search = Search(CASES[name], self.target, self.dtype)
        if draw is None:
            found = search.run(f"{name} {self.seed}", self.effort, SHARES.get(name, 1))
        else:
            problem = search.build(dict(draw))
            picked = problem.draw.picked
            if unknown := {k: v for k, v in draw.items() if k not in picked or picked[k] != v}:
                raise bad_argument("draw", f"choices within the ranges of {name}", unknown)
            found = search.attempt(problem)
        if found is None:
            return ""
        problem, error = found
        repeat = f"{self._call(name)}, draw={problem.draw.choices})"
        return f"{_explained(error)}\n  in {problem.text}\n  repeat with {repeat}"

    def _call(self, name: str) -> str:
        arguments = [repr(self.target.backend)] if self.target.backend is not None else []
        arguments += [f"ctx='{self.target.device}'"] if self.target.device != HOST else []
        arguments += [f"dtype='{self.dtype}'"] if self.dtype != FLOAT32 else []
        return f"ht.testing.check_backend({', '.join([*arguments, f'cases={[name]}'])}"

    def idle(self) -> list[str]:
        """What is wrong if the whole table has run, and left the back end or a rule unused."""
        problems, target = self.target.idle_rules(self.effort >= 1), self.target
        if not any(self.ran.values()):
            name = target.backend or "a fast back end"
            problems.insert(0, f"no case ran on {name} on {target.device} in {self.dtype}")
        return problems


def check_backend(
    backend: str | None = None,
    *,
    ctx: Ctx = None,
    dtype: Any = np.float32,
    cases: Sequence[str] | None = None,
    draw: Mapping[str, Any] | None = None,
    seed: int = 0,
    effort: float = 1,
) -> Report:
    """Runs the conformance table, and returns the cases in which the back end ran a step.

    The table draws the arguments of every built-in op from their ranges, and holds each kernel of
    the op and of its first two derivatives against NumPy. Print the result to see how many steps
    of each op ran, and why the others were declined.

    Args:
        backend: A back end's name. None checks the default back ends of the device.
        ctx: The device; the CPU by default.
        dtype: The floating-point type of most inputs.
        cases: Some of `case_names()`; all by default.
        draw: The choices of the only draw to run, as a failure prints them. It needs one case.
        seed: Another seed draws other combinations.
        effort: Scales the number of draws, and so the time.

    Raises:
        AssertionError: One error lists every case that fails, also if a kernel raises. Without
            `cases`, it is also raised if one of the back end's rules never ran.

    >>> import hetu_bn as ht
    >>> ht.testing.check_backend("numpy", cases=["relu"])
    ['relu']
    """
    known = case_names()
    chosen = known if cases is None else [cases] if isinstance(cases, str) else list(cases)
    if unknown := [name for name in chosen if name not in known]:
        raise bad_argument("cases", "names from case_names()", unknown)
    if draw is not None and not (
        isinstance(draw, Mapping) and len(chosen) == 1 and chosen[0] in CASES
    ):
        raise bad_argument("draw", "a dict of choices for one case that has ranges", draw)
    check, failures = _Check(backend, ctx, dtype, seed, effort), list[str]()
    # Every other case relies on the device's promises.
    for group in (PROMISES, {**CASES, **SCENARIOS}):
        if not failures:
            failures = [r for name in group if name in chosen and (r := check.failure(name, draw))]
    if failures:
        raise AssertionError("\n".join([f"{len(failures)} of {len(chosen)} cases fail", *failures]))
    if cases is None and (idle := check.idle()):
        raise AssertionError("\n".join(idle))
    return Report((name for name, ran in check.ran.items() if ran), check.target.ops)


def conformance_tests(
    backend: str | None = None,
    *,
    ctx: Ctx = None,
    dtypes: Sequence[Any] = (np.float32,),
    seed: int = 0,
    effort: float = 1,
) -> Callable[..., None]:
    """The table as a parametrised pytest function. Give it a name that starts with `test_`.

    Each case is a test in each type, and is skipped if the back end takes no step of it. A last
    test, `every_rule_ran`, fails if a rule has run in none of the types. The arguments are those
    of `check_backend`.

    Example:
        test_npu = ht.testing.conformance_tests(ctx="npu:0", dtypes=["float32", "float16"])
    """
    import pytest

    names, checks = [as_dtype(dtype).name for dtype in dtypes], dict[str, _Check]()

    def check_in(dtype: str) -> _Check:
        if dtype not in checks:  # not before a test runs, so that a fixture may add the device
            checks[dtype] = _Check(backend, ctx, dtype, seed, effort)
            checks[dtype].target = next(iter(checks.values())).target
        return checks[dtype]

    def test(case: str, dtype: str) -> None:
        if case == "every_rule_ran":
            # The other tests may have been deselected, or run in another process.
            for check in map(check_in, names):
                for name in (*CASES, *SCENARIOS):
                    if name not in check.ran and check.idle():
                        check.failure(name)
            if all(idle := [check.idle() for check in checks.values()]):
                pytest.fail("\n".join(idle[0]), pytrace=False)
        elif report := check_in(dtype).failure(case):
            pytest.fail(report, pytrace=False)
        elif not checks[dtype].ran[case] and case not in PROMISES:
            pytest.skip("the back end takes no step of this case")

    rows = [pytest.param(case, dtype) for dtype in names for case in case_names()]
    rows.append(pytest.param("every_rule_ran", "", id="every_rule_ran"))
    marked: Callable[..., None] = pytest.mark.parametrize(("case", "dtype"), rows)(test)
    return marked
