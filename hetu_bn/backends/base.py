"""What a back end is: a table from op classes to rules."""

from collections.abc import Callable
from typing import Any, TypeVar

from hetu_bn.backends.steps import Offer, Options, Step

Rule = Callable[[Any, Step, Options], Offer]
_Rule = TypeVar("_Rule", bound=Rule)


class Declined(Exception):
    """Raised by a rule that has no kernel for this step; the message is the reason."""


def require(condition: object, reason: str) -> None:
    """Declines the step unless the condition holds."""
    if not condition:
        raise Declined(reason)


class Backend:
    """The rules that make kernels for one kind of device."""

    def __init__(self, name: str, device_kind: str = "cpu") -> None:
        self.name = name
        self.device_kind = device_kind
        # The one rule that is offered fused steps.
        self.fused: Rule | None = None
        # Whether it takes every described op, and any fusion of them, so the planner need not ask.
        self.generates = False
        self._rules: dict[type, Rule] = {}

    def rule(self, *op_classes: type) -> Callable[[_Rule], _Rule]:
        """Registers `function(op, step, options)` for these classes and their subclasses.

        It sees shapes, types and the inputs' layouts, never data. It should be cheap: the planner
        asks about steps that it then discards, so compiling belongs in `Offer.bind`.
        """

        def register(function: _Rule) -> _Rule:
            self._rules.update(dict.fromkeys(op_classes, function))
            return function

        return register

    def rule_for(self, step: Step) -> Rule | None:
        """The rule for the step's op or its nearest base class, or the one for fused steps."""
        rules = (self._rules[kind] for kind in type(step.op).__mro__ if kind in self._rules)
        return self.fused if step.parts else next(rules, None)
