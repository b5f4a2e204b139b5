"""The initializers that take a gain and a mode."""

import numpy as np
import pytest
from support import run

import hetu_bn as ht

SHAPE = (100, 40, 3, 3)


@pytest.mark.parametrize("mode, fan", [("fan_in", 360), ("fan_out", 900), ("avg", 630)])
def test_general_xavier(mode, fan):
    nodes = [
        ht.init.general_xavier_normal(SHAPE, 5, mode),
        ht.init.GenGeneralXavierNormal(5, mode)(SHAPE),
        ht.init.general_xavier_uniform(SHAPE, 5, mode),
        ht.init.GenGeneralXavierUniform(5, mode)(SHAPE),
    ]
    values, _ = run(nodes, seed=0)
    np.testing.assert_allclose([v.var() * fan for v in values], [5, 5, 5 / 3, 5 / 3], 0.03)
    np.testing.assert_allclose([abs(v).max() for v in values[2:]], np.sqrt(5 / fan), 1e-3)


@pytest.mark.parametrize(
    "shape, gain, mode, culprit",
    [(SHAPE, 1, "sum", "mode"), (SHAPE, -1, "avg", "gain"), ((4,), 1, "avg", "shape")],
)
def test_bad_arguments(shape, gain, mode, culprit):
    with pytest.raises(ht.GraphError, match=f"{culprit} must be"):
        ht.init.general_xavier_normal(shape, gain, mode)


@pytest.mark.parametrize(
    "make, fan_in, fan_out",
    [
        (lambda init: ht.layers.Linear(400, 50, init), 400, 50),
        (lambda init: ht.layers.Linear(400, 50, init, weight_transpose=True), 400, 50),
        (lambda init: ht.layers.Conv1d(200, 40, 3, initializer=init), 600, 120),
        (lambda init: ht.layers.Conv2d(240, 40, 3, initializer=init, groups=4), 540, 90),
        (lambda init: ht.layers.ConvTranspose2d(120, 20, 3, initializer=init), 1080, 180),
        (lambda init: ht.layers.ConvTranspose2d(120, 40, 3, initializer=init, groups=2), 540, 180),
    ],
)
def test_a_layer_passes_its_true_fans(make, fan_in, fan_out):
    variances = {
        ht.init.he_normal: 2 / fan_in,
        ht.init.GenLecunUniform(): 1 / fan_in,
        ht.init.xavier_uniform: 2 / (fan_in + fan_out),
        ht.init.GenGeneralXavierNormal(1, "fan_out"): 1 / fan_out,
        lambda shape, name: 3 * ht.init.he_uniform(shape, name): 18 / fan_in,
    }
    values, _ = run([make(init).weight_var for init in variances], seed=0, backends=["numpy"])
    np.testing.assert_allclose([v.var() for v in values], list(variances.values()), 0.04)


def test_a_layers_fans_do_not_outlast_it():
    ht.layers.Linear(400, 50, ht.init.he_normal)
    (value,), _ = run([ht.init.he_normal((400, 50))], seed=0)
    assert value.var() == pytest.approx(2 / 50, rel=0.04)
