"""Optimizers. `minimize` gives one node; fetching it makes one update."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

from hetu_bn.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES, DType, widened
from hetu_bn.errors import GraphError
from hetu_bn.graph.autodiff import gradients
from hetu_bn.graph.node import Op
from hetu_bn.graph.origin import current_origin, with_origin
from hetu_bn.graph.traversal import as_nodes, topo_sort
from hetu_bn.graph.variables import ConstantSampler, VariableOp, known_shape, parameters
from hetu_bn.kernels.optimizers import SLOTS, UpdateRule
from hetu_bn.ops.arguments import bad_argument, number
from hetu_bn.ops.optimizer import LearningRateOp, OptimizerOp, UpdateOp
from hetu_bn.placement import Context, context

__all__ = [
    "AMSGradOptimizer",
    "AdaGradOptimizer",
    "AdamOptimizer",
    "AdamWOptimizer",
    "MomentumOptimizer",
    "Optimizer",
    "SGDOptimizer",
]


class Scheduler(Protocol):
    def get(self) -> float: ...


def _amount(name: str, value: Any) -> float:
    return number(name, value, 0, sys.float_info.max)


def _decay(name: str, value: float) -> float:
    if number(name, value, 0, 1) == 1:
        raise bad_argument(name, "below 1", value)
    return float(value)


class Optimizer:
    """`learning_rate` is read at each update, so it may be set between runs."""

    def __init__(
        self, learning_rate: float | Scheduler, rule: UpdateRule, slot_start: float = 0
    ) -> None:
        self.learning_rate = learning_rate
        self._rule = rule
        self._slot_start = slot_start
        self._first_rate = self.get_learning_rate()

    def get_learning_rate(self) -> float:
        rate: Any = self.learning_rate
        return _amount("learning_rate", rate.get() if hasattr(rate, "get") else rate)

    def minimize(self, loss: Op, var_list: Sequence[Op] | None = None) -> Op:
        (loss,) = as_nodes([loss], "loss")
        variables = self._variables(loss, var_list)
        groups: dict[tuple[Context | None, DType], list[tuple[VariableOp, Op]]] = {}
        for variable, grad in zip(variables, gradients(loss, variables), strict=True):
            groups.setdefault((variable.ctx, variable.dtype), []).append((variable, grad))
        updates = []
        with with_origin(current_origin()._replace(part="update")):
            for (ctx, _), pairs in groups.items():
                with context(ctx):
                    updates.append(self._update(pairs))
            # The loss comes first so that variables are met, and so named, as in inference.
            inputs = (loss, *updates)
            return OptimizerOp(*inputs, optimizer=self, shape_inputs=tuple(range(len(inputs))))

    def _variables(self, loss: Op, var_list: Sequence[Op] | None) -> list[VariableOp]:
        if var_list is None:
            chosen: list[Op] = [v for v in parameters(topo_sort([loss])) if v.dtype in FLOATS]
        else:
            chosen = list(dict.fromkeys(as_nodes(var_list, "var_list")))
        if not chosen:
            raise loss.error(GraphError, "there is no trainable variable to minimize it over")
        variables = []
        for node in chosen:
            if (
                not isinstance(node, VariableOp)
                or node.dtype not in FLOATS
                or known_shape(node) is None
            ):
                raise node.error(GraphError, "var_list must hold float variables that have values")
            variables.append(node)
        return variables

    def _update(self, pairs: Sequence[tuple[VariableOp, Op]]) -> Op:
        state: list[Op] = []
        start = self._slot_start
        for variable, _ in pairs:
            state.append(variable)
            for name in SLOTS[self._rule.kind]:
                state.append(
                    _slot(variable, name, variable.declared_shape, widened(variable.dtype), start)
                )
            if variable.dtype in HALVES:  # in which small updates would round away
                shape = variable.declared_shape
                state.append(_slot(variable, "float32", shape, FLOAT32, 0, optional=True))
        if self._rule.counts_steps:
            state.append(_slot(pairs[0][0], "steps", (1,), FLOAT64, 0))
        rate = LearningRateOp(
            name="learning_rate", optimizer=self, element_type=FLOAT64, declared_shape=(1,)
        )
        grads = [grad for _, grad in pairs]
        writes = tuple(range(len(state)))
        return UpdateOp(*state, *grads, rate, rule=self._rule, count=len(pairs), writes=writes)


def _slot(
    owner: VariableOp, name: str, shape: Any, dtype: DType, start: float, **more: Any
) -> VariableOp:
    return VariableOp(
        **more,
        name=name,
        owner=owner,
        kind="slot",
        declared_shape=shape,
        element_type=dtype,
        sample=ConstantSampler(start),
    )


class SGDOptimizer(Optimizer):
    def __init__(self, learning_rate: float | Scheduler = 0.01, l2reg: float = 0) -> None:
        super().__init__(learning_rate, UpdateRule("sgd", _amount("l2reg", l2reg)))


class MomentumOptimizer(Optimizer):
    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        l2reg: float = 0,
    ) -> None:
        kind = "nesterov" if nesterov else "momentum"
        rule = UpdateRule(kind, _amount("l2reg", l2reg), beta1=number("momentum", momentum, 0, 1))
        super().__init__(learning_rate, rule)


class AdaGradOptimizer(Optimizer):
    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-7,
        l2reg: float = 0,
    ) -> None:
        start = _amount("initial_accumulator_value", initial_accumulator_value)
        rule = UpdateRule("adagrad", _amount("l2reg", l2reg), eps=_amount("eps", eps))
        super().__init__(learning_rate, rule, start)


class AdamOptimizer(Optimizer):
    def __init__(
        self,
        learning_rate: float | Scheduler = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        l2reg: float = 0,
        amsgrad: bool = False,
    ) -> None:
        kind = "amsgrad" if amsgrad else "adam"
        betas = _decay("beta1", beta1), _decay("beta2", beta2)
        rule = UpdateRule(kind, _amount("l2reg", l2reg), *betas, _amount("epsilon", epsilon))
        super().__init__(learning_rate, rule)


class AMSGradOptimizer(AdamOptimizer):
    """`AdamOptimizer` with `amsgrad=True`, under Hetu's name and with its defaults."""

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        l2reg: float = 0,
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, l2reg, amsgrad=True)


class AdamWOptimizer(Optimizer):
    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: float = 0,
    ) -> None:
        betas = _decay("beta1", beta1), _decay("beta2", beta2)
        decay = _amount("weight_decay", weight_decay)
        super().__init__(
            learning_rate, UpdateRule("adam", 0, *betas, _amount("epsilon", epsilon), decay)
        )
