"""Back ends and devices from outside the package. See docs/extending.md."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hetu_bn.backends import base, registry, steps
from hetu_bn.backends.base import Declined
from hetu_bn.backends.steps import Options, Order, Step, Value, plain
from hetu_bn.core.devices import Call, Device, ForeignArray, register_device
from hetu_bn.core.dtypes import DType
from hetu_bn.core.errors import BackendError, BackendWarning
from hetu_bn.core.placement import KINDS
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.planned import PlannedOp
from hetu_bn.ops.base.views import ReshapeOp, TransposeOp
from hetu_bn.planner.table import subject

__all__ = ["Declined", "Device", "Kernel", "register_backend", "register_device"]

_Function = Callable[[list[Any], list[Any]], object]


class _ShapeAndType(NamedTuple):
    shape: Shape
    dtype: DType


class _Spec(_ShapeAndType):
    """What a rule knows of a tensor. It unpacks as `shape, dtype`."""

    layout: Order
    id: int  # the same for each use of one tensor within a step


class _Part(NamedTuple):
    """One of the ops that a fused step stands for, as a rule for that op would be given it."""

    node: Op
    inputs: list[_Spec]
    outputs: list[_Spec]


@dataclass(frozen=True)
class Kernel:
    """What a rule returns in place of a bare function, to ask for layouts.

    A layout lists the axes as they lie in memory, outermost first: (0, 2, 3, 1) is channels-last.
    An array keeps its shape, and has that layout's strides. The planner copies an input that lies
    otherwise. An input or output that is not listed is C-contiguous.

    Args:
        function: Called as `function(inputs, outputs)` on each run.
        input_layouts: Layouts by the input's position.
        output_layouts: Layouts by the output's position.
    """

    function: _Function
    input_layouts: Mapping[int, Sequence[int]] = field(default_factory=dict)
    output_layouts: Mapping[int, Sequence[int]] = field(default_factory=dict)


_Rule = Callable[[Any, list[_Spec], list[_Spec]], _Function | Kernel]


def register_backend(
    name: str, rules: Mapping[Any, _Rule], device: str = "cpu", *, fused: _Rule | None = None
) -> None:
    """Makes `Executor(backends=[name, ...])` try these rules. A second call replaces the first.

    The planner calls `rule(node, inputs, outputs)` with the `.shape`, `.dtype` and `.layout` of
    each tensor. The rule raises `Declined(reason)`, or returns `kernel(inputs, outputs)`, which
    gets C-contiguous arrays on each run and fills the outputs that are not None. For other
    layouts it returns a `Kernel`.

    Args:
        name: The back end's name, as plans show it.
        rules: A rule for each op. A key is an `op_type` such as "TanhOp", or an Op class.
        device: "cpu", "gpu", or a kind from `register_device`. Such a kind uses all its back ends
            unless the executor names some of them.
        fused: A rule for several neighbouring ops as one step. In place of a node it gets a list
            of parts, each with `.node`, `.inputs` and `.outputs`; a tensor's `.id` tells which
            are the same. If it declines, the ops run one by one.
    """
    if not isinstance(name, str) or not name:
        raise BackendError(f"a back end's name must be text, got {name!r}")
    if not isinstance(device, str) or device not in KINDS:
        expected = "'cpu' or 'gpu', or a kind from register_device"
        raise BackendError(f"device must be {expected}, got {device!r}")
    if not isinstance(rules, Mapping):
        raise BackendError(f"rules must be a dict from op types to functions, got {rules!r}")
    if fused is not None and not callable(fused):
        raise BackendError(f"fused must be a function, got {fused!r}")
    backend, known = base.Backend(name, device), list(_op_classes(Op))
    for key, rule in rules.items():
        classes = [kind for kind in known if key is kind or key == kind.__name__]
        if not classes:
            raise BackendError(f"{key!r} is neither an Op class nor the op_type of one")
        if not callable(rule):
            raise BackendError(f"the rule for {key!r} must be a function, got {rule!r}")
        if not any(map(_can_be_a_step, classes)):
            problem = (
                f"the rule for {classes[0].__name__} will never be called: the planner turns that "
                "op into other ops or into a view. Print executor.plan() to see which steps run"
            )
            warnings.warn(problem, BackendWarning, stacklevel=2)
        for kind in classes:
            backend.rule(kind)(functools.partial(_offer, kind, rule))
    if fused is not None:
        backend.fused = functools.partial(_offer_fused, fused)
    registry.register_backend(backend)


def _can_be_a_step(kind: type[Op]) -> bool:
    """A built-in op that is ever computed has a NumPy reference."""
    if not issubclass(kind, Builtin) or issubclass(kind, PlannedOp):
        return True
    has_reference = hasattr(kind, "evaluate") or kind.evaluate_all is not Builtin.evaluate_all
    return has_reference and not issubclass(kind, ReshapeOp | TransposeOp)


def _op_classes(parent: type[Op]) -> Iterator[type[Op]]:
    for kind in parent.__subclasses__():
        yield kind
        yield from _op_classes(kind)


def _is_rewritten(step: Step) -> bool:
    """Whether the planner has given the op inputs or settings that the user's node lacks."""
    op, node = step.op, subject(step)
    if not isinstance(op, Builtin) or not isinstance(node, Builtin) or op.id != node.id:
        return False
    # A convolution may gain an ordinary bias; a batch norm learns which layer it is.
    inputs = set(op.roles) - {*node.roles, "bias"}
    return bool(inputs or op.attributes.keys() - {*node.attributes, "layer"})


def _offer(kind: type, rule: _Rule, op: Op, step: Step, options: Options) -> steps.Offer:
    # A subclass computes something else: ReduceMeanOp is a ReduceSumOp.
    base.require(type(op) is kind, steps.NO_KERNEL)
    base.require(not _is_rewritten(step), "it has inputs or settings that the node lacks")
    return _adopt(rule, op, step, {})


def _offer_fused(rule: _Rule, op: Op, step: Step, options: Options) -> steps.Offer:
    ids: dict[Value, int] = {}
    parts = [_Part(s.op, _specs(s.inputs, ids), _specs(s.outputs, ids)) for s in step.parts]
    return _adopt(rule, parts, step, ids)


def _adopt(rule: _Rule, work: Op | list[_Part], step: Step, ids: dict[Value, int]) -> steps.Offer:
    """Asks the rule about this step, and puts its answer in the planner's terms."""
    answer = rule(work, _specs(step.inputs, ids), _specs(step.outputs, ids))
    kernel = answer if isinstance(answer, Kernel) else Kernel(answer)
    if not callable(kernel.function):
        raise step.op.error(BackendError, f"a rule must return a function, got {kernel.function!r}")

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        if step.device.kind == "cpu":
            inputs = [x.view() for x in inputs]
            for x in inputs:
                x.flags.writeable = False
        return functools.partial(kernel.function, _native(inputs), _native(outputs))

    return steps.Offer(
        bind,
        getattr(rule, "__name__", ""),
        input_layouts=_layouts(step, "input", step.inputs, kernel.input_layouts),
        output_layouts=_layouts(step, "output", step.outputs, kernel.output_layouts),
    )


def _specs(values: Sequence[Value], ids: dict[Value, int]) -> list[_Spec]:
    specs = [_Spec(value.shape, value.dtype) for value in values]
    for spec, value in zip(specs, values, strict=True):
        spec.layout, spec.id = value.order, ids.setdefault(value, len(ids))
    return specs


def _native(arrays: Sequence[Any]) -> list[Any]:
    return [x.native if isinstance(x, ForeignArray) else x for x in arrays]


def _layouts(
    step: Step, side: str, values: Sequence[Value], asked: Mapping[int, Sequence[int]]
) -> dict[int, Order]:
    layouts = {index: plain(value.shape) for index, value in enumerate(values)}
    for index, layout in asked.items():
        if index not in layouts:
            problem = f"a rule asks for a layout of {side} {index!r}, but there are {len(values)}"
            raise step.op.error(BackendError, problem)
        if not isinstance(layout, Sequence) or sorted(layout) != sorted(layouts[index]):
            problem = f"the layout of {side} {index} must order the axes {layouts[index]}"
            raise step.op.error(BackendError, f"{problem}, got {layout!r}")
        layouts[index] = tuple(map(int, layout))
    return layouts
