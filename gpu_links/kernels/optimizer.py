"""Every parameter's update in one launch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_links import cuda
from gpu_links.cuda import Call
from gpu_links.kernels.launch import THREADS, blocks, launch, options, struct

KINDS = ("sgd", "momentum", "nesterov", "adagrad", "adam", "amsgrad")
_FILE = "optimizer.cu"
_COLUMNS = 11  # of its struct Parameter
_CHUNK = 8 * THREADS


def update(
    kind: str,
    old: Sequence[Sequence[Any]],
    new: Sequence[Sequence[Any]],
    grads: Sequence[Any],
    rate: Any,
    steps: tuple[Any, Any] | None,
    **constants: float,
) -> Call:
    """`old` and `new` list each parameter with its slots, and may be the same arrays."""
    table, total = np.zeros((len(grads), _COLUMNS), np.int64), 0
    for row, grad, before, after in zip(table, grads, old, new, strict=True):
        arrays = [grad, *(array for pair in zip(before, after, strict=True) for array in pair)]
        if any(array.size != grad.size for array in arrays):
            raise ValueError("a parameter, its gradient and its slots must agree in size")
        row[: 2 + len(arrays)] = [total, grad.size, *map(cuda.address, arrays)]
        total += blocks(grad.size, _CHUNK)
    job = {"table": cuda.cupy().asarray(table), "rate": rate, "kind": KINDS.index(kind)}
    job.update(zip(("steps", "new_steps"), steps or (), strict=False))
    packed = struct(_FILE, "Job", {**job, **constants, "count": len(grads), "chunk": _CHUNK})
    compiled, keep = options(_FILE, grads[0].dtype.name, 1, {}), (job, old, new, grads)
    calls = [launch(_FILE, "update", compiled, (max(total, 1),), THREADS, packed, keep=keep)]
    if steps:
        calls.append(launch(_FILE, "count_step", compiled, (1,), 1, packed, keep=keep))
    return cuda.chain(calls)
