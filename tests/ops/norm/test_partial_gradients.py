"""A fused gradient gives the same for any subset of its inputs as for all of them together."""

import pytest
from partial_gradients import NORMS, assert_any_subset_agrees

OPTIONS = [
    {"backends": ["numpy"]},
    {"backends": ["numpy"], "optimize": False},
    {"backends": ["onednn"]},
    pytest.param({}, marks=pytest.mark.slow),
    pytest.param({"optimize": False}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("norm", NORMS)
def test_any_subset(norm, order, options):
    assert_any_subset_agrees(norm, order, **options)
