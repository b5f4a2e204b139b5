"""Any subset of a fused gradient, on a GPU."""

import pytest
from partial_gradients import assert_any_subset_agrees

import hetu_bn as ht


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "backend"),
    [("group", "cupy"), ("ghost", "cupy"), ("batch", "cupy"), ("batch", "cudnn")],
)
def test_any_subset(gpu, norm, backend):
    assert_any_subset_agrees(norm, 1, ctx=ht.gpu(0), backends=[backend])
