"""Batches for an executor's named runs. A loader holds data; the executor holds the position."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetu_bn.dtypes import Array, as_dtype, as_numbers
from hetu_bn.errors import FeedError, GraphError, GraphTypeError
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Draw, DrawnOp
from hetu_bn.ops.arguments import bad_argument, integer
from hetu_bn.placement import Ctx

__all__ = ["Dataloader", "dataloader_op"]


class Dataloader:
    """`raw_data` is read where it lies, so it may be a memory map; batches are cast to `dtype`."""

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
    ) -> None:
        mapped = raw_data if func is None else func(raw_data)
        try:
            self.raw_data = as_numbers(mapped)
        except ValueError as error:
            raise GraphTypeError(f"Dataloader {name!r}: raw_data: {error}") from None
        if self.raw_data.ndim == 0 or len(self.raw_data) == 0:
            raise bad_argument("raw_data", "an array of one sample or more", self.raw_data)
        self.batch_size = integer("batch_size", batch_size, 1)
        if not isinstance(name, str):
            raise bad_argument("name", "one name (make a loader for each)", name, wrong_type=True)
        if batch_func is not None and not callable(batch_func):
            raise bad_argument("batch_func", "a function or None", batch_func, wrong_type=True)
        self.name = name
        self.batch_func = batch_func
        self.shuffle = bool(shuffle)
        self.drop_last = bool(drop_last)
        self.dtype = as_dtype(dtype)
        self._order: tuple[tuple[int, ...], Array] | None = None

    def batch_count(self, ranks: int = 1) -> int:
        """Data that is smaller than one batch makes one short batch."""
        share = len(self.raw_data) // ranks
        if not share:
            raise FeedError(f"loader {self.name!r} has fewer samples than the {ranks} ranks")
        return max(share // self.batch_size, 1) if self.drop_last else -(-share // self.batch_size)

    def batch(self, run: Draw) -> Array:
        epoch, index = divmod(run.position, self.batch_count(run.ranks))
        share = len(self.raw_data) // run.ranks
        start, stop = index * self.batch_size, min((index + 1) * self.batch_size, share)
        rows: Any = slice(start * run.ranks + run.rank, stop * run.ranks, run.ranks)
        if self.shuffle or run.shuffle:
            rows = self._permutation(run.seed, epoch)[rows]
        if self.batch_func is None:
            return np.asarray(self.raw_data[rows], self.dtype)
        # A copy, so that batch_func may work in place.
        return np.asarray(self.batch_func(np.array(self.raw_data[rows], self.dtype)))

    def _permutation(self, seed: int, epoch: int) -> Array:
        # Nothing of the loader but its name goes in, so that images and labels stay together.
        key = (seed, epoch, *self.name.encode(errors="replace"))
        order = self._order
        if order is None or order[0] != key:
            order = self._order = key, np.random.default_rng(key).permutation(len(self.raw_data))
        return order[1]


class DataloaderOp(DrawnOp):
    takes_batches = True
    dataloaders: dict[str, Dataloader]

    def draw(self, run: Draw) -> Array:
        return self.loader(run).batch(run)

    def batch_count(self, run: Draw) -> int:
        return self.loader(run).batch_count(run.ranks)

    def loader(self, run: Draw) -> Dataloader:
        if run.name not in self.dataloaders:
            problem = f"expected a loader named {run.name!r}, got {list(self.dataloaders)}"
            raise self.error(FeedError, problem)
        return self.dataloaders[run.name]


def in_step(nodes: Sequence[DataloaderOp], run: Draw) -> Draw:
    """The run under which these nodes draw the same samples, so that images keep their labels."""
    loaders = [node.loader(run) for node in nodes]
    sizes = [(len(each.raw_data), each.batch_size, each.batch_count(run.ranks)) for each in loaders]
    for node, size in zip(nodes, sizes, strict=True):
        if size != sizes[0]:
            problem = f"must agree in samples, batch size and batches, got {sizes[0]} and {size}"
            raise node.error(FeedError, f"the loaders of {run.name!r} {problem}")
    return dataclasses.replace(run, shuffle=any(loader.shuffle for loader in loaders))


def dataloader_op(dataloaders: Sequence[Any], ctx: Ctx = None) -> Op:
    """Each entry is a Dataloader or, as in Hetu, a list or dict of the arguments for one."""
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
