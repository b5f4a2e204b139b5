"""Ops on integers, each beside NumPy's, and values at the edges of what floats and types hold."""

import operator

import numpy as np
from support import run, slots

import hetu_bn as ht
from hetu_bn.ops.math.division import FmodOp, TruncDivideOp
from hetu_bn.ops.shape.scatter import scatter

TYPES = ["int64", "uint64", "int32", "uint32", "int16", "uint16", "int8", "uint8"]
SHAPE = (23, 37)
PLACES = np.random.default_rng(0).integers(0, SHAPE[1], SHAPE)


def values(dtype, seed, shape=SHAPE):
    """Next to powers of two, where floats round and integers wrap, and anywhere."""
    rng = np.random.default_rng(seed)
    bits = rng.choice([0, 0, 1, 3, 7, 8, 15, 16, 24, 25, 31, 32, 53, 54, 62, 63], shape)
    near = (np.uint64(1) << bits.astype("u8")) + rng.integers(-2, 3, shape).astype("u8")
    anywhere = rng.integers(0, 2**64, shape, "u8")
    return np.choose(rng.integers(0, 5, shape), [near, near, -near, -near, anywhere]).astype(dtype)


def large(x):
    """The node's or array's largest value but two: no float holds that of a wide type."""
    return int(np.iinfo(x.dtype).max) - 2


def widest(x):
    return x.astype("u8" if x.dtype == "u8" else "i8")


def added_at(a, b):
    result = a.copy()
    np.add.at(result.reshape(-1), PLACES, b)
    return result


def put_at(a, b):
    result = a.copy()
    result.reshape(-1)[PLACES[0]] = b[0, 0]
    return result


def places(a):
    return ht.zeroslike_op(a).astype("i8") + PLACES


def same(function):
    return function, function


ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift"]
RELATIONS = ["eq", "ne", "lt", "le", "gt", "ge"]
BINARY = {name: getattr(operator, name) for name in ARITHMETIC + RELATIONS}

# By name: a function of two nodes, and the same of two arrays.
ELEMENTWISE = {
    **{name: same(f) for name, f in BINARY.items()},
    **{f"{name} 3": same(lambda a, b, f=f: f(a, 3)) for name, f in BINARY.items()},
    **{f"large {name}": same(lambda a, b, f=f: f(large(a), a)) for name, f in BINARY.items()},
    "array": same(lambda a, b: a * np.arange(SHAPE[1], dtype="u1") + [1] * SHAPE[1]),
    "NumPy scalar": same(lambda a, b: np.uint32(2**31 + 1) - a),
    "opposite": same(lambda a, b: -a),
    "invert": same(lambda a, b: ~a),
    "abs": same(lambda a, b: abs(a)),
    "short shifts": same(lambda a, b: (a << (b & 7)) ^ (a >> (b & 7))),
    "powers": same(lambda a, b: a**0 + a**1 + a**2 + a**7),
    "beyond the type": same(lambda a, b: (a < 2**64) & (a != -(2**63) - 1) & ~(a > 2**70)),
    "fmod": (FmodOp, np.fmod),
    "towards zero": (TruncDivideOp, lambda a, b: (a - np.fmod(a, b)) // b),
    "sign": (lambda a, b: ht.sign_op(a), lambda a, b: np.sign(a)),
    "floor": (lambda a, b: ht.floor_op(a), lambda a, b: np.floor(a)),
    "relu": (lambda a, b: ht.relu_op(a) + ht.relu6_op(b), lambda a, b: a.clip(0) + b.clip(0, 6)),
    "maximum": (ht.max_op, np.maximum),
    "minimum": (ht.min_op, np.minimum),
    "clamp": (
        lambda a, b: ht.clamp_op(a, min=-(2**70), max=large(a)) ^ ht.clamp_op(b, min=large(a)),
        lambda a, b: a.clip(None, large(a)) ^ b.clip(large(a)),
    ),
    "where": (lambda a, b: ht.where_op(a < b, a, b), np.minimum),
    "masked fill": (
        lambda a, b: ht.masked_fill_op(a, a < b, large(a)),
        lambda a, b: np.where(a < b, large(a), a),
    ),
    "where const": (
        lambda a, b: ht.where_const_op(b, a, large(a)),
        lambda a, b: np.where(b, a, large(a)),
    ),
    "full like": (
        lambda a, b: ht.full_like_op(a, large(a)),
        lambda a, b: np.full_like(a, large(a)),
    ),
    "bool_op": (
        lambda a, b: ht.bool_op(a, val=large(a), cond=1),
        lambda a, b: np.float32(a < large(a)),
    ),
    "Hetu's constants": (
        lambda a, b: ht.minus_byconst_op(ht.mul_byconst_op(ht.addbyconst_op(a, 1), 3), large(a)),
        lambda a, b: large(a) - (a + 1) * 3,
    ),
    "casts": same(lambda a, b: a.astype("i4").astype("i8") + b.astype("u8").astype("i8")),
}
POWERS = {
    "power": same(lambda a, b: a ** (b & large(b))),
    "power of 3": (lambda a, b: ht.const_pow_op(b & 63, 3), lambda a, b: 3 ** (b & 63)),
}
OTHERS = {
    "sum": (lambda a, b: a.sum(0), lambda a, b: widest(a).sum(0)),
    "product": (lambda a, b: ht.reduce_mul_op(a | 1, 1), lambda a, b: widest(a | 1).prod(1)),
    "cumsum": (lambda a, b: a.cumsum(1), lambda a, b: widest(a).cumsum(1)),
    "extremes": same(lambda a, b: a.max(1) - b.T.min(0)),
    "argmax": same(lambda a, b: a.argmax(1)),
    "matmul": same(lambda a, b: a @ b.T),
    "matmul by an array": same(lambda a, b: a @ PLACES.T.astype("u1")),
    "addmm": (lambda a, b: ht.addmm_op(a[:, :1], a, b.T), lambda a, b: a[:, :1] + a @ b.T),
    "pad": (
        lambda a, b: ht.pad_op(a, [(1, 2), (0, 3)], constant_values=large(a)),
        lambda a, b: np.pad(a, [(1, 2), (0, 3)], constant_values=a.dtype.type(large(a))),
    ),
    "concatenate": (lambda a, b: ht.concat_op(a, b, 1), lambda a, b: np.concatenate([a, b], 1)),
    "index": same(lambda a, b: a[::-2, PLACES[0]]),
    "gather": (
        lambda a, b: ht.gather_op(a, 1, PLACES),
        lambda a, b: np.take_along_axis(a, PLACES, 1),
    ),
    "add at": (lambda a, b: scatter(a, places(a), b, accumulate=True), added_at),
    "put at": (lambda a, b: scatter(a, places(a)[0], b[0, 0]), put_at),
}


def assert_exact(cases, arrays, **options):
    """Each case gives NumPy's values, in NumPy's type. Returns the executor."""
    nodes, feeds = slots(*arrays)
    got, executor = run([ours(*nodes) for ours, _ in cases.values()], feeds, **options)
    for value, (name, (_, numpys)) in zip(got, cases.items(), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(value, numpys(*arrays), name, strict=True)
    return executor
