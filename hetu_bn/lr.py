"""Learning rate schedules. Give one to an optimizer as its `learning_rate`, and call `step()`."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from hetu_bn.core.errors import StateError
from hetu_bn.ops.base.arguments import amount, bad_argument, choice, integer, integers

__all__ = [
    "CosineScheduler",
    "ExponentialScheduler",
    "FixedScheduler",
    "MultiStepScheduler",
    "ReduceOnPlateauScheduler",
    "StepScheduler",
]


class _Scheduler:
    # The attributes that `step` changes. Checkpoints store them under these names.
    _progress: ClassVar[tuple[str, ...]] = ("learning_rate", "steps")

    def __init__(self, learning_rate: float, ending: float = 0.0) -> None:
        self.learning_rate = self._given_rate = amount("learning_rate", learning_rate)
        self.ending = amount("ending", ending, self.learning_rate)
        self.steps = 0

    def __repr__(self) -> str:
        known = {**vars(self), "learning_rate": self._given_rate}
        names = [name for name in inspect.signature(type(self)).parameters if name in known]
        return f"{type(self).__name__}({', '.join(f'{name}={known[name]!r}' for name in names)})"

    def get(self) -> float:
        """The current rate: the one that `step` last returned, or at first that of step 0."""
        return self.learning_rate

    def state_dict(self) -> dict[str, Any]:
        """How far the schedule has come. Its settings stay those of the constructor."""
        return {name: getattr(self, name) for name in self._progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from where `state_dict` was called. Checkpoints do this for you."""
        if set(state) != set(self._progress) or not all(
            isinstance(value, int | float) for value in state.values()
        ):
            expected = f"{type(self).__name__} needs numbers for {list(self._progress)}"
            raise StateError(f"{expected}, got {dict(state)}")
        vars(self).update(state)

    def _decay(self, factor: float) -> None:
        self.learning_rate = max(self.learning_rate * factor, self.ending)


class FixedScheduler(_Scheduler):
    """Keeps `learning_rate` as it is."""

    def __init__(self, learning_rate: float) -> None:
        super().__init__(learning_rate)

    def step(self) -> float:
        """Moves on by one step, and returns the rate. The first call gives that of step 0."""
        self._move_to(self.steps)
        self.steps += 1
        return self.learning_rate

    def _move_to(self, step: int) -> None:
        pass


class StepScheduler(FixedScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps, but never goes below `ending`.

    >>> schedule = StepScheduler(1.0, step_size=2, gamma=0.5)
    >>> [schedule.step() for _ in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    def __init__(
        self, learning_rate: float, step_size: int, gamma: float = 0.1, ending: float = 1e-8
    ) -> None:
        _Scheduler.__init__(self, learning_rate, ending)
        self.step_size = integer("step_size", step_size, 1)
        self.gamma = amount("gamma", gamma)

    def _move_to(self, step: int) -> None:
        if step and step % self.step_size == 0:
            self._decay(self.gamma)


class ExponentialScheduler(StepScheduler):
    """Multiplies the rate by `gamma` at every step, but never goes below `ending`."""

    def __init__(self, learning_rate: float, gamma: float = 0.9, ending: float = 1e-8) -> None:
        super().__init__(learning_rate, 1, gamma, ending)


class MultiStepScheduler(FixedScheduler):
    """Multiplies the rate by `gamma` at each step that `milestones` lists.

    >>> schedule = MultiStepScheduler(1.0, [1, 3], gamma=0.5)
    >>> [schedule.step() for _ in range(4)]
    [1.0, 0.5, 0.5, 0.25]
    """

    def __init__(self, learning_rate: float, milestones: Iterable[int], gamma: float = 0.1) -> None:
        super().__init__(learning_rate)
        self.milestones = integers("milestones", milestones, 1)
        self.gamma = amount("gamma", gamma)

    def _move_to(self, step: int) -> None:
        for _ in range(self.milestones.count(step)):
            self._decay(self.gamma)


class CosineScheduler(FixedScheduler):
    """A linear warm-up, then cosine decay.

    The rate climbs to `learning_rate` in `warmup_steps` steps, falls along half a cosine to
    `ending` at step `total_steps`, which counts the warm-up, and stays there.

    >>> schedule = CosineScheduler(1.0, total_steps=4, warmup_steps=2)
    >>> [round(schedule.step(), 3) for _ in range(5)]
    [0.5, 1.0, 1.0, 0.5, 0.0]
    """

    def __init__(
        self, learning_rate: float, total_steps: int, warmup_steps: int = 0, ending: float = 0.0
    ) -> None:
        _Scheduler.__init__(self, learning_rate, ending)
        self.peak = self.learning_rate
        self.warmup_steps = integer("warmup_steps", warmup_steps, 0)
        self.total_steps = integer("total_steps", total_steps, max(self.warmup_steps, 1))
        self._move_to(0)

    def _move_to(self, step: int) -> None:
        if step < self.warmup_steps:
            self.learning_rate = self.peak * (step + 1) / self.warmup_steps
        elif step < self.total_steps:
            angle = math.pi * (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
            self.learning_rate = self.ending + (self.peak - self.ending) * (1 + math.cos(angle)) / 2
        else:
            self.learning_rate = self.ending


class ReduceOnPlateauScheduler(_Scheduler):
    """Lowers the rate when a metric, such as the validation loss, has stopped improving.

    As in PyTorch, a value improves if it beats the best one by more than the threshold, and only
    then becomes the best. NaN never improves.

    Args:
        learning_rate: The first rate.
        mode: "min" if a lower metric is better, or "max".
        factor: What the rate is multiplied by.
        patience: How many values in a row may fail to improve. The next one lowers the rate.
        threshold: By how much a value must beat the best.
        threshold_mode: "rel" if `threshold` is a share of the best value's magnitude, or "abs".
        cooldown: How many values are ignored after the rate was lowered.
        ending: The lowest rate.

    >>> schedule = ReduceOnPlateauScheduler(1.0, factor=0.5, patience=1)
    >>> [schedule.step(loss) for loss in (2, 2, 2)]
    [1.0, 1.0, 0.5]
    """

    _progress = (*_Scheduler._progress, "best", "worse", "resting")

    def __init__(
        self,
        learning_rate: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        ending: float = 1e-8,
    ) -> None:
        super().__init__(learning_rate, ending)
        self.mode = choice("mode", mode, ("min", "max"))
        self.factor = amount("factor", factor)
        self.patience = integer("patience", patience, 0)
        self.threshold = amount("threshold", threshold)
        self.threshold_mode = choice("threshold_mode", threshold_mode, ("rel", "abs"))
        self.cooldown = integer("cooldown", cooldown, 0)
        self.best = math.inf if mode == "min" else -math.inf
        self.worse = 0  # values in a row that did not improve
        self.resting = 0  # calls of cooldown left

    def step(self, value: Any) -> float:
        """Takes the metric as a number or a one-element result, and returns the rate."""
        try:
            value = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError):
            raise bad_argument("value", "one number", value, wrong_type=True) from None
        if improved := self._improves(value):
            self.best = value
        self.worse = 0 if self.resting or improved else self.worse + 1
        self.resting = max(self.resting - 1, 0)
        if self.worse > self.patience:
            self._decay(self.factor)
            self.worse, self.resting = 0, self.cooldown
        self.steps += 1
        return self.learning_rate

    def _improves(self, value: float) -> bool:
        value, best = (value, self.best) if self.mode == "min" else (-value, -self.best)
        if self.threshold_mode == "abs" or math.isinf(best):
            return value < best - self.threshold
        # Whatever the sign of the best value, the bar lies on its better side.
        return value < best * (1 - math.copysign(self.threshold, best))
