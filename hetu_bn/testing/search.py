"""Chooses the draws of a case, and shrinks one that fails."""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

from hetu_bn.core.dtypes import DType
from hetu_bn.core.errors import GraphError
from hetu_bn.testing.draws import INTEGERS, LONG, Choices, Drawing, Range, TooLarge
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
        return Problem(self._case, Drawing(self._dtype, given, _LARGEST))

    def _fitted(
        self, given: Choices, limit: int, rng: random.Random | None, fixed: str = ""
    ) -> Problem | None:
        """With smaller sizes until it fits, of which the extreme ones and `fixed` go last."""
        while True:
            draw = Drawing(self._dtype, given, limit, rng)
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

    def _alone(self, effort: float, share: float, rng: random.Random) -> Iterator[Problem | None]:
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
                    values = _values_for(among, value) if name in parent.settings else {}
                    if problem := self._fitted({**given, **values}, _LARGE, None, name):
                        queue.append((given, problem))
                    if rng.random() < effort * (share if among.is_size else 1):
                        yield problem

    def _combined(self, share: float, rng: random.Random) -> Iterator[Problem | None]:
        """Random draws, each with some pairs of settings that have not run together yet.

        After a draw that the back end declines, the next one stays near one that it took.
        """
        usual = self.build({})
        ranges = {k: r for k in usual.settings if len((r := usual.draw.ranges[k]).values) > 1}
        # As many as there are pairs of choices. A back end without the ops gets few.
        count = round(share * len(ranges) ** 2 / 3) if self._ran else round(4 * share)
        settings = [
            [(name, value) for value in among.values[1:]]
            for name, among in ranges.items()
            if not among.is_size and "type" not in name and name != "equal sizes"
        ]
        pairs = [p for two in itertools.combinations(settings, 2) for p in itertools.product(*two)]
        goal, before = len(self._taken) + count, -1
        for _ in range(4 * count):
            if len(self._taken) >= goal:
                return
            if before == len(self._taken) > 0:
                near = rng.choice(self._taken).items()
                given = {k: v for k, v in near if rng.random() < 0.7 and "values" not in k}
            else:
                latest = self._taken[-1].items() if self._taken else ()
                pairs = [pair for pair in pairs if not all(each in list(latest) for each in pair)]
                given = dict(itertools.chain(*rng.sample(pairs, min(len(pairs), 2))))
            before = len(self._taken)
            yield self._fitted(given, _LARGE if rng.random() < 0.12 else _SMALL, rng)

    def attempt(self, problem: Problem) -> Failure | None:
        """Runs the problem, unless it would take long and the back end has no part in it."""
        target = self._target
        try:
            plans = [problem.plan(target)] if problem.is_large or not self._ran else []
            if not plans or target.ops_of(plans[0])[0]:
                plans = problem.check(target)
            for plan in plans:
                target.note(plan)
        except Exception as error:
            return Failure(problem, error)
        ran, others = target.ops_of(plans[0])
        self._ran |= ran
        if ran and not others & self._ran - ran:
            self._taken.append(problem.draw.picked)
        return None

    def run(self, seed: str, effort: float, share: float) -> Failure | None:
        """The first draw that fails, made as small as it can be.

        `effort` scales the number of all draws, and `share` that of the sizes and combinations.
        """
        rng = random.Random(seed)
        for problem in itertools.chain(
            self._alone(effort, share, rng), self._combined(effort * share, rng)
        ):
            if problem and (failure := self.attempt(problem)):
                return self._shrunk(failure)
        return None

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


def _simpler(draw: Drawing) -> Iterator[Choices]:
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
    """A kernel may have a path for this type, size or setting, which needs extremes too."""
    if value in INTEGERS:
        return {"values": "each for integers", "values in": "all"}
    if among.is_size:
        return {"values": "each for long axes"} if value == LONG else {}
    return {"values": "a few"}
