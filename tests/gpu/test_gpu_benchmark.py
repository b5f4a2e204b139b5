"""The GPU benchmark at a toy size, so that no GPU time goes on finding its bugs."""

import functools
import importlib
import operator
import os
import pickle
import time
from types import SimpleNamespace

import pytest

from benchmarks import deadline, networks

pytestmark = pytest.mark.slow


def two_layers(layers, x, per_pixel):
    x = layers.relu(layers.norm(layers.conv(x, 3, 8, 3), 8))
    return layers.conv(x, 8, 2, 1, bias=True) if per_pixel else layers.linear(layers.mean(x), 8, 2)


@pytest.fixture
def benchmark():
    backends = pytest.importorskip("torch").backends
    before = backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32
    module = importlib.import_module("benchmarks.gpu")
    yield SimpleNamespace(**vars(module), setup=module.Setup(1, 1, "cpu", "aot_eager"))
    backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32 = before  # it sets them for good


@pytest.mark.parametrize(("dtype", "layout"), [("float32", "NCHW"), ("bfloat16", "NHWC")])
def test_batch_norm_agrees_with_pytorch(benchmark, simulated, dtype, layout):
    rows = benchmark.batch_norm_rows((4, 8, 3, 3), dtype, layout, benchmark.setup)
    assert [len(row) for row in rows] == [benchmark.BATCH_NORM_COLUMNS.count("|") + 1] * 3
    assert [row for row in rows if "differ" in row[-1]] == []


@pytest.mark.parametrize(
    ("precision", "peer", "per_pixel"),
    [("float32", "torch.compile", False), ("TF32", "eager", False), ("bfloat16", "eager", True)],
)
def test_a_step_agrees_with_pytorch(benchmark, simulated, precision, peer, per_pixel):
    define = functools.partial(two_layers, per_pixel=per_pixel)
    network = networks.Network(define, (1, 3, 6, 6), per_pixel)
    (row,) = benchmark.step_rows(network, precision, peer, benchmark.setup, batch=4)
    assert len(row) == benchmark.STEP_COLUMNS.count("|") + 1 and "differ" not in row[-1]


def test_every_job_can_be_sent_to_the_worker(benchmark):
    entries = [entry for _, table in benchmark.PARTS.values() for entry in table]
    assert {"ResNet-50", "MobileNetV2", "EfficientNet-B0", "U-Net"} < {c[0] for c, _ in entries}
    assert all(pickle.loads(pickle.dumps(job)).args == job.args for _, job in entries)


def test_the_tables_go_on_after_a_failure(benchmark, capsys):
    fails, works = functools.partial(operator.truediv, 1, 0), functools.partial(list, [[2], [3]])
    assert not benchmark.report([("a | b", [(["x"], fails)]), ("c | d", [(["y"], works)])], 1)
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")] == [
        *("| a | b |", "| x | failed with ZeroDivisionError |"),
        *("| c | d |", "| y | 2 |", "| y | 3 |"),
    ]


def test_neither_a_crash_nor_a_hang_stops_the_later_jobs():
    crashes, hangs = functools.partial(os._exit, 1), functools.partial(time.sleep, 600)
    assert list(deadline.results([crashes, hangs, int], 600, seconds_each=15)) == [
        (None, "failed with BrokenProcessPool"),
        (None, "stopped after 15 s"),
        (0, None),
    ]
    assert list(deadline.results([int], 0, 15)) == [(None, "no time was left")]
