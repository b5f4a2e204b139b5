"""What an importer returns, and how it collects its reasons for returning nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import Array, DType
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import ConstantSampler, VariableOp
from hetu_bn.interop.nodes import ArgumentOp, copied
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.ops.base.basic import cast_op


@dataclass(frozen=True)
class Model:
    """An imported graph. Its nodes are ordinary ones: run them, or build a loss on them.

    Attributes:
        inputs: The placeholders to feed, in the model's order.
        outputs: The model's results, in its order.
        nodes: Inputs, outputs and variables by their names, and for ONNX inner values too.
    """

    inputs: list[Op]
    outputs: list[Op]
    nodes: dict[str, Op]

    def __call__(self, *nodes: Op) -> list[Op]:
        """The model on other nodes, one for each input, with the same variables.

        Returns:
            A new node for each of `outputs`. Each call draws its own random numbers, and moves
            running statistics as a further batch does.

        Example:
            (fake,) = generator(noise)
            (score,) = discriminator(fake)
        """
        if len(nodes) != len(self.inputs):
            raise bad_argument("nodes", f"one for each of {self.inputs}", nodes, wrong_type=True)
        return copied(
            self.outputs, dict(zip(self.inputs, map(_argument, self.inputs, nodes), strict=True))
        )


def _argument(slot: Op, node: Op) -> Op:
    """The node in the slot's place, converted and checked as a feed would be."""
    if not isinstance(node, Op):
        raise bad_argument(slot.name, "a node", node, wrong_type=True)
    node = node if node.dtype == slot.dtype else cast_op(node, slot.dtype)
    if slot.static_shapes is None:
        return node
    return ArgumentOp(node, expected=slot.static_shapes[0], name=slot.name)


def variable(
    name: str, values: Array, dtype: DType, trainable: bool, optional: bool = False, **details: Any
) -> VariableOp:
    """A variable that starts at `values`, without a copy. A checkpoint may lack an optional one."""
    return VariableOp(
        name=name,
        element_type=dtype,
        declared_shape=values.shape,
        sample=ConstantSampler(values),
        trainable=trainable,
        optional=optional,
        **details,
    )


class Problems:
    """Lets an import go on past what it cannot convert, so that one error names it all."""

    def __init__(self, *kinds: type[Exception], most_places: int = 1) -> None:
        self._most_places = most_places
        # What `require`, NumPy and our own ops raise for an op that makes no sense.
        self._kinds: tuple[type[Exception], ...]
        self._kinds = (ArithmeticError, LookupError, TypeError, ValueError, *kinds)
        self._places: dict[str, dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    def __str__(self) -> str:
        lines = []
        for problem, places in self._places.items():
            shown, rest = (
                "; ".join(list(places)[: self._most_places]),
                len(places) - self._most_places,
            )
            lines.append(f"\n  {problem} ({shown}{f' and {rest} more' if rest > 0 else ''})")
        return "".join(lines)

    @contextmanager
    def noting(self, kind: str, place: str) -> Iterator[None]:
        """Turns an error in the block into a problem of this kind of op, at this place."""
        try:
            with np.errstate(all="ignore"):
                yield
        except self._kinds as error:
            cause = str(error).partition("\n")[0]
            self._places.setdefault(f"{kind}: {cause}", {})[place] = None
