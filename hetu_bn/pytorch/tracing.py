"""Runs `torch.export` on a module in each mode, and leaves the module as it was."""

import builtins
import dataclasses
import inspect
import pickle
import random
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.fx.experimental import _config as symbolic_shapes
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from hetu_bn.errors import UnsupportedError
from hetu_bn.pytorch.calls import Trace
from hetu_bn.pytorch.recorder import flatten

_PLAIN_DICTS = dict, OrderedDict


def trace_modes(module: Any, inputs: tuple[Any, ...], freeze_batch_norm: bool) -> list[Trace]:
    """What the module computes in training, and in inference."""

    def traces(copies: int) -> list[Trace]:
        def own(tensor: Any) -> Any:
            is_single = tensor.shape[:1] == (1,)
            return torch.cat([tensor.detach()] * copies) if is_single else tensor.detach().clone()

        examples = pytree.tree_map_only(torch.Tensor, own, inputs)
        inference = _trace(module, examples, False, freeze_batch_norm)
        try:
            return [_trace(module, examples, True, freeze_batch_norm), inference]
        except UnsupportedError as error:  # inference is still of use
            return [dataclasses.replace(inference, refusal=str(error)), inference]

    tensors = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    if all(tensor.shape[:1] in ((1,), ()) for tensor in tensors):
        # One sample is too few for batch norm to train on, and `squeeze()` would drop its axis.
        with suppress(UnsupportedError):
            if (doubled := traces(2))[1].holds_for_one_sample():
                return doubled
    return traces(1)


def _trace(module: Any, inputs: tuple[Any, ...], training: bool, freeze_batch_norm: bool) -> Trace:
    free = torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves(inputs):
        if isinstance(leaf, torch.Tensor) and leaf.ndim:
            free[leaf] = {0: torch.export.Dim.AUTO}
    failure = f"the module cannot be traced in {'training' if training else 'inference'} mode"
    with _in_mode(module, training, freeze_batch_norm), _traceable():
        before = _random_state()
        try:
            program = torch.export.export(module, inputs, dynamic_shapes=free, strict=False)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise UnsupportedError(f"{failure}: {type(error).__name__}: {cause}") from error
        if _random_state() != before:
            problem = "it draws from Python's or NumPy's random numbers, and one draw would stick"
            raise UnsupportedError(
                f"{failure}: {problem}; turn that feature off, or use torch.rand"
            )
        return flatten(program)


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextmanager
def _in_mode(module: Any, training: bool, freeze_batch_norm: bool) -> Iterator[None]:
    # A module's own `train` and `forward` may set attributes, add hooks and freeze parameters.
    owned = [vars(layer) for layer in module.modules()]
    owned += [x for attributes in owned for x in attributes.values() if isinstance(x, dict)]
    contents = [(mapping, dict(mapping)) for mapping in owned if type(mapping) in _PLAIN_DICTS]
    flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
    try:
        module.train()  # which makes a module drop what it has cached for inference
        module.train(training)
        for layer in module.modules():
            if isinstance(layer, _BatchNorm):
                layer.training &= not freeze_batch_norm
                if layer.momentum is None:  # or it reads its counter, which no trace can follow
                    layer.momentum = 0.0
        yield
    finally:
        for mapping, saved in contents:
            mapping.clear()
            mapping.update(saved)
        for parameter, flag in flags:
            parameter.requires_grad_(flag)


@contextmanager
def _traceable() -> Iterator[None]:
    """Keeps the batch free where `torch.export` would fix it, and marks what it would lose."""
    length, apply = len, inspect.getattr_static(torch.autograd.Function, "apply")

    def free_length(x: Any) -> Any:
        return x.shape[0] if type(x) is torch._subclasses.FakeTensor and x.ndim else length(x)

    def marked_apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        def mark(x: Any) -> Any:
            return _own_backward(x, function.__name__) if x.is_floating_point() else x

        return pytree.tree_map_only(
            torch._subclasses.FakeTensor, mark, apply.__get__(None, function)(*args, **kwargs)
        )

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(builtins, "len", free_length))
        stack.enter_context(
            mock.patch.object(torch.autograd.Function, "apply", classmethod(marked_apply))
        )
        # Or code that tests for a batch of 1 would leave no guard.
        stack.enter_context(symbolic_shapes.patch(backed_size_oblivious=True))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_Foregone())
        stack.enter_context(_DataAsDetach())
        stack.enter_context(warnings.catch_warnings())
        # Of `weight_norm` and `spectral_norm`, which compute the attribute afresh for each call.
        warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
        yield


@torch.library.custom_op("hetu_bn::own_backward", mutates_args=())
def _own_backward(x: torch.Tensor, function: str) -> torch.Tensor:
    """Marks the result of an `autograd.Function`, of which a trace has only the forward pass."""
    return x.clone()


_own_backward.register_fake(lambda x, function: torch.empty_like(x))


class _DataAsDetach(torch.overrides.TorchFunctionMode):
    """Spells `tensor.data`, which a trace does not see, with `detach`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:
            return args[0].detach()
        if func == torch.Tensor.data.__set__:
            if args[0].shape != args[1].shape or args[0].dtype != args[1].dtype:
                raise ValueError("it gives a tensor `.data` of another shape or type")
            return args[0].detach().copy_(args[1].detach())
        return func(*args, **(kwargs or {}))


class _Foregone(torch.overrides.TorchFunctionMode):
    """Settles two tests of values, at which a trace would stop, that transformers make in training.

    `torch.rand([]) < 0` is a LayerDrop of 0, and is false. `isfinite(x).all()` and the like guard
    against overflow: we take values to be finite, and if they are not, they stay so.
    """

    def __init__(self) -> None:
        super().__init__()
        self.draws = WeakTensorKeyDictionary()
        self.truths = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, x = func.__name__, args[0] if args and torch.is_tensor(args[0]) else None
        if x is not None and name == "__bool__" and x in self.truths:
            if x not in self.draws:
                warnings.warn("a test for NaN or infinity is taken to find none", stacklevel=2)
            return self.truths[x]
        result = func(*args, **(kwargs or {}))
        if name == "rand":
            self.draws[result] = True
        elif name in ("isfinite", "isinf", "isnan"):
            self.truths[result] = name == "isfinite"
        elif name in ("all", "any") and x is not None and x in self.truths:
            self.truths[result] = self.truths[x]
        elif name in ("lt", "__lt__") and x is not None and x in self.draws:
            limit = args[-1]
            if isinstance(limit, int | float) and limit <= 0:
                self.truths[result], self.draws[result] = False, True
        return result
