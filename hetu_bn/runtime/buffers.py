"""The memory that an executor's programs share."""

import sys
from typing import Any

from hetu_bn.devices import open_device
from hetu_bn.placement import Context


class Arenas:
    """One block per device, as large as the largest plan so far. Runs take turns in it."""

    def __init__(self) -> None:
        self.blocks: dict[Context, Any] = {}

    def fits(self, sizes: dict[Context, int]) -> bool:
        return all(d in self.blocks and self.blocks[d].nbytes >= size for d, size in sizes.items())

    def grow(self, sizes: dict[Context, int]) -> None:
        for device, size in sizes.items():
            if not self.fits({device: size}):
                self.blocks.pop(device, None)
                self.blocks[device] = open_device(device).allocate(size)


class ResultPool:
    """Recycles results that the caller has dropped: fresh pages cost more than most kernels."""

    def __init__(self) -> None:
        # Each buffer, with the references that its memory has when no result points into it.
        self._buffers: list[tuple[Any, int]] = []

    def take(self, device: Context, nbytes: int, limit: int) -> Any:
        """A buffer of bytes. The pool remembers the `limit` latest."""
        if device.kind != "cpu":  # the device has a pool of its own
            return open_device(device).allocate(nbytes)
        for index, (buffer, idle) in enumerate(self._buffers):
            if buffer.nbytes == nbytes and sys.getrefcount(buffer.base) == idle:
                self._buffers.append(self._buffers.pop(index))
                return buffer[:]
        buffer = open_device(device).allocate(nbytes)
        self._buffers.append((buffer, sys.getrefcount(buffer.base)))
        del self._buffers[:-limit]
        return buffer[:]
