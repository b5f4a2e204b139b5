"""The CPU's vectorised functions and conversions, against float64 and at special values."""

import math

import ml_dtypes
import numpy as np
import pytest

from cpu_links.jit import launch, target
from hetu_bn.kernels import ir
from hetu_bn.kernels.interpret import evaluate
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.native import chain
from hetu_bn.kernels.program import Program, Store

EXACT = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh")},
    **{name: getattr(np, f"arc{name[1:]}") for name in ir.INVERSES if name != "atan2"},
    **{name: np.vectorize(getattr(math, name), otypes=[float]) for name in ("erf", "erfc")},
}
UNITS = {"erfc": 6, "erf": 3, "tanh": 3} | dict.fromkeys(ir.INVERSES, 4)
TYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
TYPES += ["float16", ml_dtypes.bfloat16.__name__, "float32", "float64"]


def compiled(function, x):
    result = function(ir.load(0, x.dtype.name))
    out = np.empty(x.shape, result.dtype)
    task = Task(x.shape, (0,), (0,), [Operand(0, x.strides), Operand(1, out.strides)])
    chain(launch.Launch(Program([Store(1, result)]), [task], 1).bind([x, out], None))()
    return out


def samples(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    anywhere = rng.integers(0, 256, 20_000 * info.bits // 8, np.uint8).view(dtype)
    edge = math.log(info.max)
    spans = [(-1, 1), (0.5, 2), (-6, 6), (-30, 30), (edge - 1, edge + 1), (-edge - 40, 5 - edge)]
    special = [0, np.inf, np.nan, 1, info.max, info.tiny, info.smallest_subnormal]
    near = [rng.uniform(*span, 8_000) for span in spans]
    return np.concatenate([anywhere, *near, special, np.negative(special)], dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", EXACT)
def test_functions_are_right_to_a_few_units_in_the_last_place(name, dtype):
    x = samples(dtype)
    with np.errstate(all="ignore"):
        got, exact = compiled(getattr(ir, name), x), EXACT[name](x.astype(np.float64))
        rounded = exact.astype(dtype)
    special = ~np.isfinite(rounded) | (x == 0) | np.isinf(x)
    np.testing.assert_array_equal(got[special], rounded[special])
    assert (np.signbit(got) == np.signbit(rounded))[~np.isnan(rounded)].all()
    units = np.abs(got[~special] - exact[~special]) / np.spacing(
        np.nextafter(np.abs(rounded[~special]), 0)
    )
    # In float64 the reference has an error of its own.
    assert units.max() <= UNITS.get(name, 2) + (dtype == np.float64)


@pytest.mark.parametrize("in_hardware", [True, False])
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_converts_exactly(half, in_hardware, monkeypatch):
    monkeypatch.setattr(target, "CONVERTS_HALVES", in_hardware and target.CONVERTS_HALVES)
    monkeypatch.setattr(launch, "_functions", {})
    every = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = (wide[:-1] / 2 + wide[1:] / 2)[np.isfinite(wide[1:])]
        x = np.concatenate(
            [wide, ties, np.nextafter(ties, 0), samples(np.float32), [65520]], dtype="f"
        )
        pairs = [
            (compiled(lambda v: v.astype("float32"), every), wide),
            (compiled(lambda v: v.astype(every.dtype.name), x), x.astype(half)),
        ]
        for got, want in pairs:
            got, want = got.astype(np.float32), want.astype(np.float32)
            np.testing.assert_array_equal(got, want)
            assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


@pytest.mark.parametrize("source", TYPES)
@pytest.mark.slow
def test_every_cast_agrees_with_the_interpreter_and_with_numpy(source):
    values = np.array([0, 1, -1, 2.75, -2.75, 127, 200, -129, 7e4, 3e9, 1e19, np.inf, np.nan] * 3)
    with np.errstate(all="ignore"):
        x = values.astype(source)
        for dtype in TYPES:
            got = compiled(lambda v, dtype=dtype: v.astype(dtype), x)
            (want,) = evaluate([ir.load(0, source).astype(dtype)], [x])
            np.testing.assert_array_equal(got.astype(float), want.astype(float), dtype)
            defined = np.abs(x.astype(float) - 50) <= 50
            assert (got == x.astype(dtype))[defined].all(), dtype
