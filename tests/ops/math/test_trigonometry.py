"""The inverse trigonometric and hyperbolic functions, and the logarithm, at their edges."""

import numpy as np
import pytest
from support import backends_of, run, slots

import hetu_bn as ht

SLOPES = {
    "asin": (lambda x: (1 - x * x) ** -0.5, [-0.999, 0, 0.5]),
    "acos": (lambda x: -((1 - x * x) ** -0.5), [-0.999, 0, 0.5]),
    "atan": (lambda x: 1 / (1 + x * x), [-3, 0, 100]),
    "asinh": (lambda x: 1 / np.hypot(1, x), [-6e4, 0, 0.5, 300]),
    "acosh": (lambda x: (x * x - 1) ** -0.5, [1.001, 2, 6e4]),
    "atanh": (lambda x: 1 / (1 - x * x), [-0.999, 0, 0.5]),
}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", SLOPES)
def test_slopes(name, dtype):
    slope, points = SLOPES[name]
    (x,), feeds = slots(np.array(points, dtype))
    (got,), _ = run(ht.gradients(getattr(ht, f"{name}_op")(x), [x]), feeds, backends=["numpy"])
    info = np.finfo(dtype)
    expected = slope(np.longdouble(feeds[x]))
    np.testing.assert_allclose(got, expected, 4 * info.eps + 1e-13, info.smallest_subnormal)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_atan2_in_every_quadrant_and_at_zeros_and_infinities(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1, info.max, np.inf, np.nan]
    sizes = np.array([*sizes, *rng.uniform(0, 3, 100), *np.exp(rng.uniform(-80, 80, 40))], dtype)
    a = np.concatenate([sizes, -sizes])
    (y, x), feeds = slots(a[:, None], a)
    (got,), executor = run([ht.atan2_op(y, x)], feeds)
    assert backends_of(executor, "Atan2Op") == {"numba"}
    expected = np.arctan2(a[:, None], a, dtype=np.float64)
    np.testing.assert_allclose(got, expected, 3 * info.eps, info.smallest_subnormal)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


def test_atan2_has_a_gradient_at_any_distance():
    distances = np.float32([0, 1e-30, 1, 1e30])
    (y, x), feeds = slots(distances * 3, distances * -4)
    got, _ = run(ht.gradients(ht.atan2_op(y, x), [y, x]), feeds, backends=["numpy"])
    inverses = np.array([0, 1e30, 1, 1e-30])
    np.testing.assert_allclose(got, [inverses * -4 / 25, inverses * -3 / 25], 1e-6)


@pytest.mark.parametrize("backend", ["numba", "numpy"])
def test_only_a_given_eps_clamps_the_logarithm(backend):
    (x,), feeds = slots(np.float32([-1, 0, 1e-12, np.nan]))
    nodes = [ht.log_op(x), ht.log_op(x, 1e-7), *ht.gradients(ht.log_op(x), [x])]
    (plain, clamped, slope), _ = run(nodes, feeds, backends=[backend])
    np.testing.assert_allclose(plain, [np.nan, -np.inf, np.log(1e-12), np.nan], 1e-6)
    np.testing.assert_allclose(clamped, [*[np.log(1e-7)] * 3, np.nan], 1e-6)
    np.testing.assert_allclose(slope[1:3], [np.inf, 1e12], 1e-6)
    with pytest.raises(ht.NumericsError, match="LogOp"):
        run(nodes[:1], {x: [-1]}, backends=[backend], check_numerics=True)
