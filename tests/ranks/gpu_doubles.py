"""Stand-ins for a GPU and for NCCL. They drive our side of both paths, and prove nothing of theirs.

The "GPU" is host memory under another array type, with NumPy's kernels.
"""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import numpy as np

from hetu_bn.backends import gpu_device, nccl, numpy
from hetu_bn.backends.base import Backend, require
from hetu_bn.backends.registry import register_backend
from hetu_bn.devices import Host, open_device
from hetu_bn.graph.builtin import Builtin
from hetu_bn.ops.collective import CollectiveOp
from hetu_bn.ops.planned import ReorderOp, TransferOp

BACKEND = Backend("double", "gpu")
TYPES = {7: np.float32, 8: np.float64}  # as in nccl.h


class DeviceArray(np.ndarray):
    @property
    def data(self):
        assert self.flags.c_contiguous
        return SimpleNamespace(ptr=self.ctypes.data)


class Memory(Host):
    def view(self, *arguments):
        return super().view(*arguments).view(DeviceArray)

    def to_host(self, array):
        return np.array(array, order="C")


@BACKEND.rule(Builtin)
def kernel(op, step, options):
    require(options.ranks == 1 or not isinstance(op, CollectiveOp), "no kernel for this op")
    if isinstance(op, TransferOp):
        return numpy.Kernel(numpy.reference(ReorderOp(), step, options).bind)
    return numpy.reference(op, step, options)


class Stream:
    """Work is done only when another stream waits for it, so a missing wait shows."""

    all = {}

    def __init__(self, non_blocking=False):
        self.ptr, self.queue, self.has_waited = len(self.all), [], False
        self.all[self.ptr] = self

    def record(self):
        return self, len(self.queue)

    def wait_event(self, event):
        other, length = event
        self.has_waited = True
        for index in range(length):
            work, other.queue[index] = other.queue[index], lambda: None
            work()

    def enqueue(self, work):
        assert self.has_waited, "a collective must wait for the kernels that made its input"
        self.has_waited = False
        self.queue.append(work)


def _at(pointer, count, datatype):
    nbytes = count * np.dtype(TYPES[datatype]).itemsize
    return np.frombuffer((ctypes.c_char * nbytes).from_address(pointer), TYPES[datatype])


class Communicator:
    """Has the signatures of cupy.cuda.nccl.NcclCommunicator."""

    def __init__(self, ndev, commId, rank):
        from mpi4py import MPI

        self.comm = MPI.COMM_WORLD
        assert (ndev, commId, rank) == (self.comm.size, b"id of rank 0", self.comm.rank)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert op == 0
        sent, got = _at(sendbuf, count, datatype), _at(recvbuf, count, datatype)
        Stream.all[stream].enqueue(lambda: self.comm.Allreduce(sent.copy(), got))

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        sent, got = _at(sendbuf, count, datatype), _at(recvbuf, count * self.comm.size, datatype)
        Stream.all[stream].enqueue(lambda: self.comm.Allgather(sent, got))


class Device(contextlib.nullcontext):
    def __init__(self, device_id):
        super().__init__()
        self.pci_bus_id = f"bus {device_id}"


@contextlib.contextmanager
def installed(rank, has_nccl):
    current = Stream()
    cupy = SimpleNamespace(
        cuda=SimpleNamespace(Device=Device, Stream=Stream, get_current_stream=lambda: current),
        empty=lambda shape, dtype: np.full(shape, np.nan, dtype).view(DeviceArray),
    )
    library = SimpleNamespace(
        NcclCommunicator=Communicator,
        get_unique_id=lambda: f"id of rank {rank}".encode(),
        NCCL_SUM=0,
        NCCL_FLOAT32=7,
        NCCL_FLOAT64=8,
    )
    register_backend(BACKEND)
    with (
        mock.patch.object(gpu_device, "open_gpu", lambda device_id: Memory()),
        mock.patch.object(nccl, "_libraries", lambda: (cupy, library) if has_nccl else None),
    ):
        yield
    open_device.cache_clear()
