"""A segment's calls as nodes, for one set of sizes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from hetu_bn.core.dtypes import FLOATS, DType, widened
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import present
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import PlaceholderOp
from hetu_bn.interop.pytorch.aten import RULES
from hetu_bn.interop.pytorch.aten.rules import Result
from hetu_bn.interop.pytorch.calls import TracedCall, TracedTensor
from hetu_bn.interop.pytorch.lowering import lower
from hetu_bn.interop.pytorch.model import as_array, numpy_type
from hetu_bn.interop.pytorch.symbols import as_size
from hetu_bn.kernels.ir import constant, parameter, select
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.base.basic import ConstantOp
from hetu_bn.ops.base.described import DescribedOp, Domain
from hetu_bn.ops.norm.batch_norm import nodes
from hetu_bn.ops.norm.batch_norm.settings import Settings
from hetu_bn.ops.shape.functions import as_type, shape_of


def number(term: Any, sizes: Mapping[Any, int]) -> Any:
    """The value of an expression in free sizes. Anything else stays."""
    value = as_size(term, sizes)
    return int(value) if isinstance(term, sympy.Expr) and term.is_integer else value


def slot(name: str, shape: Sequence[int], dtype: DType) -> Op:
    """A feed of exactly this shape."""
    return PlaceholderOp(name=name, element_type=dtype, declared_shape=tuple(shape))


class Conversion:
    """Makes the nodes. Each "input" without a node in `given` gets a slot.

    Attributes:
        statistics: For each running statistic, a slot for it and its new value.
    """

    def __init__(
        self,
        calls: Sequence[TracedCall],
        sizes: Mapping[Any, int],
        given: Mapping[TracedCall, Op] | None = None,
    ) -> None:
        self.sizes = sizes
        self.results = {call: [node] for call, node in (given or {}).items()}
        for call in calls:
            if call not in self.results:
                self.results[call] = self._convert(call)
        # These come last. Between a batch norm and its activation, they would keep the two apart.
        self.statistics = [
            pair for call in calls if call.moves_statistics for pair in self._running_values(call)
        ]

    def node(self, leaf: Any) -> Any:
        """The node for a tensor, or the number for a size. Any other argument stays."""
        if not isinstance(leaf, TracedTensor):
            return number(leaf, self.sizes)
        require(leaf.index < len(self.results[leaf.call]), "only its first result is supported")
        return self.results[leaf.call][leaf.index]

    def _convert(self, call: TracedCall) -> list[Op]:
        if call.op == "constant":
            tensors = pytree.tree_leaves(call.arguments)
            require(not any(isinstance(x, FakeTensor) for x in tensors), "unsupported op")
            return [ConstantOp(value=as_array(x)) for x in tensors]
        wanted = [Result([*map(self.node, x.shape)], numpy_type(x.dtype)) for x in call.results]
        if call.op == "input":
            return [slot(call.arguments["name"], *wanted[0])]
        require(call.op in RULES or call.op == "put", "unsupported op")
        arguments = pytree.tree_map(self.node, call.arguments)
        if call.op == "batch_norm" and arguments["training"]:
            return [self._batch_norm(call, **arguments)]
        if call.op == "batch_norm":
            arguments["options"] = {}
        return lower(call, arguments, wanted)

    def _batch_norm(self, call: TracedCall, input: Op, weight: Any, bias: Any, **rest: Any) -> Op:
        require(input.dtype in FLOATS, "integers are not supported")
        # Slots of their own, so that no gradient depends on tensors that have moved on since.
        mean, var = (
            slot(name, shape_of(input)[1:2], (input if rest[name] is None else rest[name]).dtype)
            for name in ("running_mean", "running_var")
        )
        scale, bias = (x if x is None else as_type(x, widened(x.dtype)) for x in (weight, bias))
        return BatchNormOp(
            present(x=input, scale=scale, bias=bias, mean=mean, var=var),
            name=call.label,
            settings=Settings("NCHW", float(rest["eps"]), training=True),
            inplace=False,
        )

    def _running_values(self, call: TracedCall) -> Iterator[tuple[Op, Op]]:
        (norm,), momentum = self.results[call], float(self.node(call.arguments["momentum"]))
        assert isinstance(norm, BatchNormOp)
        for row, old in enumerate([norm.running_mean, norm.running_var]):
            yield old, RunningValueOp(old, norm.stats, row=row, momentum=momentum)


class BatchNormOp(nodes.BatchNormOp):
    """Batch norm on the batch's statistics. The running ones are PyTorch's, and no variables."""

    def updates(self) -> None:
        """It writes nothing."""


class RunningValueOp(DescribedOp):
    """The new running mean (`row` 0) or variance (1), from the old one and the batch's statistics.

    As in PyTorch, and unlike in our own layers, a batch with inf or NaN counts like any other.
    """

    row: int
    momentum: float

    def output_dtypes(self) -> tuple[DType, ...]:
        """That of the old value."""
        return (self.inputs[0].dtype,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        """One value for each channel."""
        return input_shapes[0]

    def domain(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Domain:
        """The channels."""
        return Domain(outputs[0], None, inputs, outputs)

    def describe(self, inputs: Sequence[Any], dtype: str, size: int) -> Sequence[Any]:
        """A variance below 0 stands for one that has overflowed."""
        (old, (mean, var, count)), momentum = inputs, parameter(self.momentum)
        unbiased = select(var < 0, constant(float("inf"), "float64"), var * count / (count - 1))
        return [old.wide * (1 - momentum) + (unbiased if self.row else mean) * momentum]
