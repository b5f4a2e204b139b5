"""Saves an executor's state as a checkpoint, and restores it from one."""

import copy
import functools
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hetu_bn.checkpoint.file import read_file, write_file
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import FLOATS, Array
from hetu_bn.core.errors import GraphTypeError, StateError
from hetu_bn.core.files import PathLike
from hetu_bn.dist.mpi import World
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ndarray import NDArray
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.runtime import matching
from hetu_bn.runtime.dataloader import DataloaderOp
from hetu_bn.runtime.matching import Entry
from hetu_bn.runtime.migration import migrated
from hetu_bn.runtime.store import VariableStore

_MODEL_KINDS = ("weight", "statistic")
_AVERAGES = ("/average", "/average_updates")
_COUNT = "accumulated_gradients"
_BY_RANK = "/by_rank"


class ExecutorState(NamedTuple):
    """The parts of an executor that change as it runs."""

    store: VariableStore
    variables: Collection[VariableOp]
    lists: matching.Lists
    positions: dict[str, int]  # batches that each name has taken
    world: World | None  # in a data-parallel job


def checkpoint_path(path: PathLike | None, file_path: PathLike | None, file_name: Any) -> Path:
    """The file that the arguments of `Executor.save` or `Executor.load` name."""
    if path is not None and file_path is not None:
        raise GraphTypeError("give path or file_path, not both")
    if not isinstance(given := file_path if path is None else path, str | os.PathLike):
        raise bad_argument("path", "a path", given, wrong_type=True)
    if not isinstance(file_name, str | os.PathLike | None):
        raise bad_argument("file_name", "a name (metadata is a keyword)", file_name, True)
    text = os.path.expanduser(given if file_name is None else os.path.join(given, file_name))
    if not os.path.basename(text) or os.path.isdir(text):
        raise IsADirectoryError(f"a checkpoint is one file, and {text!r} names a directory")
    return Path(text)


def save(state: ExecutorState, path: Path, metadata: Any) -> None:
    """Does the work of `Executor.save`."""
    metadata = _for_json(metadata, "metadata")  # first, so that all ranks refuse it
    sums = _gradient_sums_of_all_ranks(state)
    if state.world is not None and state.world.rank:
        return
    variables, arrays = _variables(state), state.store.read(state.variables)
    for name, by_rank in sums.items():
        # Another number of ranks goes on from the mean, which gives the same update.
        arrays.update({name: np.asarray(by_rank.mean(0)), name + _BY_RANK: by_rank})
    record = {
        "variables": [[name, variable.kind] for name, variable in variables.items()],
        "optimizers": [*matching.describe_optimizers(state.lists, state.store.names).values()],
        "seed": state.store.seed,
        "positions": state.positions,
        "epochs": {name: _epoch(state, name) for name, at in state.positions.items() if at},
        "clues": matching.clues(
            {n: v for n, v in variables.items() if v.name != _COUNT}, state.lists
        ),
    }
    if optional := [name for name, variable in variables.items() if variable.optional]:
        record["optional"] = optional
    if metadata is not None:
        record["metadata"] = metadata
    write_file(path, arrays, record)


def _for_json(value: Any, where: str) -> Any:
    """The value in plain types. JSON itself would turn the key 0 into "0" without a word."""
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise bad_argument(f"the keys of {where}", "strings, as in JSON", odd[0], True)
        return {key: _for_json(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item, f"{where}[{i}]") for i, item in enumerate(value)]
    if isinstance(value, NDArray | np.ndarray | np.generic) and np.size(value) == 1:
        value = value.item()
    if not isinstance(value, str | int | float | None):
        kinds = "a number, a string, a list, a dict or None"
        raise GraphTypeError(f"{where} must fit in JSON as {kinds}, got {type(value).__name__}")
    return value


def _gradient_sums_of_all_ranks(state: ExecutorState) -> dict[str, Array]:
    """Part way through an accumulation, each rank holds gradients that no other one has seen."""
    store, world = state.store, state.world
    if world is None or world.size == 1:
        return {}
    variables = _variables(state).values()
    sums = [v for v in variables if v.terms is not None and store.to_host(v.terms).any()]
    if sums:
        world.agree(["save a checkpoint part way through an accumulation, which takes all ranks"])
    return {store.names[v]: world.gather(store.to_host(v)) for v in sums}


def load(state: ExecutorState, path: Path) -> Any:
    """Does the work of `Executor.load`."""
    state.store.require_writable(state.variables)
    arrays, record = read_file(path)
    if (world := state.world) is not None:
        for name, variable in _variables(state).items():
            if variable.terms is not None and len(arrays.get(name + _BY_RANK, ())) == world.size:
                arrays[name] = arrays[name + _BY_RANK][world.rank]
    try:
        _restore(state, arrays, record)
    except StateError as error:
        raise StateError(
            f"{path} does not match this executor, so {error}\n"
            "To take what does match, use load_dict(ht.checkpoint.read(path), strict=False)."
        ) from None
    return record.get("metadata")


def _restore(state: ExecutorState, arrays: Mapping[str, Array], record: Mapping[str, Any]) -> None:
    store, here = state.store, _variables(state)
    saved = migrated(dict(record["variables"]), here.values(), store.names)
    arrays = migrated(arrays, here.values(), store.names)
    # In the saved order of the lists, which is all that tells an older file's optimizers apart.
    lists = {n: state.lists[n] for n in (*record["positions"], *state.lists) if n in state.lists}
    optimizers = matching.describe_optimizers(lists, store.names)
    resumes = bool(optimizers) == bool(record["optimizers"])
    problems: list[str] = []
    if resumes:
        saved, arrays, problems = _with_counters_by_their_sums(state, saved, arrays)
    # Dropout's keys and optional variables count only where both sides have them.
    spare = {name for name, kind in saved.items() if kind == "random"}
    spare.update(record.get("optional", ()))
    spare.update(name for name, each in here.items() if each.kind == "random" or each.optional)
    reset = {name: each for name, each in here.items() if each.optional and name not in saved}
    here = {name: each for name, each in here.items() if name not in spare or name in saved}
    saved = {name: kind for name, kind in saved.items() if name not in spare or name in here}
    also: list[Call] = []
    if resumes:
        positions = {n: _position(state, n, record) for n in record["positions"] if n in lists}
        also += [
            functools.partial(setattr, store, "seed", record["seed"]),
            functools.partial(state.positions.update, positions),
        ]
        try:
            also += _settings(matching.match_optimizers(optimizers, record["optimizers"]))
        except StateError as error:
            problems.append(str(error))
    else:
        # Between training and inference the run is another one. The model carries over, and so do
        # its moving averages if both sides have some.
        kinds = {name: variable.kind for name, variable in here.items()}
        averages = _averages(kinds), _averages(saved)
        kept = {name for side in averages for name in side if all(averages)}
        here = {n: v for n, v in here.items() if v.kind in _MODEL_KINDS or n in kept}
        saved = {n: kind for n, kind in saved.items() if kind in _MODEL_KINDS or n in kept}
        if not optimizers:
            # What only the loss read may be left out, unless that renumbers a repeated name.
            stems = set(map(_stem, here))
            saved = {name: kind for name, kind in saved.items() if _stem(name) in stems}

    problems += [f"{name!r} is missing" for name in here if name not in saved]
    problems += [f"{name!r} is no variable here" for name in saved if name not in here]
    problems = problems or matching.swapped(here, lists, saved, record.get("clues", {}))
    values = {}
    here.update(reset)
    for name, variable in here.items():
        if name in arrays:
            values[name] = arrays[name]
            types = {variable.dtype, arrays[name].dtype}
            if len(types) > 1 and not all(dtype in FLOATS for dtype in types):
                problems.append(f"{name!r}: expected {variable.dtype}, got {arrays[name].dtype}")
        elif (name in saved or name in reset) and variable in store.arrays:
            # Optional, or saved before a run had told its size and changed its first value.
            shape = store.arrays[variable].shape
            values[name] = np.broadcast_to(store.first_value(variable, shape), shape)
    store.write(here.values(), values, strict=False, problems=problems, also=also)


def _variables(state: ExecutorState) -> dict[str, VariableOp]:
    """By name, in the order in which they were defined."""
    ordered = sorted(state.variables, key=lambda variable: variable.id)
    return {state.store.names[variable]: variable for variable in ordered}


def _stem(name: str) -> str:
    return re.sub(r":\d+(?=/|$)", "", name)


def _averages(kinds: Mapping[str, str]) -> list[str]:
    return [n for n, kind in kinds.items() if kind == "slot" and _stem(n).endswith(_AVERAGES)]


def _with_counters_by_their_sums(
    state: ExecutorState, saved: Mapping[str, str], arrays: Mapping[str, Array]
) -> tuple[dict[str, str], dict[str, Array], list[str]]:
    """Gives each count of accumulated gradients the value that was saved with its own sums.

    All counts have one name, and any optimizer may have gained or lost its count since the save.
    """
    counts: dict[str, float] = {}  # by sum
    others, count = dict[str, str](), 0.0
    for name, kind in saved.items():  # a count is defined just before its sums
        if kind == "slot" and _stem(name) == _COUNT:
            count = arrays[name].item()
            continue
        others[name] = kind
        if kind == "slot" and _stem(name).endswith("/gradient_sum"):
            counts[name] = count
    found: dict[str, set[float]] = {}
    for name, variable in _variables(state).items():
        if variable.terms is not None:
            found.setdefault(state.store.names[variable.terms], set()).add(counts.get(name, 0.0))
    ours = [name for name in _variables(state) if name in found]
    problem = "was saved part way through an accumulation over other variables"
    return (
        {**others, **dict.fromkeys(ours, "slot")},
        {**arrays, **{name: np.array([max(found[name])]) for name in ours}},
        [f"{name!r} {problem}" for name in ours if len(found[name]) > 1],
    )


def _epoch(state: ExecutorState, name: str) -> list[int] | None:
    """How many batches an epoch of this name has, and how many samples all ranks take in each."""
    ranks = 1 if state.world is None else state.world.size
    for node in topo_sort(state.lists[name]):
        if isinstance(node, DataloaderOp) and (loader := node.dataloaders.get(name)):
            return [loader.batch_count(ranks), loader.batch_size * ranks]
    return None


def _position(state: ExecutorState, name: str, record: Mapping[str, Any]) -> int:
    """The batch that holds the first sample that the saved run had yet to take."""
    position: int = record["positions"][name]
    if not (then := record.get("epochs", {}).get(name)) or not (now := _epoch(state, name)):
        return position
    epoch, index = divmod(position, then[0])
    return int(epoch * now[0] + min(index * then[1] // now[1], now[0]))


def _settings(saved: Mapping[Any, Entry]) -> list[Call]:
    """The calls that put each optimizer's settings back. StateError if one would not work."""
    calls: list[Call] = []
    schedules: dict[int, Any] = {}
    for optimizer, entry in saved.items():
        rate, state = optimizer.learning_rate, entry["state"]
        first, latest = dict(entry.get("first", {})), dict(entry.get("latest", {}))
        if entry["scheduler"] is None:
            first["learning_rate"], latest["learning_rate"] = state["first"], state["latest"]
        elif state is not None and hasattr(rate, "load_state_dict"):
            if schedules.setdefault(id(rate), state) != state:
                raise StateError("optimizers share a scheduler here, and did not when saved")
            copy.deepcopy(rate).load_state_dict(state)
            calls.append(functools.partial(rate.load_state_dict, state))
        # A script that now starts from another value means to use that one.
        kept = {
            key: value for key, value in latest.items() if first[key] == optimizer._first.get(key)
        }
        calls.append(functools.partial(vars(optimizer).update, kept))
    return calls
