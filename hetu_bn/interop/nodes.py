"""The ends of an imported model, its own gradients, and copies of it that read other nodes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hetu_bn.core.errors import ShapeError, UnsupportedError
from hetu_bn.core.shapes import FREE, Shape
from hetu_bn.graph.autodiff import AliasOp
from hetu_bn.graph.node import Op, rewired
from hetu_bn.graph.origin import current_origin
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import Leaf, PlaceholderOp, VariableOp
from hetu_bn.ops.base.basic import ConstantOp, zeroslike_op
from hetu_bn.ops.base.modes import branch
from hetu_bn.ops.base.structure import BundleOp, IdentityOp, SameShapeOp, SelectOp
from hetu_bn.ops.math.reduction import SumToOp


class ArgumentOp(IdentityOp):
    """A node that a model is called on. It must fit `expected`, the shape of the model's input."""

    expected: Shape

    def static_input_shapes(self) -> list[Shape] | None:
        return super().static_input_shapes() or [self.expected]

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        (shape,) = input_shapes
        if shape != self.expected:
            raise ShapeError(f"the model takes shape {self.expected}, got {shape}")
        return tuple(b if a is FREE else a for a, b in zip(shape, self.expected, strict=True))


class OutputOp(IdentityOp, AliasOp):
    """The first input. A run that has this node also has the effects that are its other inputs.

    The model's other outputs may be computed from `in_training` and `in_inference`, which are
    that value in each mode.
    """

    in_training: Op
    in_inference: Op

    @classmethod
    def of(cls, node: Op, effects: Sequence[Op], **attributes: Any) -> Op:
        """The node, with these effects."""
        return cls(node, *effects, shape_inputs=tuple(range(1, 1 + len(effects))), **attributes)

    def static_input_shapes(self) -> list[Shape] | None:
        shapes = self.inputs[0].static_shapes
        return None if shapes is None else [shapes[0]]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [output_grad, *[None] * len(self.shape_inputs)]

    def originals(self) -> Sequence[Op]:
        return list(dict.fromkeys([self.in_training, self.in_inference]))

    def join(self, grads: Sequence[Op]) -> Op:
        return branch(grads[0], grads[-1])


class CheckOp(SameShapeOp):
    """Fails a training run with `problem`, unless its input has the truth value `truth`."""

    always_runs = True
    truth: bool
    problem: str

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self if training else self.inputs[0]

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        if bool(inputs[0].all()) != self.truth:
            raise self.error(UnsupportedError, self.problem)


class GradientSlotOp(PlaceholderOp):
    """Stands for a gradient in a `Template`."""


class Template(NamedTuple):
    """Nodes that compute gradients from others, or why there are none."""

    grads: Sequence[Op]
    results: Sequence[Op | None]
    problem: str = ""


@dataclass(frozen=True, eq=False)
class OwnGradient:
    """A gradient that a model defines itself. For each mode it has templates to apply in turn.

    They read nodes of the forward pass. `stand_ins` has each of those, or its copy.
    """

    stand_ins: MutableMapping[Op, Op] = field(repr=False)
    training: list[Template] = field(default_factory=list, repr=False)
    inference: list[Template] = field(default_factory=list, repr=False)

    def __call__(self, grad: Op) -> Op:
        """As a hook: the gradient to use instead."""
        modes = self.training, self.inference
        return branch(*(self.apply(templates, [grad])[0] for templates in modes))

    def apply(self, templates: Sequence[Template], grads: Sequence[Any]) -> Sequence[Any]:
        """Copies of the templates that start from these gradients."""
        for template in templates:
            if template.problem:
                raise UnsupportedError(template.problem)
            # They stay, since a hook may keep a gradient for another one that is called later.
            self.stand_ins.update(zip(template.grads, grads, strict=True))
            roots = [node for node in template.results if node is not None]
            found = iter(copied(roots, ChainMap({}, self.stand_ins), origin=current_origin()))
            grads = [None if node is None else next(found) for node in template.results]
        return grads


class FunctionOp(BundleOp):
    """Its first `count` inputs are results of a function of the others, with its own gradient."""

    count: int
    own: OwnGradient

    @classmethod
    def results(cls, values: Sequence[Op], count: int, own: OwnGradient) -> list[Op]:
        """A node for each result."""
        node = cls(*values, count=count, own=own)
        return [SelectOp(node, output_index=index) for index in range(count)]

    def pullback(self, grads: Sequence[Op | None], wanted: Sequence[bool]) -> Sequence[Op | None]:
        results, sources = self.inputs[: self.count], self.inputs[self.count :]
        given = [zeroslike_op(y) if g is None else g for y, g in zip(results, grads, strict=False)]

        modes = [self.own.apply(t, given) for t in (self.own.training, self.own.inference) if t]

        def joined(x: Op, *found: Op | None) -> Op | None:
            if all(grad is None for grad in found):
                return None
            both = [zeroslike_op(x) if grad is None else SumToOp(grad, x) for grad in found]
            return branch(both[0], both[-1])

        return [*[None] * self.count, *map(joined, sources, *modes)]


def copied(roots: Sequence[Op], stand_ins: MutableMapping[Op, Op], **attributes: Any) -> list[Op]:
    """The roots computed anew from the stand-ins, to which the copy of each node is added.

    Variables are shared, but each copy draws its own random numbers.
    """
    order = topo_sort(roots, lambda node: node in stand_ins or isinstance(node, Leaf))
    for node in sorted(order, key=lambda node: node.id):
        is_key = isinstance(node, VariableOp) and node.kind == "random"
        if node in stand_ins:
            continue
        if isinstance(node, GradientSlotOp):
            raise UnsupportedError("a hook reads a gradient that this backward pass does not have")
        if is_key or not isinstance(node, Leaf | ConstantOp):
            own = {
                name: replace(value, stand_ins=stand_ins)
                for name, value in vars(node).items()
                if isinstance(value, OwnGradient)
            }
            stand_ins[node] = rewired(node, stand_ins, **own, **attributes)
    return [stand_ins.get(node, node) for node in roots]
