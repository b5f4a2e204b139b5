"""The conformance table on a GPU. All of it takes long, so that needs WHOLE_TABLE=1."""

import os

import pytest

import hetu_bn as ht

# One case for each way in which a step runs.
SOME = ["relu", "softmax", "matmul", "max_pool", "embedding", "update_rows", "autocast"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ht.testing.case_names() if os.getenv("WHOLE_TABLE") else SOME)
def test_the_default_back_ends_pass(gpu, case):
    assert ht.testing.check_backend(ctx=ht.gpu(0), cases=[case]) == [case]
