"""NDArray: an array and the device it lives on."""

from typing import Any

import numpy as np

from hetu_bn.devices import open_device
from hetu_bn.dtypes import Array, DType, as_dtype
from hetu_bn.graph.shapes import Shape
from hetu_bn.graph.variables import as_shape
from hetu_bn.placement import HOST, Context, Ctx, as_context, cpu, gpu, is_gpu_ctx

__all__ = ["NDArray", "array", "cpu", "empty", "gpu", "is_gpu_ctx"]


class OneElement(np.ndarray[Any, Any]):
    """An array of one element that converts to a number, which NumPy 2.4 allows only at rank 0."""

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if array.ndim == 0 else as_result(np.asarray(array))


def as_result(host_array: Array) -> Array:
    return host_array.view(OneElement) if host_array.size == 1 else host_array


class NDArray:
    def __init__(self, data: Any, ctx: Context) -> None:
        self._data = data
        self.ctx = ctx

    @property
    def shape(self) -> Shape:
        return tuple(self._data.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self._data.dtype
        return dtype

    def asnumpy(self) -> Array:
        """A copy on the host."""
        return as_result(open_device(self.ctx).to_host(self._data))

    def copyto(self, target: "NDArray | Context") -> "NDArray":
        if not isinstance(target, NDArray):
            return array(self, target, self.dtype)
        if target.shape != self.shape:
            raise ValueError(f"the target must have shape {self.shape}, got {target.shape}")
        target[:] = self
        return target

    def __setitem__(self, index: Any, value: object) -> None:
        whole = isinstance(index, slice) and index == slice(None)
        with open_device(self.ctx).current():
            self._data[... if whole else index] = accept(value, self.ctx, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not is_gpu_ctx(self.ctx):
            return np.array(self._data, dtype, copy=copy)
        if copy is False:
            raise ValueError(f"an array on {self.ctx} cannot be read without a copy")
        return np.asarray(self.asnumpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        with open_device(self.ctx).current():
            return self._data.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._data.__dlpack_device__()

    def __float__(self) -> float:
        return float(self.asnumpy().item())

    def __repr__(self) -> str:
        return f"NDArray({self.asnumpy()}, ctx={self.ctx}, dtype={self.dtype})"


def unwrapped(value: object) -> object:
    return value._data if isinstance(value, NDArray) else value


def accept(value: object, ctx: Context, dtype: DType) -> Any:
    """Any array-like as a contiguous array of the device's own kind, copied only if need be."""
    return open_device(ctx).accept(unwrapped(value), dtype)


def array(arr: object, ctx: Ctx, dtype: Any = np.float32) -> NDArray:
    where = as_context(ctx or HOST)
    source = accept(arr, where, as_dtype(dtype))
    result = empty(source.shape, where, dtype)
    open_device(where).copier(result._data, source)()
    return result


def empty(shape: Shape, ctx: Ctx = HOST, dtype: Any = np.float32) -> NDArray:
    where, sizes, element = as_context(ctx or HOST), as_shape(shape), as_dtype(dtype)
    buffer = open_device(where).allocate(int(np.prod(sizes)) * element.itemsize)
    return NDArray(buffer.view(element).reshape(sizes), where)
