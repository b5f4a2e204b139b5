"""The GPU benchmark at a toy size, so that no GPU time goes on finding its bugs."""

import importlib
from types import SimpleNamespace

import pytest


def test_the_benchmark_runs_and_agrees_with_pytorch(simulated, capsys, monkeypatch):
    torch = pytest.importorskip("torch")
    # It sets these for the whole process.
    monkeypatch.setattr(torch.backends, "cudnn", SimpleNamespace(enabled=False))
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace())
    benchmark = importlib.import_module("benchmarks.gpu")
    setup = benchmark.Setup(((4, 8, 3, 3),), 4, 16, 4, (2, 1), 1, 1, "cpu")
    benchmark.report(setup, ["batch-norm", "resnet"])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert [row.count("|") for row in rows] == [11] * 13 + [7] * 3
    assert [row for row in rows if "differ" in row] == []
