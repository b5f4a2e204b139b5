"""A module's tensors as variables, and the way back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from hetu_bn.core.dtypes import Array, DType, as_dtype, bfloat16, is_bfloat16, widened
from hetu_bn.core.errors import GraphTypeError, StateError, UnsupportedError
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.interop.model import Model, variable
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.runtime.executor import Executor


@dataclass(frozen=True)
class TorchModel(Model):
    """What `from_torch` returns: `.inputs`, `.outputs`, `.nodes`, and `copy_to`."""

    # For each tensor that is a part of a variable: that variable, and the part's flat indices.
    _views: Mapping[str, tuple[VariableOp, Array]] = field(default_factory=dict, repr=False)

    def copy_to(self, module: Any, executor: Executor) -> None:
        """Writes the executor's weights and running statistics into the module's own tensors.

        The module is the one that was converted, or another with the same `state_dict`. Tensors
        that the executor does not use stay as they are.

        Raises:
            StateError: The module or the executor is not one of this model. Nothing was written.
        """
        require_module(module)
        if not isinstance(executor, Executor):
            raise bad_argument("executor", "an Executor", executor, wrong_type=True)
        store, targets = executor.config.store, state_of(module)
        with store.lock:
            nodes = self.nodes.items()
            held = {name: v for name, v in nodes if isinstance(v, VariableOp) and v in store.arrays}
            stored = store.read(held.values())
        if targets and not held:
            raise StateError("nothing was copied: the executor has no variable of this model")
        values = {name: stored[store.names[node]] for name, node in held.items()}
        for name, (whole, indices) in self._views.items():
            if whole in store.arrays:
                values[name] = np.asarray(stored[store.names[whole]].take(indices))
        problems = [
            f"{name!r} has shape {value.shape}, but {tuple(targets[name].shape)} in the module"
            if name in targets
            else f"{name!r} is not in the module"
            for name, value in values.items()
            if name not in targets or targets[name].shape != value.shape
        ]
        if problems:
            raise StateError("nothing was copied:\n  " + "\n  ".join(problems))
        with torch.no_grad():
            for name, value in values.items():
                exact = value.astype(np.float32) if is_bfloat16(value.dtype) else value
                targets[name].copy_(torch.from_numpy(exact))


def require_module(module: Any) -> None:
    """Raises unless this is a `torch.nn.Module`."""
    if not isinstance(module, torch.nn.Module):
        raise bad_argument("module", "a torch.nn.Module", type(module), wrong_type=True)


def numpy_type(dtype: Any) -> DType:
    """Our type for one of PyTorch's."""
    try:
        return as_dtype(str(dtype).removeprefix("torch."))
    except GraphTypeError:
        raise GraphTypeError(f"{dtype} is not supported") from None


def as_array(tensor: Any) -> Array:
    """A copy, which later changes to the tensor do not reach."""
    dtype, own = numpy_type(tensor.dtype), tensor.detach().to("cpu", copy=True)
    array: Array = (
        own.view(torch.int16).numpy().view(bfloat16()) if is_bfloat16(dtype) else own.numpy()
    )
    return array


def state_of(module: Any) -> dict[str, Any]:
    """The parameters and persistent buffers themselves. A shared one has several names."""
    state = dict(module.named_parameters(remove_duplicate=False))
    for name, buffer in module.named_buffers(remove_duplicate=False):
        path, _, own_name = name.rpartition(".")
        if own_name not in module.get_submodule(path)._non_persistent_buffers_set:
            state[name] = buffer
    return state


def require_values(module: Any, examples: Sequence[Any]) -> None:
    """Raises unless each of the module's tensors has values, and all tensors are dense."""
    for name, tensor in state_of(module).items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise StateError(f"{name!r} has no values yet: load them, or run a lazy module once")
    named = [*module.named_parameters(), *module.named_buffers()]
    for name, tensor in (*named, *((f"example {i}", x) for i, x in enumerate(examples))):
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnsupportedError(f"{name!r} is sparse or nested; only dense tensors convert")


class ModuleState:
    """A node for each name of a module's state. Tensors that share memory share a variable.

    Attributes:
        nodes: By name, the variable, or a view of one.
        owners: By name, that variable.
        views: For each view, its variable and the flat indices into that.
        shared: The names whose memory is also that of another tensor.
    """

    def __init__(self, module: Any, trained: Collection[str], optional: Collection[str]) -> None:
        tensors = state_of(module)
        norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
        statistics = {id(t) for norm in norms for t in (norm.running_mean, norm.running_var)}
        self.nodes: dict[str, Op] = {}
        self.owners: dict[str, VariableOp] = {}
        self.views: dict[str, tuple[VariableOp, Array]] = {}
        self.shared: set[str] = set()
        for first, parts in _groups(tensors).items():
            values = as_array(tensors[first])
            whole = variable(
                first,
                values,
                widened(values.dtype) if id(tensors[first]) in statistics else values.dtype,
                trainable=any(name in trained for name in parts),
                # A checkpoint may hold an optimizer's state for it.
                is_migrated=any(
                    tensors[name].requires_grad and name not in trained for name in parts
                ),
                # PyTorch's `load_state_dict` also accepts a file without the counter.
                optional=first in optional or first.endswith("num_batches_tracked"),
            )
            for name, indices in parts.items():
                self.owners[name], self.nodes[name] = whole, whole
                if indices is not None:
                    self.nodes[name], self.views[name] = _view(whole, indices), (whole, indices)
            if len({id(tensors[name]) for name in parts}) > 1:
                self.shared.update(parts)
        self.nodes = {name: self.nodes[name] for name in tensors}


def _groups(tensors: Mapping[str, Any]) -> dict[str, dict[str, Array | None]]:
    """By the name of each tensor that is no part of another: itself and its parts, by name.

    A part has its flat indices into the whole, or None if it is just the same.
    """
    groups: dict[str, dict[str, Array | None]] = {}
    spans = {name: _span(x) for name, x in tensors.items()}
    for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
        x, (start, end) = tensors[name], spans[name]
        for first in (k for k in groups if spans[k][0] < end and start < spans[k][1]):
            whole = tensors[first]
            if x.is_set_to(whole) and x.dtype == whole.dtype:
                groups[first][name] = None
                break
            own, theirs = _addresses(x), _addresses(whole).ravel()
            if (inside := np.isin(own, theirs)).any():
                if not inside.all() or x.dtype != whole.dtype:
                    raise UnsupportedError(f"{name!r} and {first!r} share a part of their memory")
                order = np.argsort(theirs)
                groups[first][name] = np.asarray(order[np.searchsorted(theirs, own, sorter=order)])
                break
        else:
            groups[name] = {name: None}
    return {name: groups[name] for name in tensors if name in groups}


def _span(x: Any) -> tuple[int, int]:
    """The addresses between which a tensor's elements lie."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1 if x.numel() else 0) * x.element_size()


def _addresses(x: Any) -> Array:
    places = zip(np.indices(x.shape, sparse=True), x.stride(), strict=True)
    return np.asarray(x.data_ptr() + x.element_size() * sum(i * stride for i, stride in places))


def _view(whole: VariableOp, indices: Array) -> Op:
    shape = whole.declared_shape or ()
    plain = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    # The usual case is a decoder that has its encoder's weights, and it needs no lookup.
    return whole.T if np.array_equal(indices, plain.T) else whole.reshape(-1)[indices]
