"""The conformance table on a GPU.

Compiling its kernels takes long, so all of it needs WHOLE_TABLE=1. EFFORT and DTYPE are passed on.
"""

import os

import pytest

import hetu_bn as ht

# One case for each way in which a step runs.
SOME = ["relu", "softmax", "matmul", "max_pool", "embedding", "update_rows", "conv_layer"]
PROMISES = [name for name in ht.testing.case_names() if name.startswith("device_")]
OTHERS = [name for name in ht.testing.case_names() if name not in PROMISES]


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHERS if os.getenv("WHOLE_TABLE") else SOME)
def test_the_default_back_ends_pass(gpu, case):
    effort = float(os.getenv("EFFORT", "0.1"))
    dtype = os.getenv("DTYPE", "float32")
    assert ht.testing.check_backend(ctx=ht.gpu(0), dtype=dtype, cases=[case], effort=effort) == [
        case
    ]


@pytest.mark.slow
def test_it_keeps_the_promises_of_a_device(gpu_at_any_pace):
    assert ht.testing.check_backend(ctx=ht.gpu(0), cases=PROMISES) == []
