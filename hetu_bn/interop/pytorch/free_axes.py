"""Which axes of the inputs to trace as free: by default, or by the user's `dynamic_shapes`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from hetu_bn.interop.pytorch.calls import tensors_in
from hetu_bn.ops.base.arguments import bad_argument

# For each input tensor, its free axes. Each has Dim.AUTO, Dim.DYNAMIC, or a Dim with a name.
Axes = Sequence[Mapping[int, Any]]
# Which axes stay free, by their number and size, in each further attempt at a trace.
_FALLBACKS: Sequence[Callable[[int, int], bool]] = (
    lambda axis, size: size > 1,
    lambda axis, size: axis == 0,
    lambda axis, size: False,
)


def choices(module: Any, inputs: tuple[Any, ...], dynamic_shapes: Any) -> list[Axes]:
    """The free axes to try in turn. Where PyTorch cannot trace with some, it may with fewer."""
    if dynamic_shapes is None:
        # An axis of size 1 is there to broadcast as a rule, unless it is the batch.
        wanted: Axes = [
            {axis: Dim.AUTO for axis, size in enumerate(x.shape) if size > 1 or size > axis}
            for x in tensors_in(inputs)
        ]
    else:
        wanted = list(_parsed(inputs, _by_position(module, inputs, dynamic_shapes)))
    found: list[Axes] = [wanted]
    for keeps in _FALLBACKS:
        fewer = [
            {axis: dim for axis, dim in axes.items() if keeps(axis, x.shape[axis]) or insists(dim)}
            for x, axes in zip(tensors_in(inputs), wanted, strict=True)
        ]
        found += [] if fewer in found else [fewer]
    return found


def insists(dim: Any) -> bool:
    """Whether the user wants an error if this axis cannot be free."""
    return isinstance(dim, Dim) or dim.type != Dim.AUTO.type


def _by_position(module: Any, inputs: tuple[Any, ...], shapes: Any) -> Any:
    if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        shapes = shapes.dynamic_shapes(module, inputs)
    signature = inspect.signature(module.forward)
    try:
        arguments = signature.bind(*inputs).arguments
    except TypeError:
        raise bad_argument("example_inputs", f"the arguments {signature}", len(inputs)) from None
    if isinstance(shapes, dict):
        if unknown := shapes.keys() - arguments.keys():
            raise bad_argument("dynamic_shapes", f"keyed by {list(arguments)}", list(unknown))
        shapes = [shapes.get(name) for name in arguments]
    elif not isinstance(shapes, list | tuple) or len(shapes) == len(inputs) != len(arguments):
        return shapes
    if len(shapes) != len(arguments):
        return shapes
    # `*args` has one entry, which holds those of its members.
    last = signature.parameters[next(reversed(arguments))]
    if last.kind is last.VAR_POSITIONAL and not _is_of_a_tensor(shapes[-1]):
        return [*shapes[:-1], *(shapes[-1] or [None] * len(arguments[last.name]))]
    return shapes


def _is_of_a_tensor(entry: Any) -> bool:
    return isinstance(entry, dict) or (isinstance(entry, list | tuple) and any(map(_is_dim, entry)))


def _is_dim(x: Any) -> bool:
    return isinstance(x, Dim | type(Dim.AUTO) | int)


def _parsed(x: Any, entry: Any) -> Iterator[Mapping[int, Any]]:
    """The free axes of each tensor in `x`, from the part of `dynamic_shapes` that mirrors it."""
    if entry is None or not tensors_in(x):
        yield from ({} for _ in tensors_in(x))
    elif isinstance(x, torch.Tensor):
        dims = dict(enumerate(entry)) if isinstance(entry, list | tuple) else entry
        if not isinstance(dims, dict) or not all(
            axis in range(-x.ndim, x.ndim) and (dim is None or _is_dim(dim))
            for axis, dim in dims.items()
        ):
            expected = f"a Dim or None for each axis of a tensor of shape {tuple(x.shape)}"
            raise bad_argument("dynamic_shapes", expected, entry)
        fixed = {axis for axis, dim in dims.items() if not _is_free(dim)}
        yield {axis % x.ndim: dim for axis, dim in dims.items() if axis not in fixed}
    else:
        parts = pytree.tree_flatten_with_path(x, is_leaf=lambda part: part is not x)[0]
        if isinstance(x, dict) and isinstance(entry, dict) and entry.keys() <= x.keys():
            entry = [entry.get(key) for key in x]
        if not isinstance(entry, list | tuple) or len(entry) != len(parts):
            raise bad_argument("dynamic_shapes", "nested as the example inputs are", entry)
        for (_, part), own in zip(parts, entry, strict=True):
            yield from _parsed(part, own)


def _is_free(dim: Any) -> bool:
    return isinstance(dim, Dim) or (isinstance(dim, type(Dim.AUTO)) and dim.type != Dim.STATIC.type)
