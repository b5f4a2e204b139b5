"""Moving averages of weights. `ht.optim` exports the class."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hetu_bn.core.dtypes import FLOAT64, FLOATS, Array, widened
from hetu_bn.core.errors import StateError
from hetu_bn.core.placement import Context, context
from hetu_bn.graph.node import Op
from hetu_bn.graph.origin import current_origin, with_origin
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.graph.variables import VariableOp, slot
from hetu_bn.ops.base.arguments import bad_argument, number
from hetu_bn.ops.state.assign import AverageOp, MovingAverageOp
from hetu_bn.runtime.executor import Executor
from hetu_bn.runtime.store import VariableStore


class MovingAverage:
    """Keeps an average of each variable over the course of training, to evaluate with.

    Each run that fetches `update` sets `average = decay * average + (1 - decay) * variable`, from
    the variable as it was before that run. The first one sets the average to the variable. The
    averages are part of `state_dict` and of checkpoints, as `<name>/average`.

    Args:
        variables: Float variables, such as a model's weights and its running statistics.
        decay: From 0 to 1. None gives the plain mean of all updates, as in SWA.

    Attributes:
        update: The node to fetch. Its result is None.

    Example:
        >>> w = ht.Variable("w", [0.0])
        >>> ema = ht.optim.MovingAverage([w], decay=0.75)
        >>> executor = ht.Executor({"train": [ht.assign_op(w, w + 4), ema.update], "test": [w]})
        >>> for _ in range(2):
        ...     _ = executor.run("train")
        >>> with ema.applied(executor):
        ...     float(executor.run("test")[0])
        1.0
        >>> float(executor.run("test")[0])
        8.0
    """

    def __init__(self, variables: Sequence[Op], decay: float | None = 0.999) -> None:
        decay = None if decay is None else number("decay", decay, 0, 1)
        self._decay = decay
        by_device: dict[Context | None, list[VariableOp]] = {}
        for node in dict.fromkeys(as_nodes(variables, "variables")):
            if not isinstance(node, VariableOp) or node.dtype not in FLOATS:
                raise bad_argument("variables", "float variables that have values", node)
            by_device.setdefault(node.ctx, []).append(node)
        if not by_device:
            raise bad_argument("variables", "one variable or more", variables)
        self._averages: dict[VariableOp, VariableOp] = {}
        writers, role = [], f"decay={decay}"
        with with_origin(current_origin()._replace(part="update")):
            for ctx, group in by_device.items():
                with context(ctx):
                    state = [
                        slot(node, "average", widened(node.dtype), role=role) for node in group
                    ]
                    self._averages.update(zip(group, state, strict=True))
                    self._counter = slot(
                        group[0], "average_updates", FLOAT64, shape=(1,), role=role
                    )
                    state.append(self._counter)
                    writes = tuple(range(len(state)))
                    writers.append(AverageOp(*state, *group, decay=decay, writes=writes))
            self.update: Op = MovingAverageOp(*writers)

    def __repr__(self) -> str:
        return f"MovingAverage({len(self._averages)} variables, decay={self._decay})"

    @contextmanager
    def applied(self, executor: Executor) -> Iterator[None]:
        """Inside the block the variables hold their averages; afterwards, their own values again.

        That holds for every executor that shares these variables. Before the first update they
        keep their values. Inside, a run or a load that would write them or their averages raises
        `StateError`. `debug.recompute_running_statistics` may be called, and sets the averages.

        Raises:
            StateError: No list of this executor, or of one that shares its variables, has `update`.
        """
        if not isinstance(executor, Executor):
            raise bad_argument("executor", "an Executor", executor, wrong_type=True)
        store, block = executor.config.store, object()
        with store.lock:
            if self._counter not in store.arrays:
                raise StateError("this executor has no averages: add `update` to one of its lists")
            loans = _loans.setdefault(store, _Loans())
        try:
            with store.lock:
                loans.blocks[block] = self
                loans.settle(store)
            yield
        finally:
            with store.lock:
                loans.blocks.pop(block, None)
                loans.settle(store)


class _Loans:
    """The open `applied` blocks over one store. Those of several threads may end in any order."""

    def __init__(self) -> None:
        self.blocks: dict[object, MovingAverage] = {}
        self.own: dict[VariableOp, Array] = {}

    def settle(self, store: VariableStore) -> None:
        """Gives each variable its average in the latest block that has it, or its own value."""
        lent: dict[VariableOp, VariableOp] = {}
        averages: dict[VariableOp, Array] = {}
        for ema in self.blocks.values():
            lent.update(ema._averages)
            if store.to_host(ema._counter).item() > 0:
                averages |= {
                    v: store.to_host(a) for v, a in ema._averages.items() if a in store.arrays
                }
        self.own |= {v: store.to_host(v) for v in lent if v in store.arrays and v not in self.own}
        store.overwrite({v: averages.get(v, own) for v, own in self.own.items()})
        store.lent = lent
        self.own = {v: own for v, own in self.own.items() if v in lent}


_loans: weakref.WeakKeyDictionary[VariableStore, _Loans] = weakref.WeakKeyDictionary()
