"""A thread that is done takes work from its neighbour, and no result shows who did what."""

import numpy as np
import pytest
from support import error, run, slots

import hetu_bn as ht
from cpu_links.jit import tiling


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize(("kernel", "groups"), [(1, 1), (3, 1), (3, 24)])
def test_every_run_gives_the_same_bits(monkeypatch, threads, kernel, groups):
    monkeypatch.setattr(tiling, "_PART_ELEMENTS", 1024)
    monkeypatch.setattr(tiling, "_PART_ROWS", 16)
    cuts, tile = [], tiling.tile
    monkeypatch.setattr(tiling, "tile", lambda *args: cuts.append(tile(*args)) or cuts[-1])
    rng = np.random.default_rng(0)
    shapes = (5, 24, 31, 35), (24, 24 // groups, kernel, kernel), (5, 24, 31, 35)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def layer(arrays, **options):
        (x, weight, dy), feeds = slots(*arrays)
        h = ht.conv_op(x, weight, padding=kernel // 2, groups=groups)
        y = ht.tanh_op(ht.batch_normalization_op(h, None, None, training=True) + x)
        return *run([y, *ht.gradients(y, [x, weight], dy)], feeds, **options), feeds

    wanted, *_ = layer(map(np.float64, arrays), backends=["numpy"])
    first, executor, feeds = layer(arrays, num_threads=threads)
    assert {step.backend for step in executor.plan().steps if "Conv" in step.op_type} == {"numba"}
    assert max(cut.parts for cut in cuts) > threads
    assert max(map(error, first, wanted)) < 1e-5
    for _ in range(10):
        again = executor.run(feed_dict=feeds, convert_to_numpy_ret_vals=True)
        assert all(map(np.array_equal, again, first))
