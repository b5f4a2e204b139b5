"""The memory that an executor's bound plans share."""

import contextlib
import sys
from collections import defaultdict
from typing import Any

from hetu_bn.core.devices import open_device
from hetu_bn.core.placement import Context


class Arenas:
    """The memory for activations: one block per device, which all of an executor's plans use."""

    def __init__(self) -> None:
        self.blocks: dict[Context, Any] = {}

    def fits(self, sizes: dict[Context, int]) -> bool:
        """Whether each device's block has at least this many bytes."""
        blocks = self.blocks
        return all(d in blocks and blocks[d].shape[0] >= size for d, size in sizes.items())

    def grow(self, sizes: dict[Context, int], spare: float) -> None:
        """Replaces the blocks that are too small, with a `spare` share more if there is room."""
        for device, size in sizes.items():
            if not self.fits({device: size}):
                self.blocks.pop(device, None)
                with contextlib.suppress(MemoryError):
                    self.blocks[device] = open_device(device).allocate(size + int(size * spare))
                if device not in self.blocks:
                    self.blocks[device] = open_device(device).allocate(size)


class ResultPool:
    """Recycles results that the caller has dropped: fresh pages cost more than most kernels."""

    def __init__(self) -> None:
        # Each buffer, with the references that its memory has when no result points into it.
        # Sizes within a factor of two share a list, so that a result never holds much more memory.
        self._buffers: defaultdict[int, list[tuple[Any, int]]] = defaultdict(list)

    def take(self, device: Context, nbytes: int, limit: int) -> Any:
        """A buffer of bytes. The pool remembers the `limit` latest of about this size."""
        if device.kind != "cpu":  # the device has a pool of its own
            return open_device(device).allocate(nbytes)
        buffers = self._buffers[nbytes.bit_length()]
        for index, (buffer, idle) in enumerate(buffers):
            if buffer.nbytes >= nbytes and sys.getrefcount(buffer.base) == idle:
                buffers.append(buffers.pop(index))
                return buffer[:nbytes]
        buffer = open_device(device).allocate(nbytes)
        buffers.append((buffer, sys.getrefcount(buffer.base)))
        del buffers[:-limit]
        return buffer[:]
