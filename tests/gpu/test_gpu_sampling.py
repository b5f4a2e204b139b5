"""Random values on the GPU."""

import numpy as np
from support import backends_of, run

import hetu_bn as ht


def test_the_gpu_draws_what_the_cpu_draws(gpu):
    shape = (5, 3, 37)
    nodes = [
        ht.normal_sample_op(shape, 3, 2),
        ht.uniform_sample_op(shape, -1, 4),
        ht.randint_sample_op(shape, -2, 5),
    ]
    _, on_gpu = run(nodes, seed=0, ctx=ht.gpu(0))
    _, on_cpu = run(nodes, seed=0, backends=["numpy"])
    assert backends_of(on_gpu, "RandomValuesOp") == {"cupy"}
    for got, want in zip(on_gpu.run(), on_cpu.run(), strict=True):
        np.testing.assert_allclose(got.asnumpy(), want.asnumpy(), atol=1e-5)
