"""The promises of the `Device` protocol, one check for each."""

import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hetu_bn.backends.steps import Order, plain, strides
from hetu_bn.core.devices import ALIGNMENT, BYTE, Driver
from hetu_bn.core.dtypes import Array, DType
from hetu_bn.core.shapes import Shape
from hetu_bn.testing.backends import Mismatch

_MANY_BYTES = 5 * 2**20 + 3  # more than a staging buffer is likely to hold


def _require(holds: object, promise: str) -> None:
    if not holds:
        raise Mismatch(f"the device breaks this promise: {promise}")


def _random(shape: Shape, dtype: DType = BYTE, seed: int = 0) -> Array:
    """Every pattern of bits, so also NaN, -0, subnormal numbers and the largest integers."""
    count = int(np.prod(shape)) * dtype.itemsize
    raw = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, count, BYTE)
    if dtype.kind not in "iub":  # a signalling NaN need not survive
        with np.errstate(invalid="ignore"):
            raw.view(dtype)[np.isnan(raw.view(dtype))] = np.nan
    return raw.view(dtype).reshape(shape)


def _same(a: Array, b: Array) -> bool:
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def _holding(device: Driver, values: Array) -> Any:
    array = device.empty(values.shape, values.dtype)
    device.from_host(array, values.copy())
    return array


class _Placed:
    """An array in the middle of a buffer, with a model of that buffer on the host."""

    def __init__(self, device: Driver, shape: Shape, dtype: DType, order: Order, seed: int) -> None:
        self.values, offset = _random(shape, dtype, seed), (1 + seed) * ALIGNMENT
        self.image = _random((self.values.nbytes + offset + ALIGNMENT,), seed=seed)
        form = shape, dtype, strides(shape, order, dtype.itemsize)
        self.model = np.ndarray(shape, dtype, self.image, offset, form[2])
        self.model[...] = self.values
        self._device, self.buffer = device, device.allocate(self.image.size)
        device.from_host(self.buffer, self.image.copy())
        self.array = device.view(self.buffer, offset, *form)
        self.text = f"{dtype}{list(shape)} with the axes in the order {order}"

    def is_as_modelled(self) -> bool:
        return _same(self._device.to_host(self.buffer), self.image)


def _forms(dtype: DType) -> Iterator[tuple[Shape, DType, Order]]:
    for each in (dtype, *map(np.dtype, ("float32", "float64", "int64", "int32", "uint8", "bool"))):
        for shape in [(), (1,), (37,), (0,), (3, 0), (5, 5), (3, 1, 7)]:
            yield shape, each, plain(shape)[::-1]
    for order in itertools.permutations(range(4)):
        yield from [((2, 3, 5, 4), dtype, order), ((3, 3, 3, 3), dtype, order)]
    yield (2, 3, 2, 4, 5), dtype, (0, 2, 3, 4, 1)
    yield (2, 1, 3, 2, 2, 3, 2), dtype, (6, 0, 2, 5, 3, 4, 1)
    for order in [(0, 1), (1, 0)]:
        yield from [((65603, 3), dtype, order), ((1031, 1033), dtype, order)]


def _keep_busy(device: Driver) -> None:
    """Puts the device behind the host, if it has a queue."""
    a, b = (device.allocate(_MANY_BYTES) for _ in range(2))
    for _ in range(4):
        device.copy(a, b)


def _allocate(device: Driver, dtype: DType) -> None:
    sizes = [0, 1, 3, 255, 256, 257, 4096, 4096, 4097, 65603, 65603, _MANY_BYTES]
    contents = [_random((size,), seed=seed) for seed, size in enumerate(sizes * 2)]
    buffers = [_holding(device, each) for each in contents[: len(sizes)]]
    del buffers[::2], contents[: len(sizes) : 2]  # a pool may hand these out again
    buffers += [_holding(device, each) for each in contents[len(buffers) :]]
    for buffer, values in zip(buffers, contents, strict=True):
        promise = f"allocate({values.size}) gives that many bytes, which no other buffer shares"
        _require(_same(device.to_host(buffer), values), promise)


def _out_of_memory(device: Driver, dtype: DType) -> None:
    capacity = device.capacity()
    _require(isinstance(capacity, int | np.integer) and capacity > 0, "capacity() is in bytes")
    try:
        device.allocate(2**60)
    except MemoryError:
        return
    _require(False, "allocate raises MemoryError if there is no room, as for 2**60 bytes")


def _view(device: Driver, dtype: DType) -> None:
    for form in _forms(dtype):
        x = _Placed(device, *form, seed=0)
        promise = f"a view shares its buffer's bytes, and to_host reads them; here {x.text}"
        _require(_same(device.to_host(x.array), x.values), promise)


def _from_host(device: Driver, dtype: DType) -> None:
    for form in _forms(dtype):
        x, source = _Placed(device, *form, seed=1), _random(*form[:2], seed=2)
        x.model[...], source.flags.writeable = source, False
        device.from_host(x.array, source)
        _require(x.is_as_modelled(), f"from_host fills its target and no more; here {x.text}")


def _copy(device: Driver, dtype: DType) -> None:
    for shape, each, order in _forms(dtype):
        for orders in [
            (order, plain(shape)),
            (plain(shape), order),
            (order, order[::-1]),
            (order, order),
        ]:
            x, y = (_Placed(device, shape, each, o, seed) for seed, o in enumerate(orders))
            device.copy(y.array, x.array)
            y.model[...] = x.values
            promise = f"copy fills its target and no more; here from {x.text} to {orders[1]}"
            _require(y.is_as_modelled() and x.is_as_modelled(), promise)


def _source_may_change(device: Driver, dtype: DType) -> None:
    for size in (5, 4099, _MANY_BYTES):
        values, array = _random((size,)), device.allocate(size)
        source = values.copy()
        _keep_busy(device)
        device.from_host(array, source)
        source[...] = 0
        promise = "the caller may change the source once from_host returns"
        _require(_same(device.to_host(array), values), promise)


def _to_host(device: Driver, dtype: DType) -> None:
    for size in (5, 4099, _MANY_BYTES):
        old, new = (_random((size,), seed=seed) for seed in range(2))
        array = _holding(device, old)
        first = device.to_host(array)
        device.from_host(array, new)
        second = device.to_host(array)
        _require(_same(first, old) and _same(second, new), "to_host returns a copy of its own")


def _order(device: Driver, dtype: DType) -> None:
    for size in (5, 4099, _MANY_BYTES):
        values = [_random((size,), seed=seed) for seed in range(4)]
        passage, *kept = (_holding(device, values[0]) for _ in range(4))
        _keep_busy(device)
        for each, array in zip(values[1:], kept, strict=True):
            device.from_host(passage, each)
            device.copy(array, passage)
        found = map(_same, map(device.to_host, kept[::-1]), values[::-1])
        _require(all(found), "work is done in the order of the calls, and to_host waits for it")


def _dropped_buffer(device: Driver, dtype: DType) -> None:
    for size in (5, 4099, _MANY_BYTES):
        values, array = _random((size,)), device.allocate(size)
        _keep_busy(device)
        device.copy(array, _holding(device, values))
        gc.collect(0)
        others = [_holding(device, ~values) for _ in range(3)]
        promise = "the queue keeps a buffer alive while work on it is queued"
        _require(_same(device.to_host(array), values) and others, promise)


PROMISES: dict[str, Callable[[Driver, DType], None]] = {
    "device_allocate": _allocate,
    "device_out_of_memory": _out_of_memory,
    "device_view": _view,
    "device_from_host": _from_host,
    "device_source_may_change": _source_may_change,
    "device_to_host": _to_host,
    "device_copy": _copy,
    "device_order": _order,
    "device_dropped_buffer": _dropped_buffer,
}
