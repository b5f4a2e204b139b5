"""Chooses the draws of a case, and shrinks one that fails."""

import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hetu_bn.dtypes import DType
from hetu_bn.errors import GraphError
from hetu_bn.testing.draws import INTEGERS, LONG, Choices, Draw, Range, TooLarge
from hetu_bn.testing.problems import Case, Problem
from hetu_bn.testing.report import Target

# Elements of one tensor: in most draws, in large ones, and in those with one extreme size.
_SMALL, _LARGE, _LARGEST = 2**12, 2**17, 2**20
_SHRINKING_STEPS = 200


class Failure(NamedTuple):
    """A problem, and what its check raised."""

    problem: Problem
    error: Exception


class Search:
    """Tries one case on a target."""

    def __init__(self, case: Case, target: Target, dtype: DType) -> None:
        self._case, self._target, self._dtype = case, target, dtype
        self._ran: set[str] = set()  # the ops that the back end has run
        self._taken: list[Choices] = []  # the draws in which it declined none of those

    def build(self, given: Choices) -> Problem:
        """Raises `GraphError` if the op refuses these choices, or else `TooLarge`."""
        return Problem(self._case, Draw(self._dtype, given, _LARGEST))

    def _fitted(
        self, given: Choices, limit: int, rng: random.Random | None, fixed: str = ""
    ) -> Problem | None:
        """With smaller sizes until it fits, of which the extreme ones and `fixed` go last."""
        while True:
            draw = Draw(self._dtype, given, limit, rng)
            try:
                return Problem(self._case, draw)
            except GraphError:
                return None
            except TooLarge:
                sizes = {
                    name: [n for n in among.values if 0 < n < size]
                    for name, among in draw.ranges.items()
                    if among.is_size and name != fixed and (size := draw.picked[name]) < 1000
                }
                given = {**given, **draw.picked}
                if smaller := [name for name in sizes if sizes[name]]:
                    name = max(smaller, key=given.__getitem__)
                    halved = [n for n in sizes[name] if n <= given[name] / 2]
                    given[name] = max(halved or sizes[name])
                elif limit < _LARGEST:
                    limit *= 8
                    limit = min(limit, _LARGEST)
                else:
                    return None

    def _alone(self) -> Iterator[Problem | None]:
        """The defaults with every kind of values, and then each value of each choice by itself."""
        yield (usual := self.build({"values": "each", "values in": "each"}))
        queue, seen = [(Choices(), usual)], {"threads"}
        for start, parent in queue:
            # Some choices exist only beside another one, as the stride of a third axis does.
            ranges = {k: among for k, among in parent.draw.ranges.items() if k not in seen}
            seen |= ranges.keys()
            if start == {"equal sizes": True}:
                others = set(parent.settings) - {"equal sizes", "rank", "type", "other type"}
                ranges = {k: among for k, among in parent.draw.ranges.items() if k in others}
            for name, among in ranges.items():
                for value in () if start and among.is_size else among.alone:
                    given = {**start, name: value}
                    values = _values_for(among, value)
                    if problem := self._fitted({**given, **values}, _LARGE, None, name):
                        queue.append((given, problem))
                    yield problem

    def _combined(self, count: int, rng: random.Random) -> Iterator[Problem | None]:
        """After a draw that the back end declines, the next one stays near one that it took."""
        goal, before = len(self._taken) + count, -1
        for _ in range(4 * count):
            if len(self._taken) >= goal:
                return
            near = rng.choice(self._taken) if before == len(self._taken) > 0 else {}
            before = len(self._taken)
            kept = {name: value for name, value in near.items() if rng.random() < 0.7}
            kept = {name: value for name, value in kept.items() if not name.startswith("values")}
            yield self._fitted(kept, _LARGE if rng.random() < 0.15 else _SMALL, rng)

    def attempt(self, problem: Problem) -> Failure | None:
        """Runs the problem, unless the back end takes no step of it."""
        try:
            plan = problem.plan(self._target)
            ran, others = self._target.ops_of(plan)
            self._ran |= ran
            if not ran:
                self._target.note(plan)
                return None
            problem.check(self._target, bool(plan.writes))
        except Exception as error:
            return Failure(problem, error)
        if not others & self._ran - ran:
            self._taken.append(problem.draw.picked)
        return None

    def run(self, seed: str, effort: float) -> Failure | None:
        """The first draw that fails, made as small as it can be."""
        rng = random.Random(seed)
        alone = enumerate(self._alone())
        stages: list[Callable[[], Iterator[Problem | None]]] = [
            lambda: (each for i, each in alone if not i or rng.random() < effort),
            lambda: self._combined(round(effort * self._combinations()), rng),
        ]
        for stage in stages:
            for problem in stage():
                if problem and (failure := self.attempt(problem)):
                    return self._shrunk(failure)
        return None

    def _combinations(self) -> float:
        """In proportion to the pairs of choices. A back end without the ops gets few."""
        usual = self.build({})
        choices = sum(len(usual.draw.ranges[name].values) > 1 for name in usual.settings)
        return choices**2 / 3 if self._ran else 4

    def _shrunk(self, failure: Failure) -> Failure:
        tried: list[Choices] = []
        while len(tried) < _SHRINKING_STEPS:
            for given in _simpler(failure.problem.draw):
                if given in tried or len(tried) >= _SHRINKING_STEPS:
                    continue
                tried.append(given)
                try:
                    found = self.attempt(self.build(given))
                except (GraphError, TooLarge):
                    continue
                if found and type(found.error) is type(failure.error):
                    failure = found
                    break
            else:
                break
        return failure


def _simpler(draw: Draw) -> Iterator[Choices]:
    """The draw with one choice at its default, or else at a smaller or an earlier value."""
    choices = draw.choices
    for name in choices:
        yield {key: value for key, value in choices.items() if key != name}
    for name, value in choices.items():
        among = draw.ranges[name]
        earlier = among.values[1 : among.values.index(value)]
        for other in (
            sorted(n for n in among.values[1:] if 0 < n < value) if among.is_size else earlier
        ):
            yield {**choices, name: other}


def _values_for(among: Range, value: object) -> Choices:
    """Kernels take other paths for integers and for long axes, so those get their own extremes."""
    if value in INTEGERS:
        return {"values": "each for integers", "values in": "all"}
    return {"values": "each for long axes"} if among.is_size and value == LONG else {}
