"""How an op that the table lacks is spelled in simpler ATen ops, mostly by PyTorch itself."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.nn import functional

from hetu_bn.pytorch.aten import RULES

aten = torch.ops.aten


def decomposition_of(op: Any, name: str, given: dict[str, Any], writes: bool) -> Any:
    """A function with the op's arguments to follow in its place, or None."""
    if name == "instance_norm" and given["running_mean"] is not None:
        return _tracking_instance_norm
    if name in RULES:
        return None
    if name in _OURS:
        return _OURS[name]
    if writes and hasattr(aten, name) and "out" not in given:
        return lambda x, *args, **kwargs: x.copy_(getattr(aten, name)(x, *args, **kwargs))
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


def _max_pool_with_indices(
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    """Each window's place in the flat plane is found among the windows of a table of places."""
    kernel, stride, padding, dilation = (
        (list(given) * 2)[:2] if isinstance(given, list | tuple) else [given] * 2
        for given in (kernel, stride or kernel, padding, dilation)
    )
    if ceil_mode or x.ndim != 4:
        return NotImplemented

    def windows(image: Any, fill: float) -> Any:
        image = functional.pad(image, [padding[1]] * 2 + [padding[0]] * 2, value=fill)
        for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
            image = image.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
        return image.flatten(-2)

    values = windows(x, -math.inf)
    places = windows(torch.arange(x.shape[2] * x.shape[3]).view(1, 1, *x.shape[2:]), 0)
    best = values.argmax(-1, keepdim=True)
    return values.gather(-1, best)[..., 0], places.expand_as(values).gather(-1, best)[..., 0]


def _adaptive_max_pool(x: Any, sizes: Any) -> Any:
    """The indices are left out, so a module that reads them is refused."""
    for axis, new in enumerate(sizes, x.ndim - len(sizes)):
        old = x.shape[axis]
        spans = [(i * old // new, -((-i - 1) * old // new)) for i in range(new)]
        x = torch.cat([x.narrow(axis, a, b - a).max(axis, keepdim=True)[0] for a, b in spans], axis)
    return (x,)


_OURS: dict[str, Callable[..., Any]] = {
    "max_pool2d_with_indices": _max_pool_with_indices,
    **{f"adaptive_max_pool{rank}d": _adaptive_max_pool for rank in (1, 2, 3)},
}
