"""An executor's part in a data-parallel job."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from hetu_bn.backends import registry
from hetu_bn.backends.steps import Options
from hetu_bn.backends.threads import usable_threads
from hetu_bn.core.devices import open_device
from hetu_bn.dist import collectives, mpi, nccl
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ndarray import accept
from hetu_bn.ops.base.writes import EffectOp
from hetu_bn.runtime.graph_text import graph_text
from hetu_bn.runtime.store import VariableStore

mpi.guard_start_up()


class Replica:
    """Keeps one store's variables the same as on the other ranks. Hold the store's lock."""

    def __init__(self, store: VariableStore) -> None:
        self.world = mpi.world()
        self._store = store
        self._shared: set[VariableOp] = set()
        self._nccl = False
        if self.world.size > 1:
            self.world.agree(["make an executor"])
            store.seed = self.world.broadcast_object(store.seed)
            self._nccl = nccl.connect(store.device)
        if self._nccl:
            registry.register_backend(collectives.NCCL)

    def options(self, options: Options, threads_given: bool) -> Options:
        """The planner's options for this rank. Ranks that share cores divide the threads."""
        threads = options.threads
        if not threads_given and "OMP_NUM_THREADS" not in os.environ:
            threads = max(usable_threads(None) // self.world.sharing_cores, 1)
        uses_nccl = self._nccl and options.device == self._store.device
        return dataclasses.replace(
            options,
            rank=self.world.rank,
            ranks=self.world.size,
            threads=threads,
            backends=(*options.backends, collectives.NCCL.name) if uses_nccl else options.backends,
        )

    def synchronize(self, order: Sequence[Op], groups: Mapping[str, Iterable[Op]]) -> None:
        """Checks that all ranks built this graph, and broadcasts rank 0's new variables."""
        if self.world.size == 1:
            return
        self.world.agree(graph_text(order, groups))
        # By id, which the comparison has shown to give one order on all ranks.
        for variable in sorted(self._unshared(order), key=lambda node: node.id):
            device, array = self._store.device_of(variable), self._store.arrays.get(variable)
            first = self.world.broadcast_object(None if array is None else array.shape)
            if first is not None:  # else a feed will tell its size, and it starts from a constant
                array = self._store.array(variable, first)
                values = open_device(device).to_host(array)
                self.world.broadcast(values)
                open_device(device).copier(array, accept(values, device, variable.dtype))()
            self._shared.add(variable)
        self._store.version += 1

    def synchronize_if_training(self, order: Sequence[Op]) -> None:
        """`synchronize` for nodes that come later. Without an optimizer, a rank may run alone."""
        if self._unshared(order) and any(
            isinstance(node, EffectOp) and node.optimizers for node in order
        ):
            self.synchronize(order, {})

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Lets rank 0 finish saving first, and makes sure that all ranks found the same file."""
        self.world.agree(["load a checkpoint"], patient=True)
        yield
        weights = (v for v in self._shared if v.kind == "weight")
        digest = hashlib.sha256()
        for _, values in sorted(self._store.read(weights).items()):
            digest.update(values.tobytes())
        self.world.agree([f"go on from loaded weights with checksum {digest.hexdigest()[:12]}"])

    def end_run(self, error: BaseException | None) -> None:
        """Ends the job if the run failed after its first collective: the others would hang."""
        if error is not None and self.world.in_run:
            self.world.abort(error)
        self.world.in_run = False

    def _unshared(self, order: Sequence[Op]) -> list[VariableOp]:
        return [n for n in order if isinstance(n, VariableOp) and n not in self._shared]
