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
