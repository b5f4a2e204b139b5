"""Each kind of kernel is right, and gives the same bits in each run, on any team and target."""

import numpy as np
import pytest
from support import error, run, slots

import hetu_bn as ht
from cpu_links import cores
from cpu_links.jit import sharing, target
from cpu_links.jit.convolution.winograd import blocks
from cpu_links.jit.table import Table


def convolution(**settings):
    return lambda x, w: ht.conv_op(x, w, **settings)


def norm(x, scale):
    return ht.tanh_op(ht.batch_normalization_op(x, scale, None, training=True))


def pool(x):
    return ht.avg_pool_op(ht.max_pool_op(x, 3, stride=2, padding=1), 2, stride=1)


# A function, the shapes of its inputs, and the implementation that must run it.
LAYERS = {
    "direct": (convolution(stride=2, padding=1), [(3, 24, 21, 19), (72, 24, 3, 3)], "direct"),
    "wide filter": (convolution(), [(1, 200, 5, 4), (400, 200, 1, 1)], "direct"),
    "grouped": (convolution(groups=3, padding=1), [(2, 36, 9, 11), (60, 12, 3, 3)], "direct"),
    "depthwise": (convolution(groups=40, padding=2), [(2, 40, 17, 9), (40, 1, 5, 5)], "depthwise"),
    "winograd": (convolution(padding=1), [(5, 16, 30, 35), (20, 16, 3, 3)], "winograd"),
    "wide winograd": (convolution(padding=1), [(3, 72, 15, 16), (104, 72, 3, 3)], "winograd"),
    "1-D winograd": (convolution(padding=2), [(3, 120, 99), (112, 120, 5)], "winograd"),
    "3-D winograd": (convolution(padding=1), [(3, 16, 6, 15, 16), (20, 16, 3, 3, 3)], "winograd"),
    "planes": (norm, [(3, 5, 37, 41), (5,)], "planes"),
    "columns": (norm, [(700, 75), (75,)], "columns"),
    "few rows": (norm, [(40, 1100), (1100,)], "columns"),
    "product": (ht.matmul_op, [(130, 300), (300, 75)], "blocked"),
    "deep product": (ht.matmul_op, [(9, 5000), (5000, 20)], "blocked"),
    "batched product": (ht.batch_matmul_op, [(5, 3, 33, 17), (5, 1, 17, 49)], "blocked"),
    "pooling": (pool, [(3, 20, 25, 22)], "windows"),
}


def check(name, threads, monkeypatch):
    """Returns the largest team that any launch asked for."""
    monkeypatch.setattr(cores, "logical", lambda: 64)
    monkeypatch.setattr(sharing, "_GRAIN", 64)
    monkeypatch.setattr(sharing, "_PIECE", 128)
    monkeypatch.setattr(blocks, "_WORKER_BYTES", 1 << 12)
    teams, call = [], Table.__call__
    monkeypatch.setattr(
        Table, "__call__", lambda t: teams.extend(row.split.workers for row in t.rows) or call(t)
    )
    (layer, shapes, implementation), rng = LAYERS[name], np.random.default_rng(0)
    arrays, results = [rng.standard_normal(shape, np.float32) for shape in shapes], []
    for dtype, backend in (np.float64, "numpy"), (np.float32, "numba"):
        inputs, feeds = slots(*(array.astype(dtype) for array in arrays))
        y = layer(*inputs)
        nodes = [y, *ht.gradients(y, inputs, y)]
        values, executor = run(nodes, feeds, backends=[backend], num_threads=threads)
        results.append(values)
    steps = executor.plan().steps
    assert {step.backend for step in steps} == {"numba"}
    assert implementation in {step.implementation for step in steps if step.nodes}
    assert max(map(error, *reversed(results))) < 1e-5
    for _ in range(3):
        assert all(map(np.array_equal, executor.run(feed_dict=feeds), results[1]))
    return max(teams)


@pytest.mark.parametrize("threads", [1, 3, 8, 64])
@pytest.mark.parametrize("name", LAYERS)
def test_teams(name, threads, monkeypatch):
    assert 0.7 * threads < check(name, threads, monkeypatch) <= threads


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("sizes", ["AVX2", "AVX512", "NEON"])
def test_targets(sizes, name, monkeypatch):
    monkeypatch.setattr(target, "current", getattr(target, sizes))
    assert check(name, 3, monkeypatch) == 3


@pytest.mark.parametrize("threads", [16, 96])
@pytest.mark.parametrize(("width", "size"), [(64, 56), (256, 14), (512, 8), (1024, 8)])
def test_a_large_team_keeps_winograd_and_takes_little_more_memory(width, size, threads):
    x, dy = (ht.placeholder_op(name, shape=(64, width, size, size)) for name in ("x", "dy"))
    weight = ht.placeholder_op("weight", shape=(width, width, 3, 3))
    y = ht.conv_op(x, weight, padding=1)
    nodes = [y, *ht.gradients(y, [x, weight], dy)]
    one, many = (ht.Executor(nodes, num_threads=count).plan() for count in (1, threads))
    assert [s.implementation for s in many.steps if "Conv" in s.op_type] == ["winograd"] * 3
    assert many.peak_bytes <= 1.15 * one.peak_bytes + threads * 320_000
