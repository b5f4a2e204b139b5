"""Memory descriptors: a shape, a type, and where each element lies."""

import ctypes
from collections.abc import Sequence

from cpu_links.onednn.library import Handle, load

MAX_RANK = 12
DATA_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3}
_ANY_FORMAT = 1
_AVX512_BF16 = 0xE7  # of dnnl_cpu_isa_t, where a later set has the bits of those that it includes
_CHANNELS_LAST = (0, 2, 3, 1)


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16. On older AVX-512, oneDNN only emulates that, slowly."""
    return bool(load().dnnl_get_effective_cpu_isa() & _AVX512_BF16 == _AVX512_BF16)


def dims(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * MAX_RANK)(*values)


class Desc(Handle):
    def __init__(self, maker: str, *args: object) -> None:
        super().__init__("memory_desc", f"memory_desc_{maker}", *args)

    @property
    def nbytes(self) -> int:
        return int(load().dnnl_memory_desc_get_size(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Desc) and bool(load().dnnl_memory_desc_equal(self, other))

    def __hash__(self) -> int:
        return self.nbytes


def _usual_order(shape: Sequence[int], order: Sequence[int]) -> Sequence[int]:
    """The same layout, with each axis of size 1 where oneDNN's kernels expect it.

    They infer the format from all the strides, even those that address nothing. The primitive
    cache ignores those strides, so it would hand a misled kernel to later callers too.
    """
    if tuple(order) == _CHANNELS_LAST:
        return order
    longer = (axis for axis in order if shape[axis] != 1)
    return [axis if size == 1 else next(longer) for axis, size in enumerate(shape)]


def dense(shape: Sequence[int], order: Sequence[int] | None = None, dtype: str = "float32") -> Desc:
    """A gapless tensor whose axes lie in memory in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else _usual_order(shape, order)):
        strides[axis] = step
        step *= shape[axis]
    return Desc("create_with_strides", len(shape), dims(shape), DATA_TYPES[dtype], dims(strides))


def any_format(shape: Sequence[int], dtype: str = "float32") -> Desc:
    """Leaves the format to the primitive."""
    return Desc("create_with_tag", len(shape), dims(shape), DATA_TYPES[dtype], _ANY_FORMAT)
