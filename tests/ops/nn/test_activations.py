"""Activations and softmax, against PyTorch to the second derivative."""

import numpy as np
import pytest
from against_pytorch import assert_agrees
from support import run, slots

import hetu_bn as ht
from hetu_bn.ops.math.unary import ErfOp

torch = pytest.importorskip("torch")
F = torch.nn.functional
rng = np.random.default_rng(0)
NAMES = ["relu6", "silu", "hardswish", "hardsigmoid", "mish", "softplus", "elu"]
PAIRS = {name: (getattr(ht, f"{name}_op"), getattr(F, name)) for name in NAMES}
PAIRS["erf"] = ErfOp, torch.erf
# PyTorch has no second derivative of its own hardsigmoid, and takes 1/6 in float32.
PAIRS["hardsigmoid"] = ht.hardsigmoid_op, lambda x: F.relu6(x + 3) / 6
WITH_KINKS = np.concatenate([rng.normal(0, 4, 40), [-25, -3, 0, 3, 6, 19.5, 25]])
precisions = pytest.mark.parametrize(
    ("backend", "dtype", "limit"),
    [("numpy", np.float64, 1e-10), pytest.param("numba", np.float32, 1e-5, marks=pytest.mark.slow)],
)


@precisions
@pytest.mark.parametrize("name", PAIRS)
def test_activations(name, backend, dtype, limit):
    executor = assert_agrees(*PAIRS[name], [WITH_KINKS], dtype, limit, backends=[backend])
    steps = executor.plan().steps
    assert {step.backend for step in steps if step.op_type != "ConstantOp"} == {backend}


@pytest.mark.parametrize("name", NAMES)
def test_nan_stays_and_infinity_gives_the_limit(name):
    (x,), feeds = slots(np.float32([np.nan, -np.inf, -1e4, np.inf]))
    y = PAIRS[name][0](x)
    (value, slope), _ = run([y, *ht.gradients(y, [x])], feeds, backends=["numpy"])
    low, high = -(name == "elu"), {"relu6": 6, "hardsigmoid": 1}.get(name, np.inf)
    np.testing.assert_array_equal(value, [np.nan, low, low, high])
    np.testing.assert_array_equal(slope[1:], [0, 0, high == np.inf])


@pytest.mark.parametrize(
    ("shape", "slopes"), [((4, 3), 3), ((2, 3, 1, 5), 3), ((2, 3, 4), 1), ((6,), 1)]
)
def test_prelu(shape, slopes):
    arrays = [rng.normal(size=shape).round(), rng.normal(size=slopes)]
    assert_agrees(ht.prelu_op, F.prelu, arrays, backends=["numpy"])


@precisions
@pytest.mark.parametrize("axis", [0, 1, -2])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_along_an_axis(name, axis, backend, dtype, limit):
    ours, theirs = getattr(ht, f"{name}_op"), getattr(F, name)
    x = np.random.default_rng(axis % 4).normal(size=(2, 5, 3, 4))
    pair = (lambda x: ours(x, axis=axis)), (lambda x: theirs(x, axis))
    assert_agrees(*pair, [x], dtype, limit, backends=[backend])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: ht.softmax_op(x, 1), "write axis=1"),
        (lambda x: ht.log_softmax_op(x, -1), "write axis=-1"),
        (lambda x: ht.softmax_op(x, axis=2), "axis 2 is out of range"),
        (lambda x: ht.prelu_op(x, ht.init.ones((2,))), r"weight must have shape \(1,\) or \(3,\)"),
    ],
)
def test_slips_point_at_the_users_line(make, message):
    with pytest.raises(ht.GraphError, match=f"(?s){message}.*test_activations.py"):
        make(ht.placeholder_op("x", shape=(None, 3)))
