"""Back ends from outside the package. See docs/extending.md."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hetu_bn.backends import base, registry
from hetu_bn.backends.base import Declined
from hetu_bn.devices import Call
from hetu_bn.dtypes import DType
from hetu_bn.errors import BackendError
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape
from hetu_bn.ir import Kernel, Options, Step, plain
from hetu_bn.planner.table import subject

__all__ = ["Declined", "register_backend"]


class _Spec(NamedTuple):
    shape: Shape
    dtype: DType


_Rule = Callable[[Any, list[_Spec], list[_Spec]], Callable[[list[Any], list[Any]], object]]


def register_backend(name: str, rules: Mapping[Any, _Rule], device: str = "cpu") -> None:
    """Makes `Executor(backends=[name, ...])` try these rules. A second call replaces the first.

    A key is an `op_type` such as "TanhOp", or an Op class. The planner calls
    `rule(node, inputs, outputs)` with the `.shape` and `.dtype` of each. The rule raises
    `Declined(reason)`, or returns `kernel(inputs, outputs)`, which gets C-contiguous arrays on
    each run and fills the outputs that are not None.
    """
    if not isinstance(name, str) or not name:
        raise BackendError(f"a back end's name must be text, got {name!r}")
    if device not in ("cpu", "gpu"):
        raise BackendError(f"device must be 'cpu' or 'gpu', got {device!r}")
    if not isinstance(rules, Mapping):
        raise BackendError(f"rules must be a dict from op types to functions, got {rules!r}")
    backend, known = base.Backend(name, device), list(_op_classes(Op))
    for key, rule in rules.items():
        classes = [kind for kind in known if key is kind or key == kind.__name__]
        if not classes:
            raise BackendError(f"{key!r} is neither an Op class nor the op_type of one")
        if not callable(rule):
            raise BackendError(f"the rule for {key!r} must be a function, got {rule!r}")
        for kind in classes:
            backend.rule(kind)(functools.partial(_offer, kind, rule))
    registry.register_backend(backend)


def _op_classes(parent: type[Op]) -> Iterator[type[Op]]:
    for kind in parent.__subclasses__():
        yield kind
        yield from _op_classes(kind)


def _is_fused(step: Step) -> bool:
    """Whether the planner has given the op inputs or settings that the user's node lacks."""
    op, node = step.op, subject(step)
    if not isinstance(op, Builtin) or not isinstance(node, Builtin) or op.id != node.id:
        return False
    # A convolution may gain an ordinary bias; a batch norm learns which layer it is.
    inputs = set(op.roles) - {*node.roles, "bias"}
    return bool(inputs or op.attributes.keys() - {*node.attributes, "layer"})


def _offer(kind: type, rule: _Rule, op: Op, step: Step, options: Options) -> Kernel:
    # A subclass computes something else: ReduceMeanOp is a ReduceSumOp.
    base.require(type(op) is kind, "no kernel for this op")
    base.require(not _is_fused(step), "no fused kernels")
    specs = [[_Spec(v.shape, v.dtype) for v in values] for values in (step.inputs, step.outputs)]
    kernel = rule(op, specs[0], specs[1])
    if not callable(kernel):
        raise op.error(BackendError, f"a rule must return a function, got {kernel!r}")

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        readable = [x.view() for x in inputs]
        if step.device.kind == "cpu":
            for x in readable:
                x.flags.writeable = False
        return functools.partial(kernel, readable, list(outputs))

    layouts = {index: plain(value.shape) for index, value in enumerate(step.inputs)}
    return Kernel(bind, getattr(rule, "__name__", ""), input_layouts=layouts)
