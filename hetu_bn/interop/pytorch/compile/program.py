"""A graph of ours as a function of PyTorch's tensors, with gradients of any order."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from hetu_bn.backends import registry
from hetu_bn.backends.steps import Options, Order, plain
from hetu_bn.backends.threads import sharing_openmp, usable_threads
from hetu_bn.core.dtypes import Array, is_bfloat16
from hetu_bn.core.errors import UnsupportedError
from hetu_bn.core.placement import HOST
from hetu_bn.graph.autodiff import backpropagate
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import PlaceholderOp, VariableOp
from hetu_bn.interop.pytorch.compile.nodes import slot
from hetu_bn.ops.base.basic import zeroslike_op
from hetu_bn.ops.base.views import TransposeOp
from hetu_bn.ops.shape.functions import shape_of
from hetu_bn.planner.halves import cut
from hetu_bn.planner.pipeline import make_plan
from hetu_bn.runtime.halves import BoundHalves

Indices = tuple[int, ...]


class Port:
    """A tensor that goes in or out. The node has its axes in the `order` of the tensor's memory."""

    def __init__(self, node: Op, order: Order) -> None:
        self.node, self.order, self.shape, self.dtype = node, order, shape_of(node), node.dtype
        self._is_plain = order == plain(order)
        self._nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._bytes = ctypes.c_char * self._nbytes

    def array(self, tensor: Any) -> Array:
        """The tensor's memory, or a copy if that has gaps or another order."""
        dense = (tensor if self._is_plain else tensor.permute(self.order)).contiguous()
        if not (address := dense.data_ptr()) or dense.nbytes != self._nbytes:
            raise RuntimeError(f"{self.node} has no memory, or not that of the forward pass")
        # `Tensor.numpy` would forbid the user to resize the tensor from then on.
        memory: Any = self._bytes.from_address(address)
        memory.owner = dense
        return np.ndarray(self.shape, self.dtype, memory)

    def tensor(self, array: Array) -> Any:
        """A tensor over the array's memory."""
        array = array if self._is_plain else array.transpose(np.argsort(self.order))
        if is_bfloat16(self.dtype):
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).detach()
        return torch.from_numpy(array)


def result(node: Op, order: Order) -> Op:
    """The node with its axes in this order.

    A transpose costs nothing, and nothing fuses across it. So even one that changes no axis keeps
    the kernels of this pass apart from those of the next.
    """
    return TransposeOp(node, perm=order)


class Program:
    """Computes `outputs` from `inputs`.

    Args:
        sources: For each output, the inputs that autograd connects it to. Without this, it is
            connected to those from which our own gradient reaches it.
        statistics: The port of each running statistic, and its new value.
    """

    def __init__(
        self,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        sources: Sequence[Collection[int]] | None = None,
        statistics: Sequence[tuple[Port, Op]] = (),
    ) -> None:
        self.inputs, self.outputs, self.sources = inputs, outputs, sources
        self.statistics = statistics
        self.fetches = [*(port.node for port in outputs), *(new for _, new in statistics)]
        self.keys = [node for node in topo_sort(self.fetches) if isinstance(node, VariableOp)]
        # The outputs that the last backward pass had gradients for. The next will likely, too.
        self.used: Indices = tuple(range(len(outputs)))
        self._gradients: dict[tuple[Indices, Indices], _Gradient] = {}
        self._halves: dict[tuple[Any, ...], BoundHalves] = {}

    def gradient(self, used: Indices, wanted: Indices) -> _Gradient:
        """The gradients of the `wanted` inputs, from those of the `used` outputs."""
        if (used, wanted) not in self._gradients:
            self._gradients[used, wanted] = _Gradient(self, used, wanted)
        return self._gradients[used, wanted]

    def halves(self, gradient: _Gradient) -> BoundHalves:
        """The plans for the forward pass and this backward pass, on PyTorch's threads."""
        threads = usable_threads(torch.get_num_threads())
        if (gradient, threads) not in self._halves:
            fetches = [*self.fetches, *(port.node for port in gradient.outputs.values())]
            slots: list[Op] = [n for n in topo_sort(fetches) if isinstance(n, PlaceholderOp)]
            shapes = {node: shape_of(node) for node in slots}
            options = Options(HOST, tuple(registry.DEFAULTS), threads)
            with sharing_openmp(threads):
                halves = cut(make_plan(fetches, shapes, False, options), len(self.fetches))
            self._halves[gradient, threads] = BoundHalves(halves)
        return self._halves[gradient, threads]


class _Gradient:
    """The nodes of one backward pass. `outputs` go by the input, and lack those it cannot reach."""

    def __init__(self, program: Program, used: Indices, wanted: Indices) -> None:
        ports = [program.outputs[i] for i in used]
        self.seeds = [Port(slot("gradient", y.shape, y.dtype), y.order) for y in ports]
        targets = [program.inputs[i].node for i in wanted]
        found = backpropagate([y.node for y in ports], [x.node for x in self.seeds], targets)
        self.outputs: dict[int, Port] = {}
        for index, target, grad in zip(wanted, targets, found, strict=True):
            # PyTorch has zeros for an op such as `sign`, and an optimizer tells them from None.
            if grad is None and any(index in program.sources[i] for i in used if program.sources):
                with target.deriving("gradient"):
                    grad = zeroslike_op(target)
            if grad is not None:
                node = result(grad, plain(shape_of(target)))
                self.outputs[index] = Port(node, program.inputs[index].order)
        # All of it in one piece, which computes the forward pass again.
        self.program = Program([*program.inputs, *self.seeds], [*self.outputs.values()])


class Call:
    """One forward pass of a program, and the backward passes through it.

    Args:
        tensors: The inputs. Only which of them take a gradient matters here.
        statistics: The running statistics, which are contiguous. The forward pass writes to them.
        keys: The seed of each random node. By default they come from PyTorch's generator.
    """

    def __init__(
        self,
        program: Program,
        tensors: Sequence[Any],
        statistics: Sequence[Any] = (),
        keys: dict[Op, Array] | None = None,
    ) -> None:
        self.program, self.statistics, sources = program, statistics, program.sources
        tracks = torch.is_grad_enabled()
        wanted = tuple(i for i, x in enumerate(tensors) if x.requires_grad) if tracks else ()
        self.tracked = [
            i
            for i in range(len(program.outputs) if wanted else 0)
            if sources is None or not set(sources[i]).isdisjoint(wanted)
        ]
        self.wanted = wanted
        # A checkpoint repeats this pass later, and must then get the same plan.
        may_repeat = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        self.used = tuple(i for i in self.tracked if may_repeat or i in program.used)
        self.gradient = program.gradient(self.used, wanted)
        self.halves = program.halves(self.gradient)
        self.keys = keys or {
            key: torch.randint(2**62, (1,), device="cpu").numpy() for key in program.keys
        }

    def __call__(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """The outputs, connected to the inputs for autograd."""
        outputs: Sequence[Any] = (
            _Function.apply(self, *tensors) if self.tracked else self.forward(tensors)[0]
        )
        return outputs

    def forward(self, tensors: Sequence[Any]) -> tuple[list[Any], Array]:
        """The outputs, and what is saved for the backward pass. It moves the statistics."""
        program, block = self.program, self.halves.block()
        ports = [port for port, _ in program.statistics]
        feeds = self._feeds(0, [*program.inputs, *ports], [*tensors, *self.statistics])
        results = self.halves.run(0, feeds, block)
        for port, new in zip(ports, results[len(program.outputs) :], strict=True):
            feeds[port.node][...] = new
        return [*map(Port.tensor, program.outputs, results)], block

    def backward(
        self, tensors: Sequence[Any], block: Any, grads: Sequence[Any], wanted: Indices
    ) -> list[Any]:
        """A gradient or None for each input."""
        program, used = self.program, tuple(i for i in self.tracked if grads[i] is not None)
        if not (used and wanted):
            return [None] * len(tensors)
        seeds, program.used = [_with_values(grads[i]) for i in used], used
        if used == self.used and not torch.is_grad_enabled():
            gradient, saved = self.gradient, block.numpy()
            # The pass writes over what was saved.
            if torch._C._autograd._get_current_graph_task_keep_graph():
                saved = self.halves.block()
                saved[...] = block.numpy()
            else:
                self.used = ()  # in case it is interrupted, and then tried again
            feeds = self._feeds(1, [*program.inputs, *gradient.seeds], [*tensors, *seeds])
            results = self.halves.run(1, feeds, saved)
            values: Sequence[Any] = [*map(Port.tensor, gradient.outputs.values(), results)]
        else:  # not the pass that was planned, or one that is to have gradients of its own
            gradient = program.gradient(used, wanted)
            inputs = [*tensors, *(seed.clone() for seed in seeds)]
            values = Call(gradient.program, inputs, keys=self.keys)(inputs)
        found = dict(zip(gradient.outputs, values, strict=True))
        return [*map(found.get, range(len(tensors)))]

    def _feeds(self, half: int, ports: Sequence[Port], tensors: Sequence[Any]) -> dict[Op, Array]:
        read = self.halves.plans[half].feeds
        pairs = zip(ports, tensors, strict=True)
        return {**self.keys, **{port.node: port.array(x) for port, x in pairs if port.node in read}}


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> tuple[Any, ...]:
        outputs, block = call.forward(tensors)
        ctx.call = call
        ctx.save_for_backward(torch.from_numpy(block), *tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for i, y in enumerate(outputs) if i not in call.tracked))
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # the caller of `backward` may be a compiled function
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        (block, *tensors), wanted = ctx.saved_tensors, ctx.call.wanted
        if torch.is_grad_enabled():
            wanted = tuple(i for i in wanted if _is_asked_for(ctx.next_functions[i][0]))
        return None, *ctx.call.backward(tensors, block, grads, wanted)


def _with_values(grad: Any) -> Any:
    """Some of PyTorch's gradients are sparse, or only marked as zeros or as negated."""
    if grad.layout == torch.strided and not torch._C._has_storage(grad):
        raise UnsupportedError("hetu_bn's back end takes no batched gradients: use vectorize=False")
    return torch.zeros_like(grad) if grad._is_zerotensor() else grad.to_dense().resolve_neg()


def _is_asked_for(node: Any) -> bool:
    """Whether this backward pass goes on to the node. That of a gradient penalty skips weights."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # it does not answer for a leaf that `autograd.grad` was given
        return True
