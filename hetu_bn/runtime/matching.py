"""Tells which of a checkpoint's variables and optimizers is which, where names alone do not.

Repeated names are numbered, and optimizers listed, as the fetched nodes lead to them. Other fetches
give another order, so a checkpoint also holds clues to each one that do not depend on it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hetu_bn.core.errors import StateError
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ops.base.writes import EffectOp

Lists = Mapping[str, Sequence[Op]]  # an executor's nodes, by name
Entry = Mapping[str, Any]


def _lists_by_node(lists: Lists) -> dict[Op, list[str]]:
    found = defaultdict(list)
    for name in sorted(lists, key=str):
        for node in topo_sort(lists[name]):
            found[node].append(str(name))
    return found


def _namesakes(variables: Mapping[str, VariableOp]) -> list[list[str]]:
    """The groups of stored names that only their numbers tell apart."""
    groups = defaultdict(list)
    for name, variable in variables.items():
        groups[variable.owner, variable.name].append(name)
    return [names for names in groups.values() if len(names) > 1]


def clues(variables: Mapping[str, VariableOp], lists: Lists) -> dict[str, list[str]]:
    """For each variable whose name repeats: the lists that reach it, its scope and its role."""
    reached = _lists_by_node(lists)
    repeated = {name: variables[name] for names in _namesakes(variables) for name in names}
    return {
        name: [",".join(reached[variable]), "/".join(variable.origin.scope), variable.role]
        for name, variable in repeated.items()
    }


def swapped(
    here: Mapping[str, VariableOp], lists: Lists, saved: Iterable[str], theirs: Entry
) -> list[str]:
    """A problem for each repeated name whose variables have changed places.

    `here` and `saved` have the same names, each in the order of definition. `theirs` holds the
    saved `clues`, if the file has any.
    """
    ours, place, problems = clues(here, lists), {name: i for i, name in enumerate(saved)}, []
    for names in _namesakes(here):
        moved = names != sorted(names, key=place.__getitem__)
        if all(name in theirs for name in names):
            now, then = (zip(*map(side.__getitem__, names), strict=True) for side in (ours, theirs))
            # A clue that has merely changed, as with a renamed list, says nothing.
            moved |= any(a != b and sorted(a) == sorted(b) for a, b in zip(now, then, strict=False))
        if moved:
            problems.append(
                f"the variables named {min(names, key=len)!r} come in another order than when they "
                "were saved; define and fetch the nodes as then, or give them distinct names"
            )
    return problems


def describe_optimizers(lists: Lists, names: Mapping[VariableOp, str]) -> dict[Any, Entry]:
    """What a checkpoint holds of each optimizer, in the order in which the lists lead to them."""
    order = topo_sort(node for nodes in lists.values() for node in nodes)
    updates = [node for node in order if isinstance(node, EffectOp)]
    reached, entries = _lists_by_node(lists), dict[Any, dict[str, Any]]()
    for optimizer in (each for node in updates for each in node.optimizers):
        entries[optimizer] = _describe(optimizer)
    defined: dict[Any, int] = {}
    for node in sorted(updates, key=lambda node: node.id):
        for optimizer, variables in zip(node.optimizers, node.groups, strict=True):
            entry = entries[optimizer]
            entry["number"] = defined.setdefault(optimizer, len(defined))
            entry["lists"] = sorted({*entry.get("lists", ()), *reached[node]})
            entry["variables"] = sorted({*entry.get("variables", ()), *map(names.get, variables)})
    return dict(entries)


def _describe(optimizer: Any) -> dict[str, Any]:
    first, latest = optimizer._first, {name: getattr(optimizer, name) for name in optimizer._first}
    rate = latest.pop("learning_rate")
    entry = {"rule": optimizer._built.kind, "first": first, "latest": latest}
    if hasattr(rate, "get"):
        state = rate.state_dict() if hasattr(rate, "state_dict") else None
        return {**entry, "scheduler": type(rate).__name__, "state": state}
    state = {"first": first["learning_rate"], "latest": rate}
    return {**entry, "scheduler": None, "state": state}


def match_optimizers(here: Mapping[Any, Entry], saved: Sequence[Entry]) -> dict[Any, Entry]:
    """Each optimizer's own saved entry. StateError if they do not pair off."""

    def kinds(entries: Iterable[Entry]) -> list[str]:
        return [f"{each['rule']} with {each['scheduler'] or 'no scheduler'}" for each in entries]

    def shared(ours: Entry, theirs: Entry) -> float:
        a, b = set(ours["variables"]), set(theirs["variables"])
        return len(a & b) / len(a | b)

    def likeness(ours: Entry, theirs: Entry) -> list[float]:
        keys = "rule", "scheduler", "lists", "first", "number"
        return [shared(ours, theirs), *(ours[key] == theirs[key] for key in keys)]

    found = list(saved)
    if len(here) == len(saved) > 1 and all("variables" in entry for entry in saved):
        found = [max(saved, key=lambda entry: likeness(ours, entry)) for ours in here.values()]
        if len(set(map(id, found))) < len(found) or not all(map(shared, here.values(), found)):
            raise StateError("the optimizers update other variables than the saved ones did")
    if kinds(here.values()) != kinds(found):
        raise StateError(f"expected the optimizers {kinds(here.values())}, got {kinds(found)}")
    return dict(zip(here, found, strict=True))
