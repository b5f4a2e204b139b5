"""Promises that no single step shows: random draws, bad indices, and batch norm's accuracy."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import hetu_bn as ht
from hetu_bn.core.dtypes import FLOAT32, HALVES, Array, DType, widened
from hetu_bn.graph.node import Op
from hetu_bn.testing.backends import Mismatch, difference
from hetu_bn.testing.report import Target
from hetu_bn.testing.rounding import default_tolerance, largest_number

Feeds = Mapping[Op, Any]


def _normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape)


def _follow(target: Target, nodes: Sequence[Op], feeds: Feeds, tolerance: float) -> None:
    """A run's results and variables must be NumPy's."""
    tested = target.executor(nodes)
    reference = ht.Executor(nodes, ctx=ht.cpu(), seed=0, backends=["numpy"], optimize=False)
    got, expected = (e.run("default", None, feeds, True, False) for e in (tested, reference))
    target.note(tested.plan())
    state, right = tested.state_dict(), reference.state_dict()
    checks = [*zip([node.name for node in nodes], got, expected, strict=True)]
    for name, value, exact in checks + [(key, state[key], right[key]) for key in right]:
        if problem := difference(value, exact, tolerance):
            steps = (step.op_type for step in tested.plan().steps if target.covers(step))
            raise Mismatch(f"after {', '.join(dict.fromkeys(steps))}, {name} holds {problem}")


def _is_white(draws: Array) -> bool:
    """Whether no value follows from the one at some distance, to 7 standard deviations."""
    flat = (draws.ravel() - draws.mean()) / draws.std()
    correlations = np.fft.irfft(np.abs(np.fft.rfft(flat)) ** 2)[1:] / flat.size
    return bool(np.abs(correlations).max() < 7 * (2 / flat.size) ** 0.5)


def _dropout(target: Target, dtype: DType) -> None:
    """A back end may draw other numbers than NumPy, so this checks what any draw must satisfy."""
    x = ht.Variable("x", dtype=dtype)
    feeds: Feeds = {x: np.ones((512, 384))}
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
            "draw each value anew": _is_white(kept),
            "draw anew for each run": abs((kept & (second != 0)).mean() - keep**2) < 0.015,
            "use one mask for the value and the gradient": np.array_equal(first, grad),
            "draw the same from the same seed": np.array_equal(first, again),
        }
        if wrong := [fact for fact, holds in facts.items() if not holds]:
            raise y.error(Mismatch, f"with keep_prob={keep} it does not {wrong[0]}")


def _samples(target: Target, dtype: DType) -> None:
    x = ht.Variable("x", dtype=dtype)
    feeds: Feeds = {x: np.ones((512, 384))}
    for y, mean, variance, kurtosis in [
        (ht.normal_sample_op(x, 2, 3), 2, 9, 3),
        (ht.uniform_sample_op(x, -1, 5), 2, 3, 1.8),
        (ht.randint_sample_op(x, -1, 2), 0, 2 / 3, 1.5),
    ]:
        executor, twin = (target.executor([y]) for _ in range(2))
        first, second, again = (
            (e.run("default", None, feeds, True)[0].astype(np.float64) - mean) / variance**0.5
            for e in (executor, executor, twin)
        )
        target.note(executor.plan())
        facts = {
            "draw each value anew, in each run": _is_white(np.stack([first, second])),
            "have that mean": abs(first.mean()) < 0.025,
            "have that spread": abs((first**2).mean() - 1) < 0.035,
            "have that distribution": abs((first**4).mean() - kurtosis) < 0.25,
            "draw the same from the same seed": np.array_equal(first, again),
        }
        if wrong := [fact for fact, holds in facts.items() if not holds]:
            raise y.error(Mismatch, f"it does not {wrong[0]}")


def _bad_indices(target: Target, dtype: DType) -> None:
    """A label or an index that is out of range must raise, and not give some number."""
    x, index = ht.Variable("x", dtype=dtype), ht.Variable("index")
    users = ht.one_hot_op(index, 5), ht.embedding_lookup_op(x, index)
    for y in (*users, ht.softmaxcrossentropy_sparse_op(x, index)):
        executor = target.executor([y])
        for bad in (4, 5, -2, 0.5, np.nan):
            try:
                executor.run("default", None, {x: np.ones((5, 5)), index: [0, 1, 2, 3, bad]}, True)
            except ht.LabelError:
                if bad != 4:
                    continue
                raise
            if bad != 4:
                raise y.error(Mismatch, f"it raises no LabelError for {bad} with 5 classes")
            target.note(executor.plan())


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
        _follow(target, nodes, feeds, tolerance)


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
    _follow(target, nodes, {**feeds, mask: kept}, default_tolerance([dtype]))


_HARD_BATCHES = (
    *("large_mean", "constant_input", "long_sums", "outlier"),
    *("large_variance", "small_variance", "large_mean_gradient"),
)

SCENARIOS: dict[str, Callable[[Target, DType], None]] = {
    "dropout_draws": _dropout,
    "sample_draws": _samples,
    "bad_indices": _bad_indices,
    **{f"batch_norm_{kind}": functools.partial(_accuracy, kind) for kind in _HARD_BATCHES},
    "batch_norm_masked_padding": _masked_padding,
}
