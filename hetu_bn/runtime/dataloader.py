"""Batches for an executor's named runs. A loader holds data; the executor holds the position."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hetu_bn.core.casting import as_samples, cast_exactly
from hetu_bn.core.dtypes import Array, DType, as_dtype, as_numbers
from hetu_bn.core.errors import FeedError, GraphError, GraphTypeError
from hetu_bn.core.placement import Ctx
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Draw, DrawnOp
from hetu_bn.ops.base.arguments import bad_argument, integer

__all__ = ["Dataloader", "dataloader_op"]

# These mark arrays, tensors and data frames in memory. A data frame's `[i]` is not its sample i.
_IN_MEMORY = "__array_interface__", "__dlpack__", "to_numpy"
_SEVERAL = "; for inputs and labels, make every sample a tuple"
_Member = tuple[Any, DType, str]  # a value, the type that it must get, and what errors call it


def _is_lazy(data: Any) -> bool:
    """Whether it is read sample by sample, and not made into one array."""
    kind = type(data)
    if kind in (list, tuple) and data and isinstance(data[0], tuple):
        # Tuples of plain numbers are the rows of a table.
        return not all(isinstance(member, numbers.Number | np.bool_) for member in data[0])
    if kind in (list, tuple, range, memoryview) or isinstance(data, str | bytes):
        return False
    indexable = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    return indexable and not any(hasattr(kind, name) for name in _IN_MEMORY)


class Dataloader:
    """Cuts data into batches for `dataloader_op`, and starts again at its end.

    A sample is an array, or a tuple of arrays and numbers such as `(image, label)`. Then a batch
    is a tuple too, which `augment` and `batch_func` get and return. To learn its types, the
    constructor reads the first sample, and gives those functions the first batch as a trial.

    Args:
        raw_data: The samples: an array, a memory map, or any object with `len` and `[i]`, such as
            an `ImageFolder` or a PyTorch `Dataset`. It is read a batch at a time, and the samples
            of a batch must have one shape. A data frame, or a list of rows of plain numbers,
            becomes one array.
        batch_size: Samples per batch and rank. Less data than that makes one short batch.
        name: The name, in the executor's dict, of the runs that this loader serves.
        func: Maps the whole of `raw_data`, once.
        batch_func: Maps each batch. It gets a copy of type `dtype`, and may work in place.
        shuffle: Use a new order of samples in each epoch. If one loader of a run does, all do.
        drop_last: False keeps the short batch at the end of an epoch.
        dtype: The type of a batch, to which the samples and what the functions return are cast.
            Floats may round. Any other value that the cast would change raises `FeedError`.
            The integer and bool members of a tuple keep their own types.
        augment: `augment(batch, rng)` maps each batch, before `batch_func`. `rng` is a NumPy
            `Generator` that depends only on the executor's seed, the name, the rank and the
            batch's number. So a checkpoint resumes it, and the loaders of a run draw alike.
        prefetch: How many batches a background thread prepares ahead of the runs.

    Example:
        >>> x = ht.dataloader_op([ht.Dataloader(range(5), 2, drop_last=False)])
        >>> executor = ht.Executor([x])
        >>> [executor.run()[0].asnumpy().tolist() for _ in range(4)]
        [[0.0, 1.0], [2.0, 3.0], [4.0], [0.0, 1.0]]
        >>> x, y = ht.dataloader_op([ht.Dataloader([([0.5, 1.5], 7), ([2.5, 3.5], 9)], 2)])
        >>> [batch.asnumpy().tolist() for batch in ht.Executor([x, y]).run()]
        [[[0.5, 1.5], [2.5, 3.5]], [7, 9]]
    """

    def __init__(
        self,
        raw_data: Any,
        batch_size: int,
        name: str = "default",
        func: Callable[[Any], Any] | None = None,
        batch_func: Callable[[Any], Any] | None = None,
        shuffle: bool = False,
        drop_last: bool = True,
        dtype: Any = np.float32,
        *,
        augment: Callable[[Any, np.random.Generator], Any] | None = None,
        prefetch: int = 0,
    ) -> None:
        self.dtype = as_dtype(dtype)
        mapped = raw_data if func is None else func(raw_data)
        try:
            self.raw_data: Any = mapped if _is_lazy(mapped) else as_samples(mapped, self.dtype)
            empty = getattr(self.raw_data, "shape", None) == () or len(self.raw_data) == 0
        except (TypeError, ValueError) as error:
            zips = isinstance(mapped, tuple | zip)
            hint = "; for inputs and labels, give list(zip(inputs, labels))" if zips else ""
            raise GraphTypeError(f"Dataloader {name!r}: raw_data: {error}{hint}") from None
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
        self._has_tuples = False
        # For each member, its type as it is read, and as it is served.
        self._read_types = self._types = tuple[DType, ...]([self.dtype])
        if not isinstance(self.raw_data, np.ndarray) and isinstance(first := self._item(0), tuple):
            self._has_tuples = True
            self._read_types = self._types = self._types_of(first, "raw_data[0]")
            if self._result:
                self._types = self._types_of(self._mapped(Draw(name, 0, 0)), self._result)

    def batch_count(self, ranks: int = 1) -> int:
        """The number of batches that each of this many ranks takes in an epoch."""
        share = len(self.raw_data) // ranks
        if not share:
            raise FeedError(f"loader {self.name!r} has fewer samples than the {ranks} ranks")
        return max(share // self.batch_size, 1) if self.drop_last else -(-share // self.batch_size)

    def _batch(self, run: Draw) -> tuple[Array, ...]:
        """The batch for one run of an executor: an array for each member of a sample."""
        batch = self._mapped(run)
        if not self._result:
            return batch if self._has_tuples else (batch,)
        arrays = []
        for member, dtype, what in self._members(batch, self._types, self._result):
            with self._reporting(what):
                array = as_numbers(member)
            # A copy, since a function may use one buffer for all of its results.
            arrays.append(self._cast(array, dtype, what, copy=True))
        return tuple(arrays)

    @property
    def _result(self) -> str:
        """What errors call the result of the functions. Empty if there is no function."""
        if self.batch_func is not None:
            return "the result of batch_func"
        return "" if self.augment is None else "the result of augment"

    def _mapped(self, run: Draw) -> Any:
        epoch, index = divmod(run.position, self.batch_count(run.ranks))
        share = len(self.raw_data) // run.ranks
        start, stop = index * self.batch_size, min((index + 1) * self.batch_size, share)
        rows: Any = slice(start * run.ranks + run.rank, stop * run.ranks, run.ranks)
        if self.shuffle or run.shuffle:
            rows = self._permutation(run.seed, epoch)[rows]
        batch: Any
        if isinstance(self.raw_data, np.ndarray):
            batch = self._cast(self.raw_data[rows], self.dtype, "raw_data", bool(self._result))
        else:
            whole = range(len(self.raw_data))
            members = self._read(whole[rows] if isinstance(rows, slice) else rows.tolist())
            batch = members if self._has_tuples else members[0]
        if self.augment is not None:
            key = run.position, run.rank, *self.name.encode(errors="replace")
            rng = np.random.default_rng(np.random.SeedSequence(run.seed, spawn_key=key))
            batch = self.augment(batch, rng)
            if self._has_tuples:
                batch = tuple(map(np.asarray, self._as_tuple(batch, "the result of augment")))
            else:
                batch = np.asarray(batch)
        return batch if self.batch_func is None else self.batch_func(batch)

    def _item(self, index: int) -> Any:
        try:
            return self.raw_data[index]
        except Exception as error:
            error.add_note(f"while loader {self.name!r} read raw_data[{index}]")
            raise

    def _read(self, indices: Sequence[int]) -> tuple[Array, ...]:
        columns: list[list[Array]] = [[] for _ in self._read_types]
        for index in indices:
            members = self._members(self._item(index), self._read_types, f"raw_data[{index}]")
            for column, (member, dtype, what) in zip(columns, members, strict=True):
                several = isinstance(member, dict | list | tuple) and not self._has_tuples
                with self._reporting(what, _SEVERAL if several else ""):
                    array = as_samples(member, dtype)
                if column and array.shape != column[0].shape:
                    expected = f"shape {column[0].shape} as at [{indices[0]}]"
                    raise self._error(what, f"expected {expected}, got {array.shape}")
                # A copy, since a data set may use one buffer for all of its samples.
                column.append(self._cast(array, dtype, what, copy=True))
        return tuple(np.stack(column) for column in columns)

    def _members(self, value: Any, types: Sequence[DType], what: str) -> list[_Member]:
        if not self._has_tuples:
            return [(value, types[0], what)]
        if len(members := self._as_tuple(value, what)) != len(types):
            raise self._error(what, f"expected {len(types)} members, got {len(members)}")
        return [(members[i], dtype, f"member {i} of {what}") for i, dtype in enumerate(types)]

    def _as_tuple(self, value: Any, what: str) -> tuple[Any, ...]:
        if not isinstance(value, tuple | list) or not value:
            found = "an empty one" if isinstance(value, tuple | list) else type(value).__name__
            raise self._error(what, f"expected a tuple, got {found}")
        return tuple(value)

    def _types_of(self, value: Any, what: str) -> tuple[DType, ...]:
        types = []
        for i, member in enumerate(self._as_tuple(value, what)):
            with self._reporting(f"member {i} of {what}"):
                dtype = as_samples(member, self.dtype).dtype
            types.append(np.dtype(dtype.name) if dtype.kind in "iub" else self.dtype)
        return tuple(types)

    def _cast(self, array: Array, dtype: DType, what: str, copy: bool) -> Array:
        hint = "; give the loader another dtype, or convert the values yourself"
        if self._has_tuples and dtype != self.dtype:
            hint = f"; this member was {dtype} at first, so give it one type throughout"
        with self._reporting(what, hint):
            return cast_exactly(np.asarray(array), dtype, copy)

    @contextmanager
    def _reporting(self, what: str, hint: str = "") -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self._error(what, f"{error}{hint}") from None

    def _error(self, what: str, problem: str) -> FeedError:
        return FeedError(f"loader {self.name!r}: {what}: {problem}")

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
    member: int = 0  # its place in a tuple

    def draw(self, run: Draw) -> Array:
        """The batch for this run."""
        return self.loader(run)._batch(run)[self.member]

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
    run = run._replace(shuffle=any(loader.shuffle for loader in loaders))
    batches: dict[Dataloader, tuple[Array, ...]] = {}
    arrays: dict[Op, Array] = {}
    for node, loader in zip(nodes, loaders, strict=True):
        if loader not in batches or not loader._has_tuples:  # a tuple's nodes share one reading
            batches[loader] = loader._batch(run)
        arrays[node] = batches[loader][node.member]
    return arrays


def dataloader_op(dataloaders: Sequence[Any], ctx: Ctx = None) -> Any:
    """A node whose value is the next batch in each run. `feed_dict` can give it another value.

    If the samples are tuples, this returns a tuple with a node for each member.

    Args:
        dataloaders: A `Dataloader` for each name under which the node is run, all of one type.
            As in Hetu, an entry may also be a list or dict of the arguments for one.
        ctx: The device that receives the batches.
    """
    entries = [dataloaders] if isinstance(dataloaders, Dataloader) else list(dataloaders)
    loaders = [_as_loader(entry) for entry in entries]
    by_name = {loader.name: loader for loader in loaders}
    forms = {(loader._has_tuples, loader._types) for loader in loaders}
    if len(by_name) != len(loaders) or len(forms) != 1:
        found = ", ".join(f"{loader.name!r} of {_form(loader)}" for loader in loaders) or "none"
        raise GraphError(
            f"dataloader_op needs loaders with distinct names and the same types, got {found}"
        )
    ((has_tuples, types),) = forms
    nodes = tuple(
        DataloaderOp(dataloaders=by_name, member=member, element_type=dtype, ctx=ctx)
        for member, dtype in enumerate(types)
    )
    return nodes if has_tuples else nodes[0]


def _form(loader: Dataloader) -> str:
    types = ", ".join(map(str, loader._types))
    return f"({types})" if loader._has_tuples else types


def _as_loader(entry: Any) -> Dataloader:
    if isinstance(entry, Dataloader):
        return entry
    if isinstance(entry, dict):
        return Dataloader(**entry)
    if isinstance(entry, list | tuple):
        return Dataloader(*entry)
    raise GraphTypeError(f"dataloader_op needs Dataloader objects, got {type(entry).__name__}")
