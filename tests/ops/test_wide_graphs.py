"""Ten times as many pieces take ten times the work to define, differentiate twice and plan."""

import sys

import numpy as np
import pytest
from support import run, slots

import hetu_bn as ht


def weights(count):
    return [ht.init.ones((4, 8)) for _ in range(count)]


def concatenation(count):
    return ht.concatenate_op(pieces := weights(count), 1), pieces


def stack(count):
    pieces = weights(count)
    return ht.concatenate_op([piece[None] for piece in pieces]), pieces


def split(count):
    x = ht.init.ones((4, count))
    return ht.sum_op([ht.split_op(x, [1], [i], [count]) for i in range(count)]), [x]


def sum_of_many(count):
    return ht.sum_op(terms := weights(count)), terms


def calls(build, count):
    """Of functions, Python's and C's."""
    made = 0

    def note(frame, event, argument):
        nonlocal made
        made += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        y, sources = build(count)
        slopes = ht.gradients(y * y, sources)
        curvatures = ht.gradients([slope * slope for slope in slopes], sources)
        ht.Executor([*slopes, *curvatures], backends=["numpy"]).plan()
    finally:
        sys.setprofile(None)
    return made


@pytest.mark.parametrize("build", [concatenation, stack, split, sum_of_many])
def test_work_is_linear(build):
    calls(build, 2)  # whatever is made on first use
    assert calls(build, 150) < 11 * calls(build, 15)


def test_each_piece_of_a_concatenation_gets_its_own_gradient():
    rng = np.random.default_rng(0)
    (a, b, empty), feeds = slots(*(rng.normal(size=(2, size)) for size in (3, 1, 0)))
    y = ht.concatenate_op([a, empty, b, a], -1) ** 3 * np.arange(7)
    ht.testing.check_gradients(y, feeds, [a, b], order=3, backends=["numpy"])


def test_the_gradient_of_many_slices_writes_each_value_a_few_times():
    def written(count):
        x = ht.init.ones((4, count, 8))
        terms = [ht.tanh_op(x[:, i]) for i in range(count)]
        plan = ht.Executor(ht.gradients([*terms, x * x], [x]), backends=["numpy"]).plan()
        return sum(value.size for step in plan.steps for value in step.results)

    assert written(100) < 11 * written(10)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("numba", marks=pytest.mark.slow)])
def test_slices_that_repeat_overlap_or_leave_gaps_get_the_right_gradient(backend):
    rng, joined = np.random.default_rng(0), 0
    for _ in range(40):
        (x,), feeds = slots(rng.integers(-9, 9, (3, 12, 2)).astype(np.float32))
        keys = [np.s_[:, 2 * i : 2 * i + 2] for i in rng.integers(0, 6, rng.integers(2, 7))]
        keys += [np.s_[...]] * rng.integers(0, 4)
        keys += [[np.s_[:, 1:4]], [np.s_[1:]], [np.s_[:, 3:3]], [], [], []][rng.integers(0, 6)]
        keys = [keys[i] for i in rng.permutation(len(keys))]
        expected = np.zeros_like(feeds[x])
        for weight, key in enumerate(keys, 1):
            expected[key] += 2 * weight * feeds[x][key]
        terms = [x[key] ** 2 * weight for weight, key in enumerate(keys, 1)]
        (got,), executor = run(ht.gradients(terms, [x]), feeds, backends=[backend])
        np.testing.assert_array_equal(got, expected)
        joined += "ConcatenateOp" in {step.op_type for step in executor.plan().steps}
    assert joined > 5
