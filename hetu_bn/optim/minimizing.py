"""What all optimizers share: their settings, and building an update. `ht.optim` exports it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Protocol

from hetu_bn.core.dtypes import FLOATS
from hetu_bn.core.errors import GraphError
from hetu_bn.graph.backward import LossScale, shared_backward
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes, topo_sort
from hetu_bn.graph.variables import VariableOp, known_shape, parameters
from hetu_bn.kernels.optimizers import SETTINGS, UpdateRule
from hetu_bn.ops.base.arguments import amount, bad_argument, flag, integer, number
from hetu_bn.ops.state.loss_scale import loss_scale, with_scaled_loss
from hetu_bn.ops.state.updates import optimizer_node


class Scheduler(Protocol):
    """A learning rate that changes, such as those of `ht.lr`."""

    def get(self) -> float:
        """The current rate."""


def _decay(name: str, value: float) -> float:
    if number(name, value, 0, 1) == 1:
        raise bad_argument(name, "below 1", value)
    return float(value)


def _rate(name: str, value: Any) -> Any:
    return value if hasattr(value, "get") else amount(name, value)


# For each setting, its check, and which of the update's `SETTINGS` it is, if any.
_KNOWN: dict[str, tuple[Callable[[str, Any], Any], str | None]] = {
    "learning_rate": (_rate, None),
    "l2reg": (amount, "l2reg"),
    "momentum": (lambda name, value: number(name, value, 0, 1), "beta1"),
    "beta1": (_decay, "beta1"),
    "beta2": (_decay, "beta2"),
    "alpha": (_decay, "beta2"),
    "eps": (amount, "eps"),
    "epsilon": (amount, "eps"),
    "weight_decay": (amount, "weight_decay"),
    "initial_accumulator_value": (amount, None),
    "nesterov": (flag, None),
    "amsgrad": (flag, None),
}


def _as_variable(node: Op, argument: str) -> VariableOp:
    if not isinstance(node, VariableOp) or node.dtype not in FLOATS or known_shape(node) is None:
        raise node.error(GraphError, f"{argument} must hold float variables that have values")
    return node


class Optimizer:
    """The base of the optimizers, whose methods build the node that updates the weights.

    In the subclasses, `l2reg` adds `l2reg * p` to the gradient `g` of each parameter `p`, like
    PyTorch's `weight_decay`. That comes after clipping.

    Each argument of a constructor is an attribute of that name. Each update reads them, so they
    may be assigned between runs. Assigning any other name raises `AttributeError`. So does a change
    that needs other slots once `minimize` has made them: of `amsgrad`, of AdaGrad's first value,
    or of `SGDOptimizer`'s `momentum` from 0.
    """

    learning_rate: float | Scheduler
    _kind: ClassVar[str]

    def __init__(self, **settings: Any) -> None:
        self._names = tuple(settings)
        self._built: UpdateRule | None = None  # the rule of its first graph, which fixes the slots
        for name, value in settings.items():
            setattr(self, name, value)
        self._first = {name: getattr(self, name) for name in settings}
        self._first["learning_rate"] = self.get_learning_rate()

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            if name not in self._names:
                known = ", ".join(self._names)
                raise AttributeError(f"{type(self).__name__} has no setting {name!r}, only {known}")
            value = _KNOWN[name][0](name, value)
            if self._built and self._needs_other_slots(name, value):
                raise AttributeError(
                    f"{name}={value!r} needs other slots than those that this optimizer has made "
                    f"for {name}={getattr(self, name)!r}; give it to the constructor"
                )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._names)
        return f"{type(self).__name__}({settings})"

    def _needs_other_slots(self, name: str, value: Any) -> bool:
        if name == "momentum":
            return bool(value) and self._rule.kind == "sgd"
        return name in ("amsgrad", "initial_accumulator_value") and value != getattr(self, name)

    def _numbers(self) -> list[float]:
        """The `SETTINGS` for the next update."""
        numbers = {_KNOWN[name][1]: getattr(self, name) for name in self._names}
        numbers["rate"] = self.get_learning_rate()
        return [numbers.get(name, 0.0) for name in SETTINGS]

    @property
    def _rule(self) -> UpdateRule:
        return UpdateRule(self._kind)

    @property
    def _slot_start(self) -> float:
        return 0

    def _rule_for_a_graph(self) -> UpdateRule:
        """The rule, whose slots stay the same from now on."""
        self._built = self._built or self._rule
        return self._rule

    def get_learning_rate(self) -> float:
        """The rate that the next update will use."""
        rate: Any = self.learning_rate
        return amount("learning_rate", rate.get() if hasattr(rate, "get") else rate)

    def minimize(
        self,
        loss: Op,
        var_list: Sequence[Op] | None = None,
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> Op:
        """Returns a node that moves variables down the gradient of `loss` when it is fetched.

        A variable that no gradient reaches is left alone. Several calls on one loss share one
        backward pass. See also `minimize_groups`.

        Args:
            loss: A node. If it has several elements, their sum is minimized.
            var_list: The variables to update; by default the trainable ones that `loss` depends on.
            clip_norm: As in `apply_gradients`.
            accumulate: As in `apply_gradients`.
        """
        (loss,) = as_nodes([loss], "loss")
        if var_list is None:
            chosen: list[Op] = [v for v in parameters(topo_sort([loss])) if v.dtype in FLOATS]
        else:
            chosen = list(dict.fromkeys(as_nodes(var_list, "var_list")))
        if not chosen:
            raise loss.error(GraphError, "there is no trainable variable to minimize it over")
        variables = [_as_variable(node, "var_list") for node in chosen]
        return _minimize(loss, dict.fromkeys(variables, self), clip_norm, accumulate)

    def apply_gradients(
        self,
        pairs: Iterable[tuple[Op, Op]],
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> Op:
        """Returns a node that updates variables from the given gradients when it is fetched.

        Args:
            pairs: `(gradient, variable)` for each variable. A gradient is any node of that shape.
            clip_norm: Scales all these gradients by one factor, so that their joint L2 norm is at
                most this. If one holds inf or NaN, the update is skipped with a `RuntimeWarning`.
            accumulate: With n, each n-th run applies the mean of the last n gradients, clipped
                after averaging. The runs in between leave the variables as they are.

        Example:
            >>> w = ht.Variable("w", [0.0, 0.0])
            >>> g = ht.placeholder_op("g")
            >>> update = ht.optim.SGDOptimizer(1).apply_gradients([(g, w)], clip_norm=1)
            >>> executor = ht.Executor([update])
            >>> _ = executor.run(feed_dict={g: [30, -40]})
            >>> print(executor.state_dict()["w"].round(3))
            [-0.6  0.8]
        """
        grads: dict[VariableOp, Op] = {}
        for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise bad_argument("pairs", "a list of (gradient, variable)", pair, wrong_type=True)
            grad, node = as_nodes(pair, "pairs")
            if (variable := _as_variable(node, "the second places of pairs")) in grads:
                raise variable.error(GraphError, "pairs must hold each variable only once")
            grads[variable] = grad
        if not grads:
            raise bad_argument("pairs", "one (gradient, variable) or more", pairs)
        grads, scaling = with_scaled_loss(grads)
        return _node(grads, dict.fromkeys(grads, self), clip_norm, accumulate, scaling)


def minimize_groups(
    loss: Op,
    groups: Iterable[tuple[Optimizer, Sequence[Op]]],
    *,
    clip_norm: float | None = None,
    accumulate: int = 1,
) -> Op:
    """Like `Optimizer.minimize`, with an optimizer for each group of variables.

    `clip_norm` bounds the norm of all groups' gradients together. With a `minimize` for each
    group, each would be clipped by itself.

    Args:
        loss: A node. If it has several elements, their sum is minimized.
        groups: `(optimizer, variables)` for each group. A group may be empty.
        clip_norm: As in `Optimizer.apply_gradients`.
        accumulate: As in `Optimizer.apply_gradients`.

    Example:
        >>> body, head = ht.Variable("body", [0.0]), ht.Variable("head", [0.0])
        >>> groups = [(ht.optim.SGDOptimizer(1), [body]), (ht.optim.SGDOptimizer(10), [head])]
        >>> executor = ht.Executor([minimize_groups(30 * body + 40 * head, groups, clip_norm=1)])
        >>> _ = executor.run()
        >>> print(*(value.round(3) for value in executor.state_dict().values()))
        [-0.6] [-8.]
    """
    (loss,) = as_nodes([loss], "loss")
    optimizers: dict[VariableOp, Optimizer] = {}
    for group in groups if isinstance(groups, Iterable) else [groups]:
        match group:
            case (Optimizer() as optimizer, nodes):
                variables = [_as_variable(node, "groups") for node in as_nodes(nodes, "groups")]
            case _:
                raise bad_argument("groups", "a list of (optimizer, variables)", group, True)
        for variable in variables:
            if optimizers.setdefault(variable, optimizer) is not optimizer:
                raise variable.error(GraphError, "groups must give each variable one optimizer")
    if not optimizers:
        raise loss.error(GraphError, "groups holds no variable to minimize it over")
    return _minimize(loss, optimizers, clip_norm, accumulate)


def _minimize(
    loss: Op, optimizers: dict[VariableOp, Optimizer], clip_norm: Any, accumulate: Any
) -> Op:
    backward = shared_backward(loss, list(optimizers), loss_scale([loss]))
    grads = {variable: backward.gradients[variable] for variable in optimizers}
    # The loss comes first so that variables are met, and so named, as in inference.
    return _node(
        grads, optimizers, clip_norm, accumulate, backward.scaling, loss, backward=backward
    )


def _node(
    grads: dict[VariableOp, Op],
    optimizers: dict[VariableOp, Optimizer],
    clip_norm: Any,
    accumulate: Any,
    scaling: LossScale | None,
    *loss: Op,
    **kept: Any,
) -> Op:
    if clip_norm is not None and not number("clip_norm", clip_norm) > 0:
        raise bad_argument("clip_norm", "above 0, or None", clip_norm)
    limit = None if clip_norm is None else float(clip_norm)
    accumulate = integer("accumulate", accumulate, 1)
    return optimizer_node(grads, optimizers, limit, accumulate, scaling, loss, kept)
