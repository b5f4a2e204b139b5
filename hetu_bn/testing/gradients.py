"""Gradients against finite differences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hetu_bn.dtypes import Array
from hetu_bn.graph.autodiff import gradients
from hetu_bn.graph.node import Op
from hetu_bn.ops.arithmetic import sum_op
from hetu_bn.ops.reduction import reduce_sum_op
from hetu_bn.runtime.executor import Executor

_STEP, _TOLERANCE = 1e-6, 1e-6


def check_gradients(
    output: Op,
    feed_dict: Mapping[Op, Any],
    wrt: Sequence[Op],
    order: int = 1,
    *,
    inference: bool = False,
    backends: Sequence[str] | None = None,
) -> None:
    """Checks derivatives 1 to `order` of a float64 graph, for the feed slots `wrt`."""
    rng = np.random.default_rng(0)

    def evaluate(nodes: Sequence[Op], *feeds: Mapping[Op, Any]) -> list[list[Array]]:
        executor = Executor(nodes, seed=0, backends=backends)
        return [executor._run("default", None, f, inference, commit=False)[1] for f in feeds]

    outputs = [output]
    for level in range(1, order + 1):
        (values,) = evaluate(outputs, feed_dict)
        weighted = (n * rng.standard_normal(v.shape) for n, v in zip(outputs, values, strict=True))
        total = sum_op([reduce_sum_op(node, None) for node in weighted])
        outputs = gradients(total, wrt)
        (grads,) = evaluate(outputs, feed_dict)
        for node, grad in zip(wrt, grads, strict=True):
            direction = rng.standard_normal(np.shape(feed_dict[node]))
            assert grad.shape == direction.shape, f"the gradient of {node.name} has the wrong shape"
            moved = ({**feed_dict, node: feed_dict[node] + s * direction} for s in (_STEP, -_STEP))
            (ahead,), (behind,) = evaluate([total], *moved)
            expected, found = (ahead - behind).item() / (2 * _STEP), (grad * direction).sum()
            scale = max(np.abs(grad * direction).sum(), abs(ahead.item()), 1e-3)
            if not abs(found - expected) <= _TOLERANCE * scale:
                problem = (
                    f"derivative {level} is {found:.8g}; finite differences give {expected:.8g}"
                )
                raise node.error(AssertionError, problem)
