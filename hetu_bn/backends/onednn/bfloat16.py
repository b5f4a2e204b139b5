"""Which products oneDNN may compute in bfloat16, and how their results are kept right.

Its kernels fill pairs and AMX tiles up with zeros, which make NaN of a neighbouring inf. So their
results are searched for NaN.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cpu_links.onednn.elementwise import reorder
from cpu_links.onednn.library import Arg
from cpu_links.onednn.memory import Desc
from cpu_links.onednn.primitive import Primitive
from hetu_bn.backends.base import require
from hetu_bn.backends.onednn.common import kernel, require_fast
from hetu_bn.backends.steps import Offer, Opaque
from hetu_bn.core.devices import Call, Host
from hetu_bn.core.dtypes import FLOAT32, Array
from hetu_bn.kernels.convolution import Convolution

_INFINITY, _SIGN = 0x7F80, 0x8000  # as bits; NaN is whatever is greater
_CACHED = 2**18  # elements that a second pass still finds in the cache


def require_filter_gradient(problem: Convolution) -> None:
    """Declines what oneDNN 3.2 gets wrong even for finite operands."""
    # On rows longer than about 32, it adds up memory that it never wrote.
    require(max(problem.dilation) == 1, "a dilated filter needs float32")
    require(problem.x_shape[-1] >= problem.stride[-1], "short rows need float32")
    # It fails if the filter is deeper than the volume.
    require(len(problem.axes) < 3, "a 3-D filter needs float32")


def convolution(
    problem: Convolution, primitive: Primitive, in_float32: Callable[[], tuple[Offer, Opaque]]
) -> Offer:
    """The primitive's kernel, checked against NaN. `in_float32` makes the one to fall back on."""
    require_fast(primitive)
    name = primitive.implementation
    thin = problem.groups > 1 and problem.weight_shape[1] < 8
    require(not thin or "_dw" in name, "its groups are too thin")
    fast = kernel(primitive)
    if problem.is_depthwise:  # which adds one product at a time
        return fast
    if not problem.is_pointwise:
        require("amx" in name, "without AMX, float32 is faster")
        # Release 3.2 crashes on some dilations, and gets some strides wrong.
        require(max(*problem.stride, *problem.dilation) == 1, "a stride or dilation needs float32")
        # With an even size, some kernels read memory that they never wrote.
        require(all(size % 2 for size in problem.kernel), "an even size needs float32")
    wide = functools.cache(in_float32)
    return checked(
        fast, lambda outputs, inputs: _recompute(primitive, *wide(), [*inputs, *outputs])
    )


def checked(fast: Offer, again: Callable[[Sequence[Any], Sequence[Any]], object]) -> Offer:
    """Runs `fast`, and then `again(outputs, inputs)` if the result holds NaN."""

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        call = fast.bind(inputs, outputs, scratch)
        bits = outputs[0].ravel("K").view(np.uint16)

        def run() -> None:
            call()
            if _has_nan(bits):
                again(outputs, inputs)

        return run

    return dataclasses.replace(fast, bind=bind)


def _has_nan(bits: Array) -> bool:
    # NumPy's integer maxima are vectorised, and its isnan of bfloat16 is not.
    parts = (bits[i : i + _CACHED] for i in range(0, bits.size, _CACHED))
    return any(p.view(np.int16).max() > _INFINITY or p.max() > _SIGN | _INFINITY for p in parts)


def _recompute(narrow: Primitive, wide: Offer, layout: Opaque, arrays: Sequence[Array]) -> None:
    """Overwrites the last array. This is rare, so the plan keeps no memory for it."""
    (at,) = (i for i, arg in enumerate(narrow.args) if arg in (Arg.WEIGHTS, Arg.DIFF_WEIGHTS))
    descs = narrow.desc(narrow.args[at]), layout.details[0]
    *inputs, result = (
        Host().allocate(layout.nbytes) if i == at else array.astype(FLOAT32)
        for i, array in enumerate(arrays)
    )
    if at < len(inputs):
        _copy(arrays[at], inputs[at], *descs)
    scratch = Host().allocate(wide.scratch_bytes)
    wide.bind(inputs, [result], scratch)()
    if at < len(inputs):
        arrays[-1][...] = result
    else:
        _copy(result, arrays[at], *reversed(descs))


def _copy(source: Array, target: Array, source_desc: Desc, target_desc: Desc) -> None:
    primitive = reorder(source_desc, target_desc)
    scratch = Host().allocate(primitive.scratch_bytes)
    primitive.bind([source, target], scratch)()
