"""A stand-in for CuPy's NCCL binding, on the simulated GPUs of tests/gpu.

It drives our side of both GPU paths, and proves nothing about NCCL or a real device.
"""

import contextlib
import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from gpu_links.cudnn import library
from hetu_bn.dist import nccl

sys.path.append(str(Path(__file__).parents[1] / "gpu"))

import cuda_on_cpu  # noqa: E402
import fake_cudnn  # noqa: E402
import fake_cupy  # noqa: E402

TYPES = {7: np.float32, 8: np.float64}  # as in nccl.h
why_unusable = cuda_on_cpu.why_unusable
_cudnn = fake_cudnn.Library()


class SideStream:
    """Its work is done only when the main stream waits for it, so a missing wait shows."""

    all = []

    def __init__(self, non_blocking):
        self.ptr, self.queue, self.has_waited = len(self.all), [], False
        self.all.append(self)

    def wait_event(self, event):
        self.has_waited = True

    def enqueue(self, work):
        assert self.has_waited, "a collective must wait for the kernels that made its input"
        self.has_waited = False
        self.queue.append(work)

    def record(self):
        event, self.queue = self.queue, []
        return event


def _wait_event(stream, event):
    for work in event:
        work()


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
        SideStream.all[stream].enqueue(lambda: self.comm.Allreduce(sent.copy(), got))

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        sent, got = _at(sendbuf, count, datatype), _at(recvbuf, count * self.comm.size, datatype)
        SideStream.all[stream].enqueue(lambda: self.comm.Allgather(sent, got))


@contextlib.contextmanager
def installed(rank, ranks, has_nccl):
    binding = SimpleNamespace(
        available=has_nccl,
        get_version=lambda: 22800,
        get_unique_id=lambda: f"id of rank {rank}".encode(),
        NcclCommunicator=Communicator,
        NCCL_SUM=0,
        NCCL_FLOAT32=7,
        NCCL_FLOAT64=8,
    )
    sys.modules.update(fake_cupy.MODULES, **{"cupy.cuda.nccl": binding})
    fake_cupy.state.count = ranks
    nccl._libraries.cache_clear()
    bus = property(lambda device: f"bus {device.id}")
    with (
        mock.patch.object(library, "_open", lambda: _cudnn),
        mock.patch.object(fake_cupy.cuda, "Stream", SideStream),
        mock.patch.object(fake_cupy.Stream, "wait_event", _wait_event, create=True),
        mock.patch.object(fake_cupy.Device, "pci_bus_id", bus, create=True),
    ):
        yield
    assert not fake_cupy.state.overruns
