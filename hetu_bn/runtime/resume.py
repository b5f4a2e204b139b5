"""Saves an executor's state as a checkpoint, and restores it from one."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hetu_bn.backends.mpi import World
from hetu_bn.checkpoint.file import read_file, write_file
from hetu_bn.devices import Call
from hetu_bn.dtypes import FLOATS, Array
from hetu_bn.errors import StateError
from hetu_bn.files import PathLike
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ops.optimizer import OptimizerOp
from hetu_bn.runtime.migration import migrated
from hetu_bn.runtime.store import Store, is_optional

_MODEL_KINDS = ("weight", "statistic")
_BY_RANK = "/by_rank"


class State(NamedTuple):
    """The parts of an executor that change as it runs."""

    store: Store
    variables: Collection[VariableOp]
    nodes: Sequence[Op]  # among them, those that hold the optimizers
    positions: dict[str, int]  # batches that each name has taken
    world: World | None  # in a data-parallel job


def save(state: State, file_path: PathLike, file_name: str) -> None:
    """Does the work of `Executor.save`."""
    sums = _gradient_sums_of_all_ranks(state)
    if state.world is not None and state.world.rank:
        return
    variables, arrays = _variables(state), state.store.read(state.variables)
    for name, by_rank in sums.items():
        # Another number of ranks goes on from the mean, which gives the same update.
        arrays.update({name: np.asarray(by_rank.mean(0)), name + _BY_RANK: by_rank})
    record = {
        "variables": [[name, variable.kind] for name, variable in variables.items()],
        "optimizers": [_describe(optimizer) for optimizer in _optimizers(state)],
        "seed": state.store.seed,
        "positions": state.positions,
    }
    if optional := [name for name, variable in variables.items() if is_optional(variable)]:
        record["optional"] = optional
    write_file(Path(file_path, file_name).expanduser(), arrays, record)


def _gradient_sums_of_all_ranks(state: State) -> dict[str, Array]:
    """Part way through an accumulation, each rank holds gradients that no other one has seen."""
    store, world = state.store, state.world
    if world is None or world.size == 1:
        return {}
    variables = _variables(state).values()
    sums = [v for v in variables if v.terms is not None and store.to_host(v.terms).any()]
    if sums:
        world.agree(["save a checkpoint part way through an accumulation, which takes all ranks"])
    return {store.names[v]: world.gather(store.to_host(v)) for v in sums}


def load(state: State, file_path: PathLike, file_name: str) -> None:
    """Does the work of `Executor.load`."""
    path = Path(file_path, file_name).expanduser()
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


def _restore(state: State, arrays: Mapping[str, Array], record: Mapping[str, Any]) -> None:
    store, optimizers = state.store, _optimizers(state)
    here = _variables(state)
    saved = migrated(dict(record["variables"]), here.values(), store.names)
    arrays = migrated(arrays, here.values(), store.names)
    # Dropout's keys and optional variables count only where both sides have them.
    spare = {name for name, kind in saved.items() if kind == "random"}
    spare.update(record.get("optional", ()))
    spare.update(name for name, each in here.items() if each.kind == "random" or is_optional(each))
    reset = {name: each for name, each in here.items() if is_optional(each) and name not in saved}
    here = {name: each for name, each in here.items() if name not in spare or name in saved}
    saved = {name: kind for name, kind in saved.items() if name not in spare or name in here}
    problems: list[str] = []
    also: list[Call] = []
    if bool(optimizers) == bool(record["optimizers"]):
        positions = {k: v for k, v in record["positions"].items() if k in state.positions}
        also += [
            functools.partial(setattr, store, "seed", record["seed"]),
            functools.partial(state.positions.update, positions),
        ]
        try:
            also += _rates(optimizers, record["optimizers"])
        except StateError as error:
            problems.append(str(error))
    else:
        # Between training and inference only the model carries over: the run is another one.
        here = {name: variable for name, variable in here.items() if variable.kind in _MODEL_KINDS}
        saved = {name: kind for name, kind in saved.items() if kind in _MODEL_KINDS}
        if not optimizers:
            # What only the loss read may be left out, unless that renumbers a repeated name.
            stems = set(map(_stem, here))
            saved = {name: kind for name, kind in saved.items() if _stem(name) in stems}

    problems += [f"{name!r} is missing" for name in here if name not in saved]
    problems += [f"{name!r} is no variable here" for name in saved if name not in here]
    problems = problems or _swapped(here, saved)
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


def _variables(state: State) -> dict[str, VariableOp]:
    """By name, in the order in which they were defined."""
    ordered = sorted(state.variables, key=lambda variable: variable.id)
    return {state.store.names[variable]: variable for variable in ordered}


def _stem(name: str) -> str:
    return re.sub(r":\d+(?=/|$)", "", name)


def _swapped(here: Iterable[str], saved: Iterable[str]) -> list[str]:
    """Repeated names are numbered as the fetched nodes lead to them, which other fetches change."""

    def by_stem(names: Iterable[str]) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for name in names:
            groups[_stem(name)].append(name)
        return groups

    theirs = by_stem(saved)
    return [
        f"the variables named {stem!r} come in another order than when they were saved; "
        "fetch the same nodes first, or give them distinct names"
        for stem, names in by_stem(here).items()
        if names != theirs[stem] and "/" not in stem
    ]


def _optimizers(state: State) -> list[Any]:
    nodes = (node for node in state.nodes if isinstance(node, OptimizerOp))
    return list(dict.fromkeys(each for node in nodes for each in node.optimizers))


def _describe(optimizer: Any) -> dict[str, Any]:
    rate: Any = optimizer.learning_rate
    if hasattr(rate, "get"):
        state = rate.state_dict() if hasattr(rate, "state_dict") else None
        return {"rule": optimizer._rule.kind, "scheduler": type(rate).__name__, "state": state}
    state = {"first": optimizer._first_rate, "latest": optimizer.get_learning_rate()}
    return {"rule": optimizer._rule.kind, "scheduler": None, "state": state}


def _rates(optimizers: Sequence[Any], saved: Sequence[Mapping[str, Any]]) -> list[Call]:
    """The calls that put each learning rate back. StateError if one of them would not work."""
    expected, found = (
        [f"{entry['rule']} with {entry['scheduler'] or 'no scheduler'}" for entry in entries]
        for entries in (map(_describe, optimizers), saved)
    )
    if expected != found:
        raise StateError(f"expected the optimizers {expected}, got {found}")
    calls: list[Call] = []
    for optimizer, entry in zip(optimizers, saved, strict=True):
        rate: Any = optimizer.learning_rate
        state = entry["state"]
        if entry["scheduler"] is None:
            # A script that now starts from another rate means to use that one.
            if state["first"] == optimizer._first_rate:
                calls.append(
                    functools.partial(setattr, optimizer, "learning_rate", state["latest"])
                )
        elif state is not None and hasattr(rate, "load_state_dict"):
            copy.deepcopy(rate).load_state_dict(state)
            calls.append(functools.partial(rate.load_state_dict, state))
    return calls
