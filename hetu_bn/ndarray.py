"""NDArray: an array and the device it lives on."""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from hetu_bn.core.devices import ForeignArray, open_device
from hetu_bn.core.dtypes import Array, DType, as_dtype
from hetu_bn.core.placement import HOST, Context, Ctx, as_context, cpu, gpu, is_gpu_ctx
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.variables import as_shape

__all__ = ["NDArray", "array", "cpu", "empty", "gpu", "is_gpu_ctx"]


class OneElement(np.ndarray[Any, Any]):
    """An array of one element that converts to a number, which NumPy 2.4 allows only at rank 0."""

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item(), ndigits)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if array.ndim == 0 else as_result(np.asarray(array))


def as_result(host_array: Array) -> Array:
    return host_array.view(OneElement) if host_array.size == 1 else host_array


class NDArray(NDArrayOperatorsMixin):
    """An array on a device, as `Executor.run`, `ht.array` and `ht.empty` return it.

    It can be fed to a run, assigned to (`a[:] = values`), and read by NumPy. On the CPU and the
    GPU, other libraries can share its memory through DLPack. One with a single element converts
    to a number, and formats and rounds as one. Reading waits for the device.

    Its operators and its truth value are NumPy's. They compute on the host, and give NumPy arrays.

    Attributes:
        ctx: The device that holds it.

    Example:
        >>> loss = ht.array([0.25], ht.cpu())
        >>> f"{loss:.1e}", loss.item(), loss.asnumpy().shape
        ('2.5e-01', 0.25, (1,))
        >>> round(2 * loss + 0.123, 2), bool(loss < 1)
        (0.62, True)
    """

    def __init__(self, data: Any, ctx: Context) -> None:
        self._data = data
        self.ctx = ctx

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return tuple(self._data.shape)

    @property
    def dtype(self) -> DType:
        """The NumPy type of the elements."""
        dtype: DType = self._data.dtype
        return dtype

    def asnumpy(self) -> Array:
        """Returns a NumPy copy."""
        return as_result(open_device(self.ctx).to_host(self._data))

    def item(self) -> Any:
        """Returns the only element as a Python number."""
        return self.asnumpy().item()

    def round(self, decimals: int = 0, out: Any = None) -> Any:
        """Returns a NumPy array of the elements, rounded to this many decimals."""
        return self.asnumpy().round(decimals, out)

    def copyto(self, target: "NDArray | Context") -> "NDArray":
        """Copies this into an NDArray of the same shape, or to a device. Returns the copy."""
        if not isinstance(target, NDArray):
            return array(self, target, self.dtype)
        if target.shape != self.shape:
            raise ValueError(f"the target must have shape {self.shape}, got {target.shape}")
        target[:] = self
        return target

    def __getitem__(self, index: Any) -> Any:
        """Returns a NumPy copy of these elements."""
        return np.asarray(self)[index].copy()

    def __setitem__(self, index: Any, value: object) -> None:
        if isinstance(index, slice) and index == slice(None):
            index = ...
        device = open_device(self.ctx)
        if isinstance(self._data, ForeignArray):  # such a device copies only whole arrays
            values = device.to_host(self._data)
            values[index] = accept(value, HOST, self.dtype)
            device.from_host(self._data, values)
            return
        with device.current():
            self._data[index] = accept(value, self.ctx, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.ctx.kind == "cpu":
            return np.array(self._data, dtype, copy=copy)
        if copy is False:
            raise ValueError(f"an array on {self.ctx} cannot be read without a copy")
        return np.asarray(self.asnumpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        targets = inputs[:1] if method == "at" else options.get("out", ())
        ours = [x for x in (*inputs, *targets, options.get("where")) if isinstance(x, NDArray)]
        on_host = {id(x): as_result(np.asarray(x)) for x in ours}
        if "out" in options:
            options["out"] = tuple(on_host.get(id(x), x) for x in targets)
        options = {key: on_host.get(id(x), x) for key, x in options.items()}
        result = getattr(ufunc, method)(*(on_host.get(id(x), x) for x in inputs), **options)
        for target in targets:
            if isinstance(target, NDArray) and target.ctx.kind != "cpu":  # NumPy wrote to a copy
                target[:] = on_host[id(target)]
        return targets[0] if "out" in options and len(targets) == 1 else result

    __hash__ = object.__hash__  # which defining `==` takes away

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __round__(self, ndigits: int | None = None) -> Any:
        values = self.asnumpy()
        return round(values.item(), ndigits) if values.size == 1 else values.round(ndigits or 0)

    def _shareable(self) -> Any:
        if isinstance(self._data, ForeignArray):
            raise BufferError(f"an array on {self.ctx} cannot be shared; use asnumpy()")
        return self._data

    def __dlpack__(self, **options: Any) -> Any:
        with open_device(self.ctx).current():
            return self._shareable().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._shareable().__dlpack_device__()

    def __format__(self, spec: str) -> str:
        return format(self.asnumpy(), spec) if spec else str(self)

    def __float__(self) -> float:
        return float(self.asnumpy().item())

    def __int__(self) -> int:
        return int(self.item())

    def __repr__(self) -> str:
        return f"NDArray({self.asnumpy()}, ctx={self.ctx}, dtype={self.dtype})"


def unwrapped(value: object) -> object:
    return value._data if isinstance(value, NDArray) else value


def accept(value: object, ctx: Context, dtype: DType) -> Any:
    """Any array-like as a contiguous array of the device's own kind, copied only if need be."""
    return open_device(ctx).accept(unwrapped(value), dtype)


def array(arr: object, ctx: Ctx, dtype: Any = np.float32) -> NDArray:
    """Copies numbers to a device.

    Args:
        arr: Nested lists, an NDArray, or an array of NumPy or of a library that has DLPack.
        ctx: The device, such as `ht.gpu(0)`. None means the CPU.
        dtype: The type to convert to. It is float32 unless given, whatever the type of `arr`.

    Example:
        >>> ht.array([[1, 2, 3]], ht.cpu()).shape
        (1, 3)
    """
    where = as_context(ctx or HOST)
    source = accept(arr, where, as_dtype(dtype))
    result = empty(source.shape, where, dtype)
    open_device(where).copier(result._data, source)()
    return result


def empty(shape: Shape, ctx: Ctx = HOST, dtype: Any = np.float32) -> NDArray:
    """Allocates an array of this shape and type on the device `ctx`, without setting its values."""
    where = as_context(ctx or HOST)
    return NDArray(open_device(where).empty(as_shape(shape), as_dtype(dtype)), where)
