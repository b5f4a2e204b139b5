"""Cases that take whole runs: optimizers, running statistics, dropout, batch norm's accuracy."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import hetu_bn as ht
from hetu_bn import optim
from hetu_bn.dtypes import FLOAT32, HALVES, Array, DType, widened
from hetu_bn.graph.node import Op
from hetu_bn.testing.backends import check_steps, default_tolerance, difference, largest_number
from hetu_bn.testing.target import Target

Feeds = Mapping[Op, Any]
_SIZES = (1, 35, 2**16 + 37)


def _normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape)


def _follow(target: Target, nodes: Sequence[Op], runs: Iterator[Feeds], tolerance: float) -> None:
    """Results and variables must be NumPy's after each run, which both start from one state."""
    tested = target.executor(nodes)
    reference = ht.Executor(nodes, ctx=ht.cpu(), seed=0, backends=["numpy"], optimize=False)
    for number, feeds in enumerate(runs, 1):
        got, expected = (e.run("default", None, feeds, True, False) for e in (tested, reference))
        target.note(tested.plan())
        state, right = tested.state_dict(), reference.state_dict()
        checks = [*zip([node.name for node in nodes], got, expected, strict=True)]
        for name, value, exact in checks + [(key, state[key], right[key]) for key in right]:
            if value is not None and (problem := difference(value, exact, tolerance)):
                steps = (step.op_type for step in tested.plan().steps if target.covers(step))
                kernels = ", ".join(dict.fromkeys(steps))
                raise AssertionError(f"after run {number} of {kernels}, {name} holds {problem}")
        reference.load_dict(state)


def _update(
    make: Callable[[], optim.Optimizer], target: Target, dtype: DType, **options: Any
) -> None:
    optimizer = make()
    weights = [ht.Variable(f"weight{n}", _normal(n), dtype=dtype) for n in _SIZES]
    grads = [ht.Variable(f"gradient{n}", dtype=dtype) for n in _SIZES]
    terms = [ht.reduce_sum_op(w * g, None) for w, g in zip(weights, grads, strict=True)]

    def runs() -> Iterator[Feeds]:
        # A gradient that shrinks tells AMSGrad from Adam. The last one ruins two weights only.
        for step, scale in enumerate([1, 8, 0.01, 0, 1]):
            optimizer.learning_rate = 0.5 / (1 + step)
            arrays = [scale * _normal(n, seed=step + 1) for n in _SIZES]
            if step == 4:
                arrays[1][[3, -1]] = np.nan, np.inf
            yield dict(zip(grads, arrays, strict=True))

    update = optimizer.minimize(ht.sum_op(terms), **options)
    _follow(target, [update], runs(), default_tolerance([dtype]))


def _update_rows(target: Target, dtype: DType) -> None:
    """An embedding table, of which each run looks up a few rows, some of them more than once."""
    table = ht.Variable("table", _normal(2**16 + 37, 3), dtype=dtype)
    index, dy = ht.Variable("index", dtype=np.int64), ht.Variable("dy", dtype=dtype)
    loss = ht.reduce_sum_op(ht.embedding_lookup_op(table, index) * dy, None)
    update = optim.AdaGradOptimizer(0.5, 0.25).minimize(loss, clip_norm=20)
    # The first run takes every row, and so fills the float32 copy of a half-precision table.
    lookups = [
        np.arange(2**16 + 37),
        np.array([5, 2**16 + 36, 5, 0, 5]),
        np.arange(1061) ** 2 % 257,
    ]
    runs: list[Feeds] = [{index: rows, dy: _normal(len(rows), 3, seed=1)} for rows in lookups]
    _follow(target, [update], iter(runs), default_tolerance([dtype]))


def _assignment(target: Target, dtype: DType) -> None:
    """Two variables swap their values, so no write may come before the other's read."""
    nodes = []
    for n in _SIZES:
        a, b = (ht.Variable(f"value{n}_{i}", _normal(n, seed=i), dtype=dtype) for i in range(2))
        nodes += [ht.assign_op(a, b), ht.assign_op(b, a)]
    _follow(target, nodes, iter([{}, {}]), tolerance=0)


def _moving_average(decay: float | None, target: Target, dtype: DType) -> None:
    weights = [ht.Variable(f"weight{n}", _normal(n), dtype=dtype) for n in _SIZES]
    nodes = [optim.MovingAverage(weights, decay).update]
    nodes += [ht.assign_op(weight, 1 - weight * 2) for weight in weights]
    _follow(target, nodes, iter([{}] * 4), default_tolerance([dtype]))


def _running_statistics(settings: Mapping[str, Any], target: Target, dtype: DType) -> None:
    x = ht.Variable("x", dtype=dtype)
    y = ht.batch_normalization_op(x, None, None, name="bn", **settings)
    batches = [3 + 2 * _normal(n, 1061, seed=n) for n in (5, 9, 1, 0, 7, 6)]
    batches[4][2, [1, -1]] = np.nan, np.inf  # those two channels skip this batch
    _follow(target, [y], ({x: batch} for batch in batches), default_tolerance([dtype]))


def _dropout(target: Target, dtype: DType) -> None:
    """A back end may draw other numbers than NumPy, so this checks what any draw must satisfy."""
    x = ht.Variable("x", dtype=dtype)
    feeds: Feeds = {x: np.ones((263, 257))}
    for keep in (0.25, 0.8):
        y = ht.dropout_op(x, keep)
        executor, twin = (target.executor([y, *ht.gradients(y, [x])]) for _ in range(2))
        (first, grad), (second, _), (again, _) = (
            e.run("default", None, feeds, True, False) for e in (executor, executor, twin)
        )
        target.note(executor.plan())
        kept = first != 0
        # The limits are 6 standard deviations or more from what chance gives.
        facts = {
            "scale what it keeps": not difference(first, kept / keep, default_tolerance([dtype])),
            "keep that share": abs(kept.mean() - keep) < 0.01,
            "draw each value anew": all(
                abs((kept & other).mean() - keep**2) < 0.015
                for other in (np.roll(kept, 1), np.roll(kept, 1, 0), np.roll(kept, 1024))
            ),
            "draw anew for each run": abs((kept & (second != 0)).mean() - keep**2) < 0.015,
            "use one mask for the value and the gradient": np.array_equal(first, grad),
            "draw the same from the same seed": np.array_equal(first, again),
        }
        if wrong := [fact for fact, holds in facts.items() if not holds]:
            raise y.error(AssertionError, f"with keep_prob={keep} it does not {wrong[0]}")


def _autocast(target: Target, dtype: DType) -> None:
    """Mixed types. If only float32 has a kernel, the planner rounds the operands for it."""
    x = ht.Variable("x", dtype=dtype)
    filters, matrix = (
        ht.Variable(name, _normal(*shape, seed=1), dtype=dtype)
        for name, shape in [("filters", (4, 3, 3, 3)), ("matrix", (37, 5))]
    )
    for half in ("bfloat16", "float16"):
        with ht.autocast(half):
            y = ht.batch_normalization_op(ht.conv2d_op(x, filters, 1), None, None) @ matrix
        executor = target.executor([y, *ht.gradients(y * y, [x, filters, matrix])])
        target.note(check_steps(executor, {x: _normal(2, 3, 5, 37)}, inference=False))


def _hard_batch(kind: str, dtype: DType) -> tuple[Array, Array]:
    """An input for batch norm, and the gradient of its output."""
    shape = (33, 2, 181, 181) if kind == "long_sums" else (32, 3, 23, 23)
    x, dy = _normal(*shape), _normal(*shape, seed=1)
    far = 30 if dtype in HALVES else 1e4  # beyond that, half precision cannot hold the spread
    largest = largest_number(dtype)
    outlier = x.copy()
    outlier[0, :, 0, 0] = 100 * far  # the value that a one-pass kernel would centre on
    return {
        "large_mean": (x + far, dy),
        "constant_input": (np.full(shape, FLOAT32.type(100.1)), dy),
        "long_sums": (x + 0.01003 * far, dy + 0.3),
        "outlier": (outlier, dy),
        "large_variance": (x * min(largest, 1e38) ** 0.48 * 1.5, dy),
        "small_variance": (x * 1e-3, dy),
        "large_mean_gradient": (x, dy + far / 10),
    }[kind]


def _accuracy(kind: str, target: Target, dtype: DType) -> None:
    # Enough for float32 sums that are centred and blocked, and far too little for naive ones.
    tolerance = max(default_tolerance([dtype]), 20 * default_tolerance([widened(dtype)]))
    arrays = _hard_batch(kind, dtype)
    for data_format, axis in [("NCHW", 1), ("NHWC", -1)]:
        x, dy = ht.Variable("x", dtype=dtype), ht.Variable("dy", dtype=dtype)
        scale, bias = (
            ht.Variable(name, np.linspace(low, 2, arrays[0].shape[1]), dtype=widened(dtype))
            for name, low in [("scale", 0.5), ("bias", -1)]
        )
        y = ht.batch_normalization_op(x, scale, bias, 1.0, data_format=data_format, name="bn")
        nodes = [y, *ht.gradients(y, [x, scale, bias], dy), y.save_mean, y.save_var]
        feeds: Feeds = {
            n: np.moveaxis(array, 1, axis) for n, array in zip((x, dy), arrays, strict=True)
        }
        _follow(target, nodes, iter([feeds]), tolerance)


def _masked_padding(target: Target, dtype: DType) -> None:
    """What a mask hides must not reach the statistics or the gradients, even if it is NaN."""
    x, dy, mask = (ht.Variable(name, dtype=dtype) for name in ("x", "dy", "mask"))
    scale = ht.Variable("scale", np.linspace(0.5, 2, 5), dtype=widened(dtype))
    y = ht.batch_normalization_op(x, scale, None, mask=mask, name="bn")
    kept = _normal(6, 1, 37) > 0
    feeds: Feeds = {
        x: np.where(kept, _normal(6, 5, 37), np.nan),
        dy: kept * _normal(6, 5, 37, seed=1),
    }
    nodes = [y.save_mean, y.save_var, *ht.gradients(y, [x, scale], dy)]
    _follow(target, nodes, iter([{**feeds, mask: kept}]), default_tolerance([dtype]))


# No setting has its default, and each is large enough to show in a single step.
_OPTIMIZERS: dict[str, Callable[[], optim.Optimizer]] = {
    "sgd": optim.SGDOptimizer,
    "sgd_l2": lambda: optim.SGDOptimizer(l2reg=0.25),
    "momentum": lambda: optim.MomentumOptimizer(momentum=0.7, l2reg=0.25),
    "nesterov": lambda: optim.MomentumOptimizer(momentum=0.7, nesterov=True),
    "sgd_momentum": lambda: optim.SGDOptimizer(l2reg=0.25, momentum=0.7),
    "sgd_nesterov": lambda: optim.SGDOptimizer(momentum=0.7, nesterov=True),
    "rmsprop": lambda: optim.RMSPropOptimizer(0.1, 0.7, eps=0.125, l2reg=0.25),
    "lamb": lambda: optim.LambOptimizer(0.1, 0.7, 0.8, epsilon=0.125, weight_decay=0.25),
    "adagrad": lambda: optim.AdaGradOptimizer(0.1, 0.5, eps=0.125, l2reg=0.25),
    "adam": lambda: optim.AdamOptimizer(0.1, 0.7, 0.8, epsilon=0.125, l2reg=0.25),
    "adam_defaults": optim.AdamOptimizer,
    "amsgrad": lambda: optim.AdamOptimizer(0.1, 0.7, 0.5, epsilon=0.125, amsgrad=True),
    "adamw": lambda: optim.AdamWOptimizer(0.1, 0.7, 0.8, epsilon=0.125, weight_decay=0.25),
}
_STATISTICS: dict[str, dict[str, Any]] = {
    "running_statistics": {"momentum": 0.3},
    "running_statistics_biased": {"momentum": 0.75, "unbiased_running_var": False},
    "running_statistics_average": {"momentum": None},
}
_HARD_BATCHES = (
    *("large_mean", "constant_input", "long_sums", "outlier"),
    *("large_variance", "small_variance", "large_mean_gradient"),
)

SCENARIOS: dict[str, Callable[[Target, DType], None]] = {
    **{f"update_{name}": functools.partial(_update, make) for name, make in _OPTIMIZERS.items()},
    # The limit lies between the norms of the first two gradients.
    "update_clipped": functools.partial(_update, _OPTIMIZERS["adam"], clip_norm=1000),
    "update_accumulated": functools.partial(_update, _OPTIMIZERS["momentum"], accumulate=3),
    "update_rows": _update_rows,
    "assignment": _assignment,
    "moving_average": functools.partial(_moving_average, 0.7),
    "moving_average_plain": functools.partial(_moving_average, None),
    **{name: functools.partial(_running_statistics, kind) for name, kind in _STATISTICS.items()},
    "dropout_draws": _dropout,
    "autocast": _autocast,
    **{f"batch_norm_{kind}": functools.partial(_accuracy, kind) for kind in _HARD_BATCHES},
    "batch_norm_masked_padding": _masked_padding,
}
