"""Integers are exact in every op, with NumPy's meaning."""

import itertools
import operator

import numpy as np
import pytest
from integer_cases import (
    BINARY,
    ELEMENTWISE,
    OTHERS,
    POWERS,
    RELATIONS,
    TYPES,
    assert_exact,
    same,
    values,
)
from support import quick_first, run, slots

import hetu_bn as ht
from hetu_bn.ops.math.division import FmodOp
from hetu_bn.ops.math.integers import IntegerPowOp
from hetu_bn.ops.shape.scatter import scatter

BIG = np.array([2**24 + 1, 123456789, 2**53 + 1, -(2**63) + 1])


@pytest.mark.parametrize("backend", ["numpy", "onednn"])
@pytest.mark.parametrize("dtype", TYPES)
def test_every_op_is_numpys(dtype, backend):
    arrays = values(dtype, 0), values(dtype, 1)
    executor = assert_exact(ELEMENTWISE | POWERS | OTHERS, arrays, backends=[backend])
    assert "onednn" not in {step.backend for step in executor.plan().steps}  # it has only floats


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
def test_every_generated_kernel_is_numpys(dtype):
    arrays = values(dtype, 2), values(dtype, 3)
    steps = assert_exact(ELEMENTWISE | POWERS, arrays).plan().steps
    assert {step.backend for step in steps if step.op_type != "ConstantOp"} == {"numba"}
    assert_exact(OTHERS, arrays)


@pytest.mark.parametrize("backend", quick_first(["numpy", "numba"], 1))
def test_two_types_meet_as_in_numpy(backend):
    types = [*TYPES, "bool"] if backend == "numpy" else ["int64", "uint64", "int8", "bool"]
    for pair in itertools.permutations(types, 2):
        names = [*RELATIONS, "add", "sub", "mul", "floordiv", "mod"]
        if np.result_type(*pair).kind != "f":
            names += ["and_", "lshift", "rshift"]
        arrays = values(pair[0], 4), values(pair[1], 5)
        assert_exact({name: same(BINARY[name]) for name in names}, arrays, backends=[backend])


@pytest.mark.parametrize("backend", quick_first(["numpy", "numba"], 1))
@pytest.mark.parametrize("dtype", ["int64", "uint64", "int32"])
def test_max_pooling_picks_an_integer_as_it_is(dtype, backend):
    data = values(dtype, 10, (2, 3, 8, 7))
    distinct, ranks = np.unique(data, return_inverse=True)
    inputs, feeds = slots(data, np.float32(ranks).reshape(data.shape))
    for window in {}, {"padding": (1, 0), "dilation": (1, 2), "stride": 2, "ceil_mode": True}:
        nodes = [ht.max_pool_op(x, (3, 2), **window) for x in inputs]
        (got, best), _ = run(nodes, feeds, backends=[backend])
        np.testing.assert_array_equal(got, distinct[best.astype(int)], strict=True)


def test_a_mask_and_an_int_give_int64():
    cases = {"sum": same(lambda a: 1 - a * 3), "power": same(lambda a: a**3 + 2**53)}
    assert_exact(cases, [np.array([True, False])], backends=["numpy"])


def test_a_counter_counts_on():
    count = ht.Variable("count", BIG, trainable=False, dtype=np.int64)
    executor = ht.Executor([ht.assign_op(count, count + 1)])
    for _ in range(3):
        executor.run()
    assert executor.state_dict()["count"].tolist() == (BIG + 3).tolist()


def test_feeds_assignments_and_results_keep_every_digit():
    slot = ht.placeholder_op("slot", dtype=np.int64)
    kept = ht.Variable("kept", [0] * 4, trainable=False, dtype=np.int64)
    executor = ht.Executor([slot[2], ht.assign_op(kept, BIG.tolist())])
    third, _ = executor.run(feed_dict={slot: BIG.tolist()})
    assert int(third) == third.item() == 2**53 + 1 and f"{third:d}" == str(2**53 + 1)
    assert executor.state_dict()["kept"].tolist() == BIG.tolist()


@pytest.mark.parametrize("backend", ["numba", "numpy"])
def test_a_float_from_integers_is_rounded_only_once(backend):
    (ids,), feeds = slots(BIG[:2])
    functions = [lambda x: x - 123456788.0, lambda x: x % 10.0, lambda x: x / 7, lambda x: x**-1]
    nodes = [*(f(ids) for f in functions), ht.sin_op(ids), ids + np.array([0.5])]
    *got, precise = run(nodes, feeds, backends=[backend])[0]
    for value, f in zip(got, [*functions, np.sin], strict=True):
        np.testing.assert_array_equal(value, np.float32(f(np.float64(BIG[:2]))), strict=True)
    assert precise.tolist() == [2**24 + 1.5, 123456789.5]
    assert (ids.astype("u1") - np.array([0.5])).dtype == np.float32


@pytest.mark.parametrize(
    "function",
    [ht.softmax_op, ht.instance_normalization2d_op, lambda x: ht.group_normalization_op(x, 1)],
)
def test_ops_that_ignore_an_offset_ignore_a_large_one(function):
    (x,), feeds = slots(np.arange(6).reshape(1, 1, 2, 3))
    (far, near), _ = run([function(x + 2**40), function(x * 1.0)], feeds, backends=["numpy"])
    np.testing.assert_allclose(far, near, 1e-6, strict=True)


def test_hetus_float32_constants_give_way_to_large_integers():
    nodes = [ht.full_op([1], 2**53 + 1), ht.arange_op(2**60, 2**60 + 5, 2), ht.arange_op(0, 2)]
    (full, steps, small), _ = run(nodes, backends=["numpy"])
    assert full.tolist() == [2**53 + 1] and steps.tolist() == [2**60, 2**60 + 2, 2**60 + 4]
    assert small.dtype == ht.full_op([1], 2**24).dtype == np.float32
    with pytest.raises(ht.ShapeError, match="node.argmax gives int64"):
        ht.argmax_op(ht.placeholder_op("x", shape=[2**24 + 2]))


def test_the_norm_of_the_lowest_integer():
    (x,), feeds = slots(np.int8([-128, 1]))
    got, _ = run([ht.norm_op(x, 0, p) for p in (1, np.inf)], feeds, backends=["numpy"])
    assert np.ravel(got).tolist() == [129, 128]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 256,
        lambda x: x * -1,
        lambda x: x // 2**70,
        lambda x: ht.clamp_op(x, min=256),
        lambda x: ht.full_like_op(x, -1),
        lambda x: ht.pad_op(x, [(1, 1)], constant_values=0.5),
        lambda x: ht.pad_op(x, [(1, 1)], constant_values=-np.inf),
    ],
)
def test_a_number_that_the_type_cannot_hold_is_refused(use):
    with pytest.raises(ht.GraphError, match="an integer from 0 to 255 beside uint8"):
        use(ht.placeholder_op("x", dtype=np.uint8))


def test_floats_have_no_bits_to_shift():
    with pytest.raises(ht.GraphTypeError, match="must be integers.*float32"):
        operator.lshift(ht.placeholder_op("x"), 1)


@pytest.mark.parametrize("backend", ["numba", "numpy"])
def test_a_negative_power_of_an_integer_is_an_error(backend):
    (base, exponent), feeds = slots(np.int8([2, -1, -1, 1, 0]), np.int8([-1, -3, -2, -5, 0]))
    with pytest.raises(ht.LabelError, match="no negative power such as -1"):
        run([base**exponent], feeds, backends=[backend])
    (truncated,), _ = run([IntegerPowOp(base, exponent)], feeds, backends=[backend])
    assert truncated.tolist() == [0, -1, 1, 1, 1]


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_divide_as_in_numpy(dtype, backend):
    sizes = np.array([0, 0.1, 1, 3, 7.5, 2**24 + 2, 1e30, 1e-30, np.inf, np.nan], dtype)
    a = np.concatenate([sizes, -sizes])
    nodes, feeds = slots(a[:, None], a)
    pairs = [same(operator.floordiv), same(operator.mod), (FmodOp, np.fmod)]
    got, _ = run([ours(*nodes) for ours, _ in pairs], feeds, backends=[backend])
    for value, (_, numpys) in zip(got, pairs, strict=True):
        with np.errstate(all="ignore"):
            expected = numpys(a[:, None], a)
        np.testing.assert_array_equal(value, expected, strict=True)
        assert (np.signbit(value) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize(
    "function",
    [
        operator.mod,
        FmodOp,
        lambda a, b: (a * b).cumsum(0) * a.cumsum().reshape(3, 4),
        lambda a, b: scatter(a, (b > 0).astype("i8") * 5, b * b) ** 2,
        lambda a, b: scatter(a, (b > 0).astype("i8") * 5, b * b, accumulate=True) ** 2,
    ],
)
def test_the_same_ops_on_floats_have_gradients(function):
    rng = np.random.default_rng(0)
    nodes, feeds = slots(rng.normal(size=(3, 4)) * 5, rng.normal(size=4))
    ht.testing.check_gradients(function(*nodes), feeds, nodes, order=2, backends=["numpy"])
