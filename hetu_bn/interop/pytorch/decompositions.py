"""How an op that the table lacks is spelled in simpler ATen ops, mostly by PyTorch itself."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from hetu_bn.interop.pytorch.aten import RULES

aten = torch.ops.aten
_NORMS = {
    *("native_layer_norm", "native_batch_norm", "_native_batch_norm_legit", "_fused_rms_norm"),
    *("_batch_norm_no_update", "_weight_norm_interface"),
}


def decomposition_of(op: Any, name: str, given: dict[str, Any], writes: bool) -> Any:
    """A function with the op's arguments to follow in its place, or None."""
    if name == "instance_norm" and given["running_mean"] is not None:
        return _tracking_instance_norm
    if name in RULES:
        return None
    if writes and hasattr(aten, name) and "out" not in given:
        return lambda x, *args, **kwargs: x.copy_(getattr(aten, name)(x, *args, **kwargs))
    if name in _OURS:
        return _OURS[name]
    if name.removesuffix("_no_training") in _NORMS and op in decomposition_table:
        return _first_differentiable(op)
    if name in ("grid_sampler_2d", "grid_sampler_3d") and op in decomposition_table:
        return functools.partial(_grid_sampler, decomposition_table[op])
    if op._can_decompose():
        return op.decompose
    return decomposition_table.get(op)


def _tracking_instance_norm(
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    own: bool,
    momentum: float,
    eps: float,
    _: Any,
) -> Any:
    axes, shape = list(range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
    if own:
        centre = x.detach().mean(axes, True)
        spread = (x.detach() - centre).square().sum(axes) / (math.prod(x.shape[2:]) - 1)
        mean.copy_(mean * (1 - momentum) + centre.mean(0).flatten() * momentum)
        var.copy_(var * (1 - momentum) + spread.mean(0) * momentum)
        y = torch.ops.aten.native_group_norm(
            x.contiguous(), None, None, *x.shape[:2], math.prod(x.shape[2:]), x.shape[1], eps
        )[0]
    else:
        y = (x - mean.view(shape)) * (var.view(shape) + eps).rsqrt()
    y = y if weight is None else y * weight.view(shape)
    return y if bias is None else y + bias.view(shape)


def _first_differentiable(op: Any) -> Any:
    """A norm also returns statistics, through which PyTorch passes no gradient."""

    def function(*args: Any, **kwargs: Any) -> Any:
        y, *statistics = decomposition_table[op](*args, **kwargs)
        return y, *(each.detach() for each in statistics)

    return function


class _FlatAtLimits(torch.overrides.TorchFunctionMode):
    """Gives `torch.clamp` a slope of 0 at its limits."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **(kwargs or {}))
        if func is not torch.clamp or not y.is_floating_point():
            return y
        return torch.where((y == args[1]) | (y == args[2]), y.detach(), y)


def _grid_sampler(decomposition: Any, *args: Any, **kwargs: Any) -> Any:
    """A point on the very border does not move with the grid, if the border is repeated."""
    with _FlatAtLimits():
        return decomposition(*args, **kwargs)


def _reduced(losses: Any, reduction: int) -> Any:
    return losses.mean() if reduction == 1 else losses.sum() if reduction else losses


def _multi_margin_loss(
    x: Any, target: Any, p: int = 1, margin: float = 1, weight: Any = None, reduction: int = 1
) -> Any:
    rows, labels = x.reshape(-1, *x.shape[-1:] or [1]), target.reshape(-1, 1)
    terms = (margin - rows.gather(1, labels) + rows).relu() ** p
    terms = terms if weight is None else terms * weight.reshape(-1)[labels]
    losses = torch.where(torch.arange(rows.shape[1]) == labels, 0, terms).mean(1)
    return _reduced(losses.reshape(target.shape), reduction)


def _multilabel_margin_loss(x: Any, target: Any, reduction: int = 1) -> Any:
    rows = x.reshape(-1, *x.shape[-1:] or [1])
    labels = target.reshape(rows.shape)
    counts = (labels < 0).cumsum(1) == 0  # the labels end at the first that is negative
    labels = torch.where(counts, labels, 0)
    is_label = ((labels[..., None] == torch.arange(rows.shape[1])) & counts[..., None]).any(1)
    terms = (1 - rows.gather(1, labels)[..., None] + rows[:, None]).relu()
    losses = torch.where(counts[..., None] & ~is_label[:, None], terms, 0).sum(1).mean(1)
    return _reduced(losses.reshape(x.shape[:-1]), reduction)


def _index_fill(x: Any, dim: int, index: Any, value: Any) -> Any:
    """A place that is named twice counts once in the value's gradient."""
    shape = [size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)]
    places = index.flatten()
    hits = places.new_zeros(math.prod(shape)).index_put((places,), torch.ones_like(places))
    return x.masked_fill(hits.view(shape) != 0, value)


def _pdist(x: Any, p: float = 2) -> Any:
    rows, columns = torch.triu_indices(count := int(x.shape[0]), count, 1)
    return aten._cdist_forward(x, x, p, 2)[rows, columns]


def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


# PyTorch has no decomposition for these, or one whose gradient is not the op's.
_OURS: dict[str, Callable[..., Any]] = {
    "index_fill": _index_fill,
    "multi_margin_loss": _multi_margin_loss,
    "multilabel_margin_loss": _multilabel_margin_loss,
    "pdist": _pdist,
    "put": _put,
}
