"""Batches for an executor's named runs. A loader holds data; the executor holds the position."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetu_bn.core.casting import as_samples, cast_exactly
from hetu_bn.core.dtypes import Array, as_dtype, as_numbers
from hetu_bn.core.errors import FeedError, GraphError, GraphTypeError
from hetu_bn.core.placement import Ctx
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Draw, DrawnOp
from hetu_bn.ops.base.arguments import bad_argument, integer

__all__ = ["Dataloader", "dataloader_op"]

# These mark arrays, tensors and data frames in memory. A data frame's `[i]` is not its sample i.
_IN_MEMORY = "__array_interface__", "__dlpack__", "to_numpy"


def _is_lazy(data: object) -> bool:
    kind = type(data)
    if kind in (list, tuple, range, memoryview) or isinstance(data, str | bytes):
        return False
    indexable = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    return indexable and not any(hasattr(kind, name) for name in _IN_MEMORY)


class Dataloader:
    """Cuts data into batches for `dataloader_op`, and starts again at its end.

    Args:
        raw_data: The samples: an array, a memory map, or any object with `len` and `[i]` whose
            samples are arrays of one shape. It is read a batch at a time.
        batch_size: Samples per batch and rank. Less data than that makes one short batch.
        name: The name, in the executor's dict, of the runs that this loader serves.
        func: Maps the whole of `raw_data`, once.
        batch_func: Maps each batch. It gets a copy of type `dtype`, and may work in place.
        shuffle: Use a new order of samples in each epoch. If one loader of a run does, all do.
        drop_last: False keeps the short batch at the end of an epoch.
        dtype: The type of a batch, to which the samples and what the functions return are cast.
            Floats may round. Any other value that the cast would change raises `FeedError`.
        augment: `augment(batch, rng)` maps each batch, before `batch_func`. `rng` is a NumPy
            `Generator` that depends only on the executor's seed, the name, the rank and the
            batch's number. So a checkpoint resumes it, and the loaders of a run draw alike.
        prefetch: How many batches a background thread prepares ahead of the runs.

    Example:
        >>> x = ht.dataloader_op([ht.Dataloader(range(5), 2, drop_last=False)])
        >>> executor = ht.Executor([x])
        >>> [executor.run()[0].asnumpy().tolist() for _ in range(4)]
        [[0.0, 1.0], [2.0, 3.0], [4.0], [0.0, 1.0]]
    """

    def __init__(
        self,
        raw_data: Any,
        batch_size: int,
        name: str = "default",
        func: Callable[[Any], Any] | None = None,
        batch_func: Callable[[Array], Any] | None = None,
        shuffle: bool = False,
        drop_last: bool = True,
        dtype: Any = np.float32,
        *,
        augment: Callable[[Array, np.random.Generator], Any] | None = None,
        prefetch: int = 0,
    ) -> None:
        self.dtype = as_dtype(dtype)
        mapped = raw_data if func is None else func(raw_data)
        try:
            self.raw_data: Any = mapped if _is_lazy(mapped) else as_samples(mapped, self.dtype)
            empty = getattr(self.raw_data, "shape", None) == () or len(self.raw_data) == 0
        except (TypeError, ValueError) as error:
            raise GraphTypeError(f"Dataloader {name!r}: raw_data: {error}") from None
        if empty:
            raise bad_argument("raw_data", "an array of one sample or more", self.raw_data)
        self.batch_size = integer("batch_size", batch_size, 1)
        if not isinstance(name, str):
            raise bad_argument("name", "one name (make a loader for each)", name, wrong_type=True)
        for argument, function in ("batch_func", batch_func), ("augment", augment):
            if function is not None and not callable(function):
                raise bad_argument(argument, "a function or None", function, wrong_type=True)
        self.name = name
        self.batch_func = batch_func
        self.augment = augment
        self.prefetch = integer("prefetch", prefetch, 0)
        self.shuffle = bool(shuffle)
        self.drop_last = bool(drop_last)
        self._order: tuple[tuple[int, ...], Array] | None = None

    def batch_count(self, ranks: int = 1) -> int:
        """The number of batches that each of this many ranks takes in an epoch."""
        share = len(self.raw_data) // ranks
        if not share:
            raise FeedError(f"loader {self.name!r} has fewer samples than the {ranks} ranks")
        return max(share // self.batch_size, 1) if self.drop_last else -(-share // self.batch_size)

    def batch(self, run: Draw) -> Array:
        """The batch for one run of an executor."""
        epoch, index = divmod(run.position, self.batch_count(run.ranks))
        share = len(self.raw_data) // run.ranks
        start, stop = index * self.batch_size, min((index + 1) * self.batch_size, share)
        rows: Any = slice(start * run.ranks + run.rank, stop * run.ranks, run.ranks)
        if self.shuffle or run.shuffle:
            rows = self._permutation(run.seed, epoch)[rows]
        is_mapped = self.augment is not None or self.batch_func is not None
        if isinstance(self.raw_data, np.ndarray):
            batch = self._cast(self.raw_data[rows], "raw_data", copy=is_mapped)
        else:
            whole = range(len(self.raw_data))
            batch = self._read(whole[rows] if isinstance(rows, slice) else rows.tolist())
        if self.augment is not None:
            key = run.position, run.rank, *self.name.encode(errors="replace")
            rng = np.random.default_rng(np.random.SeedSequence(run.seed, spawn_key=key))
            batch = np.asarray(self.augment(batch, rng))
        if self.batch_func is not None:
            batch = self.batch_func(batch)
        last = "augment" if self.batch_func is None else "batch_func"
        # A copy, since a function may use one buffer for all of its results.
        return self._cast(batch, f"the result of {last}", copy=True) if is_mapped else batch

    def _cast(self, values: Any, what: str, copy: bool) -> Array:
        hint = ""
        try:
            array = as_numbers(values)
            hint = "; give the loader another dtype, or convert the values yourself"
            return cast_exactly(array, self.dtype, copy)
        except ValueError as error:
            raise FeedError(f"loader {self.name!r}: {what}: {error}{hint}") from None

    def _read(self, indices: Sequence[int]) -> Array:
        samples: list[Array] = []
        for index in indices:
            try:
                sample = self.raw_data[index]
            except Exception as error:
                error.add_note(f"while loader {self.name!r} read raw_data[{index}]")
                raise
            try:
                # A copy, since a data set may use one buffer for all of its samples.
                samples.append(cast_exactly(as_samples(sample, self.dtype), self.dtype, copy=True))
                if (shape := samples[-1].shape) != (first := samples[0].shape):
                    raise ValueError(f"expected shape {first} as at [{indices[0]}], got {shape}")
            except ValueError as error:
                several = isinstance(sample, tuple | dict)
                hint = "; inputs and labels need a loader each" if several else ""
                raise FeedError(f"loader {self.name!r}: raw_data[{index}]: {error}{hint}") from None
        return np.stack(samples)

    def _permutation(self, seed: int, epoch: int) -> Array:
        # Nothing of the loader but its name goes in, so that images and labels stay together.
        key = (seed, epoch, *self.name.encode(errors="replace"))
        order = self._order
        if order is None or order[0] != key or len(order[1]) != len(self.raw_data):
            order = self._order = key, np.random.default_rng(key).permutation(len(self.raw_data))
        return order[1]


class DataloaderOp(DrawnOp):
    """What `dataloader_op` returns."""

    dataloaders: dict[str, Dataloader]

    def draw(self, run: Draw) -> Array:
        """The batch for this run."""
        return self.loader(run).batch(run)

    def batch_count(self, run: Draw) -> int:
        """The number of batches in an epoch of such runs."""
        return self.loader(run).batch_count(run.ranks)

    def loader(self, run: Draw) -> Dataloader:
        """The loader that has this run's name."""
        if run.name not in self.dataloaders:
            problem = f"expected a loader named {run.name!r}, got {list(self.dataloaders)}"
            raise self.error(FeedError, problem)
        return self.dataloaders[run.name]


def draw_batches(nodes: Sequence[DataloaderOp], run: Draw) -> dict[Op, Array]:
    """Each node's batch for this run. All hold the same samples, so images keep their labels."""
    loaders = [node.loader(run) for node in nodes]
    sizes = [(len(each.raw_data), each.batch_size, each.batch_count(run.ranks)) for each in loaders]
    for node, size in zip(nodes, sizes, strict=True):
        if size != sizes[0]:
            problem = f"must agree in samples, batch size and batches, got {sizes[0]} and {size}"
            raise node.error(FeedError, f"the loaders of {run.name!r} {problem}")
    run = dataclasses.replace(run, shuffle=any(loader.shuffle for loader in loaders))
    return {node: node.draw(run) for node in nodes}


def dataloader_op(dataloaders: Sequence[Any], ctx: Ctx = None) -> Op:
    """A node whose value is the next batch in each run. `feed_dict` can give it another value.

    Args:
        dataloaders: A `Dataloader` for each name under which the node is run, all of one `dtype`.
            As in Hetu, an entry may also be a list or dict of the arguments for one.
        ctx: The device that receives the batches.
    """
    entries = [dataloaders] if isinstance(dataloaders, Dataloader) else list(dataloaders)
    loaders = [_as_loader(entry) for entry in entries]
    by_name = {loader.name: loader for loader in loaders}
    if not loaders or len(by_name) != len(loaders) or len({each.dtype for each in loaders}) != 1:
        found = [(loader.name, str(loader.dtype)) for loader in loaders]
        raise GraphError(
            f"dataloader_op needs loaders with distinct names and one dtype, got {found}"
        )
    return DataloaderOp(dataloaders=by_name, element_type=loaders[0].dtype, ctx=ctx)


def _as_loader(entry: Any) -> Dataloader:
    if isinstance(entry, Dataloader):
        return entry
    if isinstance(entry, dict):
        return Dataloader(**entry)
    if isinstance(entry, list | tuple):
        return Dataloader(*entry)
    raise GraphTypeError(f"dataloader_op needs Dataloader objects, got {type(entry).__name__}")
