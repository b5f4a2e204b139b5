"""A thread that is done takes work from its neighbour, and no result shows who did what."""

import numpy as np
import pytest
from support import error, run, slots

import hetu_bn as ht
from cpu_links import openmp
from cpu_links.jit import compiler, team, tiling
from cpu_links.jit.emitter import Emitter, integer

PIECES = 5


def late_thread_kernel():
    """Thread 0 starts once the others are done. Each piece counts its runs, and notes by whom."""
    code = Emitter()
    own = team.Team(code)
    with code.when(own.thread.eq(0)):
        own.barrier()
    for owner in own.owners():
        with code.loop(0, PIECES) as each, own.piece():
            at = code.load(own.words) + (owner * PIECES + each.index) * 16
            code.atomic("add", at, integer(1))
            code.store(at + 8, own.thread)
    with code.when(own.thread):
        own.barrier()
    own.finish()
    return compiler.compile_function(code.source())


@pytest.mark.skipif(openmp.runtime() is None, reason="needs OpenMP")
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_late_threads_pieces_go_to_its_neighbour_once_in_each_launch(threads):
    log = np.zeros((threads, PIECES, 2), np.int64)
    call = team.launch(late_thread_kernel(), team.record([log.ctypes.data], threads), threads)
    for launches in (1, 2, 3):
        call()
        assert (log[..., 0] == launches).all()
        assert (log[0, :, 1] == threads - 1).all()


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
