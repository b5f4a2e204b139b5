"""Seeded random problems for indexing, gathering, resizing and padding, with PyTorch's answers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from support import slots
from torch.nn import functional

import hetu_bn as ht


class Problem(NamedTuple):
    shape: tuple[int, ...]
    indices: list[np.ndarray]  # fed after the values
    ours: Callable
    theirs: Callable
    settings: object


def _shape(rng, rank, low=1):
    """At most one axis is long enough for vectors."""
    sizes = rng.integers(low, 6, rank)
    sizes[rng.integers(rank)] = rng.choice([3, 8, 19, 35])
    return tuple(sizes.tolist())


def _indices(rng, low, high, shape):
    return np.array(rng.integers(low, high, shape), rng.choice(["int64", "int8", "float32"]))


def indexing(seed):
    rng = np.random.default_rng(seed)
    shape, key, arrays = _shape(rng, rng.integers(1, 5)), [], []
    array_axis = rng.integers(2 * len(shape))
    for axis, size in enumerate(shape):
        if axis == array_axis:
            arrays.append(_indices(rng, -size, size, rng.integers(1, 4, rng.integers(3))))
            key.append("array")
        elif rng.random() < 0.3:
            key.append(int(rng.integers(-size, size)))
        else:
            ends = [rng.choice([None, int(rng.integers(-size - 2, size + 2))]) for _ in range(2)]
            key.append(slice(*ends, rng.choice([None, 1, 2, 3, -1, -2])))
    start = rng.integers(len(key) + 1)
    if not arrays or start > array_axis:
        key[start : start + rng.integers(3)] = [...]
    for _ in range(rng.integers(3)):
        key.insert(rng.integers(len(key) + 1), None)

    def filled(given):
        return tuple(given[0] if entry == "array" else entry for entry in key)

    # PyTorch has no negative steps, so NumPy says which elements it is to take.
    places = np.arange(np.prod(shape)).reshape(shape)[filled([a.astype(int) for a in arrays])]
    return Problem(
        shape,
        arrays,
        lambda x, *given: x[filled(given)],
        lambda x: x.take(torch.tensor(np.array(places))),
        key,
    )


def embedding(seed):
    rng = np.random.default_rng(seed)
    shape = _shape(rng, 2)
    index = _indices(rng, 0, shape[0], rng.integers(1, 6, rng.integers(4)))
    rows = torch.tensor(index).long()
    return Problem(
        shape, [index], ht.embedding_lookup_op, lambda x: functional.embedding(rows, x), index
    )


def gather(seed):
    rng = np.random.default_rng(seed)
    shape = _shape(rng, rng.integers(1, 5))
    dim = int(rng.integers(-len(shape), len(shape)))
    sizes = [rng.choice([size, size, rng.integers(1, size + 1)]) for size in shape]
    sizes[dim] = rng.integers(1, 9)
    index = _indices(rng, 0, shape[dim], sizes)
    return Problem(
        shape,
        [index],
        lambda x, given: ht.gather_op(x, dim, given),
        lambda x: x.gather(dim, torch.tensor(index).long()),
        (dim, index.shape),
    )


def resize(seed):
    rng = np.random.default_rng(seed)
    modes = [("nearest", 1 + seed // 5 % 3), ("linear", 1), ("bilinear", 2), ("trilinear", 3)]
    mode, axes = [*modes, ("bicubic", 2)][seed % 5]
    shape = (*_shape(rng, 2), *rng.integers(1, 8, axes).tolist())
    settings = {"mode": mode}
    if mode != "nearest":
        settings["align_corners"] = bool(rng.integers(2))
    if rng.integers(2):
        settings["size"] = tuple(rng.integers(1, 12, axes).tolist())
    else:
        # PyTorch's passes disagree with each other on a factor that leaves the size as it is.
        factors = [
            [f for f in (0.5, 0.75, 1.5, 2, 2.75) if int(f * n) not in (0, n)] for n in shape
        ]
        settings["scale_factor"] = tuple(float(rng.choice(each)) for each in factors[2:])

    def theirs(x):
        if mode != "nearest":
            return functional.interpolate(x, **settings)
        # Its gradient of nearest resizing may not pick the same pixels as its result does.
        places = torch.arange(x.numel(), dtype=torch.float32).reshape(x.shape)
        return x.take(functional.interpolate(places, **settings).long())

    return Problem(shape, [], lambda x: ht.interpolate_op(x, **settings), theirs, settings)


def pad(seed):
    rng = np.random.default_rng(seed)
    shape = _shape(rng, rng.integers(3, 6))
    ours, theirs = [("REFLECT", "reflect"), ("EDGE", "replicate")][seed % 2]
    pairs = [rng.integers(0, size + 3 * (ours == "EDGE"), 2).tolist() for size in shape[2:]]
    flat = [margin for pair in pairs[::-1] for margin in pair]
    return Problem(
        shape,
        [],
        lambda x: ht.pad_op(x, pairs, ours),
        lambda x: functional.pad(x, flat, theirs),
        (ours, pairs),
    )


KINDS = [indexing, embedding, gather, resize, pad]


def to_second_order(problem, dtype, seed=0):
    """Nodes for a result and two derivatives, their feeds, and PyTorch's float64 values.

    The input lies in memory in a random order of its axes.
    """
    rng = np.random.default_rng(seed)
    values, order = rng.standard_normal(problem.shape), rng.permutation(len(problem.shape))
    (stored, *indices), feeds = slots(values.transpose(order).astype(dtype), *problem.indices)
    x = ht.transpose_op(stored, np.argsort(order))
    y = problem.ours(x, *indices)
    (first,) = ht.gradients(y * y * y, [x])
    (second,) = ht.gradients(first * first, [x])

    tensor = torch.tensor(np.float64(values.astype(dtype)), requires_grad=True)
    result = problem.theirs(tensor)
    (slope,) = torch.autograd.grad((result**3).sum(), tensor, create_graph=True)
    (bend,) = torch.autograd.grad((slope**2).sum(), tensor)
    return [y, first, second], feeds, [t.detach().numpy() for t in (result, slope, bend)]
