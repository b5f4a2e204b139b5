"""The ranks' GPUs, reached through CuPy's binding of NCCL."""

import functools
import importlib
from typing import Any

from hetu_bn.core.placement import Context
from hetu_bn.dist.mpi import World, world


class Nccl:
    """Implements `Peers` for CuPy arrays. Collectives have a stream of their own, to overlap."""

    def __init__(self, cupy: Any, nccl: Any, ranks: World, device: Any) -> None:
        self._cupy, self._nccl, self._device = cupy, nccl, device
        self.size = ranks.size
        token = ranks.broadcast_object(nccl.get_unique_id() if ranks.rank == 0 else None)
        with device:
            self._comm = nccl.NcclCommunicator(ranks.size, token, ranks.rank)
            self._stream = cupy.cuda.Stream(non_blocking=True)

    def sum(self, array: Any) -> None:
        """Replaces the array by its sum over all ranks."""
        self.start_sum(array)
        self.finish()

    def start_sum(self, array: Any) -> None:
        """Starts `sum` on the collectives' stream. Call `finish` before reading the array."""
        at = array.data.ptr
        self._launch(self._comm.allReduce, at, at, *self._elements(array), self._nccl.NCCL_SUM)

    def finish(self) -> None:
        """Makes the current stream wait for the collectives started so far."""
        with self._device:
            self._cupy.cuda.get_current_stream().wait_event(self._stream.record())

    def gather(self, array: Any) -> Any:
        """Every rank's array, stacked on a new first axis."""
        with self._device:
            everyone = self._cupy.empty((self.size, *array.shape), array.dtype)
        self._launch(
            self._comm.allGather, array.data.ptr, everyone.data.ptr, *self._elements(array)
        )
        self.finish()
        return everyone

    def _elements(self, array: Any) -> tuple[int, int]:
        return array.size, getattr(self._nccl, f"NCCL_{array.dtype.name.upper()}")

    def _launch(self, collective: Any, *arguments: int) -> None:
        with self._device:
            self._stream.wait_event(self._cupy.cuda.get_current_stream().record())
            collective(*arguments, self._stream.ptr)


_connections: dict[Context, Nccl] = {}


def connect(device: Context) -> bool:
    """All ranks call this together. True if each has NCCL and a GPU of its own, as NCCL needs."""
    ranks, libraries, place = world(), None, None
    if device.kind == "gpu" and (libraries := _libraries()):
        place = ranks.host, libraries[0].cuda.Device(device.device_id).pci_bus_id
    places, known = zip(*ranks.gather_objects((place, device in _connections)), strict=True)
    if libraries is None or None in places or len(set(places)) < ranks.size:
        return False
    if not all(known):
        cupy, nccl = libraries
        _connections[device] = Nccl(cupy, nccl, ranks, cupy.cuda.Device(device.device_id))
    return True


def connection(device: Context) -> Nccl:
    """The communicator that `connect` made for this GPU."""
    return _connections[device]


@functools.cache
def _libraries() -> tuple[Any, Any] | None:
    try:
        cupy, nccl = importlib.import_module("cupy"), importlib.import_module("cupy.cuda.nccl")
        return (cupy, nccl) if nccl.available and nccl.get_version() else None
    except (ImportError, RuntimeError):  # CuPy may load the library only on its first call
        return None
