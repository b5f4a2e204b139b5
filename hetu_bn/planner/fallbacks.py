"""Which fallbacks cost something, and the warning about heavy work on NumPy."""

import warnings

from hetu_bn.backends.steps import NO_KERNEL, NOT_INSTALLED, Options, Refusal, Step, in_words
from hetu_bn.core.dtypes import FLOAT64, FLOATS
from hetu_bn.core.errors import BackendWarning
from hetu_bn.core.placement import HOST, device_of
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.names import name_of
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import PlaceholderOp, VariableOp

_FEW_VALUES = 4096  # below this, a simple op takes microseconds on any back end
_HEAVY = 20_000_000  # floating-point operations: about a millisecond on NumPy
# On NumPy, an op that `is_heavy` takes about as long for one value as for this many operations.
_WORK_PER_VALUE = 50
_warned: set[int] = set()  # ids of nodes


def flops(step: Step) -> int:
    """Multiplications and additions in a convolution or a matrix product; 0 for other steps."""
    call = step.unfused[0]  # without its epilogue
    if not isinstance(call.op, Builtin) or not call.outputs:
        return 0
    return call.op.flops([value.shape for value in call.inputs], call.outputs[0].shape)


def _largest(step: Step) -> int:
    return max((value.size for value in (*step.inputs, *step.outputs)), default=0)


def _is_heavy(step: Step) -> bool:
    return isinstance(step.op, Builtin) and step.op.is_heavy


def _refusals(step: Step) -> list[Refusal]:
    """Those of the back ends that know the step's op."""
    return [refusal for refusal in step.refusals if refusal.reason != NO_KERNEL]


def costly_fallback(step: Step, options: Options) -> str:
    """Why the step runs on a slower back end or device than it might; empty if that is harmless."""
    if step.nodes and step.device != device_of(step.op.ctx or options.device):
        return step.fallback_reason or ""
    simple = not flops(step) and not _is_heavy(step)
    if simple and step.device == HOST and _largest(step) < _FEW_VALUES:
        return ""
    return in_words(_refusals(step))


def _work(step: Step) -> int:
    return _WORK_PER_VALUE * _largest(step) if _is_heavy(step) else flops(step)


def _float_sources(steps: list[Step]) -> list[Op]:
    """The floating-point variables and feeds that these steps' layers compute from."""
    forward = [step.op for step in steps if step.part == "forward"]
    order = topo_sort(forward or [step.op for step in steps])
    return [n for n in order if isinstance(n, VariableOp | PlaceholderOp) and n.dtype in FLOATS]


def warn_about_fallbacks(steps: list[Step]) -> None:
    """Warns if faster back ends declined heavy work, once for the plans that share those nodes."""
    slow = [
        step
        for step in steps
        if step.backend == "numpy"
        and _work(step)
        # A missing library has a warning of its own.
        and any(refusal.reason != NOT_INSTALLED for refusal in _refusals(step))
    ]
    ids = {step.op.id for step in slow}
    if sum(map(_work, slow)) < _HEAVY or not _warned.isdisjoint(ids):
        return
    sources = _float_sources(slow)
    wide = [node for node in sources if node.dtype == FLOAT64]
    if wide and len(wide) == len(sources):  # float64 throughout is a choice, not a slip
        return
    worst = max(slow, key=_work)
    others = f" and {len(slow) - 1} more step{'s' if len(slow) > 2 else ''}" if slow[1:] else ""
    message = (
        f"{name_of(worst.op)}{others} will run on NumPy, which is slower "
        f"({in_words(_refusals(worst))}). print(executor.plan()) lists the fallbacks."
    )
    if wide:
        source = f"{name_of(wide[0])!r}, which is float64,\n  {wide[0].origin}"
        message += f"\nThe type comes from {source}"
    warnings.warn_explicit(message, BackendWarning, worst.op.origin.file, worst.op.origin.line)
    _warned.update(ids)
