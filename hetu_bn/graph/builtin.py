"""The base of the ops that ship with hetu_bn."""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from hetu_bn.core.dtypes import Array, DType
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.graph.origin import is_deriving
from hetu_bn.graph.sizes import Size

_T = TypeVar("_T")
# Replaces the inputs of each op that the user defines. `autocast` sets it.
input_filter: "ContextVar[Callable[[Builtin, Sequence[Op], Ctx], Sequence[Op]] | None]" = (
    ContextVar("input_filter", default=None)
)


class Builtin(Op):
    """A built-in op. Keywords become attributes, which a subclass declares by annotation.

    Shapes are checked here as far as they are known, and again by the planner.
    """

    # Inputs that are variables; the op's first outputs are their new values.
    writes: tuple[int, ...] = ()
    # Whether the op runs even though nothing reads its outputs.
    always_runs: ClassVar[bool] = False
    # Whether a back end may be able to apply maps to the output in the same step.
    takes_epilogue: ClassVar[bool] = False
    # Whether inference may compute it once for all runs, if it reads only weights.
    preparable: ClassVar[bool] = False
    # Whether it only passes a value on, so that views of a plan need not name it.
    is_passive: ClassVar[bool] = False
    # Whether NumPy is so slow at it that a fallback is worth a warning, though it has no `flops`.
    is_heavy: ClassVar[bool] = False
    # Whether what it writes comes from other variables, so that it goes before their updates.
    reads_variables: ClassVar[bool] = False
    # Whether what it writes is a layer's own state, which a run that only inspects leaves alone.
    keeps_layer_state: ClassVar[bool] = False
    # Names for the inputs of an op that has optional ones.
    roles: tuple[str, ...] = ()
    # The output's type, for an op in which it does not follow from the inputs' types.
    element_type: DType | None = None

    def __init__(
        self, *inputs: Op, ctx: Ctx = None, name: str | None = None, **attributes: Any
    ) -> None:
        self.attributes = attributes
        self.__dict__.update(attributes)
        if (replace := input_filter.get()) and not is_deriving():
            inputs = tuple(replace(self, inputs, ctx))
        super().__init__(type(self), inputs, ctx, name=name)
        shapes = self.static_input_shapes()
        self.static_shapes = None if shapes is None else self.checked_shapes(shapes)

    def __setattr__(self, name: str, value: object) -> None:
        if "static_shapes" in self.__dict__:
            raise AttributeError(f"nodes are immutable: cannot set {name} of {self.name}")
        object.__setattr__(self, name, value)

    def output_dtypes(self) -> tuple[DType, ...]:
        """The `element_type`, or else the inputs' widest type."""
        return super().output_dtypes() if self.element_type is None else (self.element_type,)

    def static_input_shapes(self) -> list[Shape] | None:
        """The inputs' shapes as far as they are known, or None if some rank is not."""
        shapes = [node.static_shapes for node in self.inputs]
        known = [(found or ((),))[0] for found in shapes if found is not None]
        return known if len(known) == len(shapes) else None

    def by_role(self, values: Sequence[_T]) -> dict[str, _T]:
        """One value for each input, by the input's name in `roles`."""
        return dict(zip(self.roles, values, strict=True))

    def variant(self, inputs: Sequence[Op] | None = None, **attributes: Any) -> Self:
        """A copy for the planner, with other attributes; it keeps this node's name and line."""
        other = copy.copy(self)
        other.__dict__.update(attributes, attributes={**self.attributes, **attributes})
        if inputs is not None:
            other.__dict__["inputs"] = tuple(inputs)
        return other

    def respelled(self, **attributes: Any) -> Self:
        """This node if it has these attributes, and else a `variant`: a rule sees one spelling."""
        is_same = all(self.attributes.get(name) == value for name, value in attributes.items())
        return self if is_same else self.variant(**attributes)

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        """What stands for this node once shapes and mode are known."""
        return self

    def updates(self) -> "Builtin | None":
        """The write to variables that goes with computing this (resolved) node."""
        return None

    def flops(self, input_shapes: Sequence[Shape], shape: Shape) -> int:
        """The multiplications and additions of a product or a convolution; 0 for other ops."""
        return 0

    @property
    def reports(self) -> Sequence[int]:
        """The outputs that say what to warn about. `warnings` reads one that is not all zeros."""
        return ()

    def warnings(self, report: Array) -> Iterable[tuple[Warning, bool]]:
        """What to tell the user, and for each whether once is enough."""
        return ()

    # The NumPy reference: a method `evaluate(out, *inputs)`, without the shape-only inputs.
    evaluate: Callable[..., None]

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """The NumPy reference for several outputs; one that nothing needs is None."""
        self.evaluate(outputs[0], *inputs)


def settings_of(op: Op, of_node: Callable[[Op], Hashable]) -> Hashable:
    """A built-in op's attributes as a key. `of_node` gives what stands for one that is a node."""

    def frozen(value: object) -> Hashable:
        if isinstance(value, np.ndarray):
            return (value.shape, value.dtype, value.tobytes()) if value.size <= 1024 else id(value)
        # A node's repr may be another's too, so it must be found wherever it lies.
        if isinstance(value, Op):
            return "node", of_node(value)
        if isinstance(value, tuple | list):
            return tuple(map(frozen, value))
        if isinstance(value, dict):
            return frozen(list(value.items()))
        if isinstance(value, Size):
            return frozen(vars(value))
        return repr(value)

    assert isinstance(op, Builtin)
    return tuple((name, frozen(value)) for name, value in op.attributes.items())


def present(**inputs: _T | None) -> dict[str, _T]:
    """The optional inputs that were given, by role."""
    return {role: node for role, node in inputs.items() if node is not None}
