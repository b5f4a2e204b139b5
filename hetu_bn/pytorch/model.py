"""A module's tensors as variables, and the way back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from hetu_bn.convert.model import Model, variable
from hetu_bn.dtypes import Array, DType, as_dtype, bfloat16, is_bfloat16, widened
from hetu_bn.errors import GraphTypeError, StateError
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ops.arguments import bad_argument
from hetu_bn.runtime.executor import Executor


@dataclass(frozen=True)
class TorchModel(Model):
    """What `from_torch` returns: `.inputs`, `.outputs`, `.nodes`, and `copy_to`."""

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


def variables_of(module: Any) -> dict[str, VariableOp]:
    """A variable for each name of the module's state. Tied tensors share one."""
    norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    statistics = {id(t) for norm in norms for t in (norm.running_mean, norm.running_var)}
    trained = set(map(id, module.parameters()))
    by_memory: dict[Any, VariableOp] = {}
    variables = {}
    for name, tensor in state_of(module).items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise StateError(f"{name!r} has no values yet: load them, or run a lazy module once")
        memory = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if memory not in by_memory:
            values = as_array(tensor)
            by_memory[memory] = variable(
                name,
                values,
                widened(values.dtype) if id(tensor) in statistics else values.dtype,
                trainable=tensor.requires_grad and id(tensor) in trained,
                optional=name.endswith("num_batches_tracked"),  # as for `load_state_dict`
            )
        variables[name] = by_memory[memory]
    return variables
