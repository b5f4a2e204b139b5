"""Which fallbacks cost something, and the warning about heavy work on NumPy."""

import warnings

from hetu_bn.backends.convolution import convolution_of
from hetu_bn.dtypes import FLOAT64, FLOATS
from hetu_bn.errors import BackendWarning
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import PlaceholderOp, VariableOp
from hetu_bn.ir import Options, Step
from hetu_bn.ops.convolution import ConvolutionPass
from hetu_bn.ops.matmul import BatchMatMulOp
from hetu_bn.placement import HOST, device_of

_FEW_VALUES = 4096  # below this, a simple op takes microseconds on any back end
_HEAVY = 20_000_000  # floating-point operations: about a millisecond on NumPy
# NumPy's batch norm and pooling take about as long for one value as for this many operations.
_WORK_PER_VALUE = 50
_warned: set[int] = set()  # ids of nodes


def flops(step: Step) -> int:
    """Multiplications and additions in a convolution or a matrix product; 0 for other steps."""
    call = step.unfused[0]  # without its epilogue
    op, inputs, outputs = call.op, call.inputs, call.outputs
    if isinstance(op, BatchMatMulOp):
        return 2 * outputs[0].size * inputs[0].shape[-2 if op.trans_A else -1]
    return convolution_of(step).flops if isinstance(op, ConvolutionPass) else 0


def _largest(step: Step) -> int:
    return max((value.size for value in (*step.inputs, *step.outputs)), default=0)


def _is_norm_or_pooling(step: Step) -> bool:
    return step.op_type.startswith(("BatchNorm", "MaxPool", "AvgPool"))


def _refusals(step: Step) -> list[str]:
    """The reasons of those back ends that know the step's op, but did not take the step."""
    reasons = (step.fallback_reason or "").split("; ")
    return [reason for reason in reasons if reason and not reason.endswith("no kernel for this op")]


def costly_fallback(step: Step, options: Options) -> str:
    """Why the step runs on a slower back end or device than it might; empty if that is harmless."""
    if step.nodes and step.device != device_of(step.op.ctx or options.device):
        return step.fallback_reason or ""
    simple = not flops(step) and not _is_norm_or_pooling(step)
    if simple and step.device == HOST and _largest(step) < _FEW_VALUES:
        return ""
    return "; ".join(_refusals(step))


def _work(step: Step) -> int:
    return _WORK_PER_VALUE * _largest(step) if _is_norm_or_pooling(step) else flops(step)


def _float_sources(steps: list[Step]) -> list[Op]:
    """The floating-point variables and feeds that these steps' layers compute from."""
    forward = [step.op for step in steps if step.op.origin.part == "forward"]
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
        and any(not reason.endswith("not installed") for reason in _refusals(step))
    ]
    ids = {step.op.id for step in slow}
    if sum(map(_work, slow)) < _HEAVY or not _warned.isdisjoint(ids):
        return
    sources = _float_sources(slow)
    wide = [node for node in sources if node.dtype == FLOAT64]
    if wide and len(wide) == len(sources):  # float64 throughout is a choice, not a slip
        return
    worst = max(slow, key=_work)
    others = f" and {len(slow) - 1} more step{'s' * (len(slow) > 2)}" if slow[1:] else ""
    message = (
        f"{worst.op.name}{others} will run on NumPy, which is slower "
        f"({'; '.join(_refusals(worst))}). print(executor.plan()) lists the fallbacks."
    )
    if wide:
        message += f"\nThe type comes from {wide[0].name!r}, which is float64,\n  {wide[0].origin}"
    warnings.warn_explicit(message, BackendWarning, worst.op.origin.file, worst.op.origin.line)
    _warned.update(ids)
