"""PyTorch's own samples of each op, against PyTorch: values and gradients, floats and integers.

A few seeded samples of each op run by default. `ALL_SAMPLES=1` runs them all, and a few with free
sizes too. tests/op_db.py says where PyTorch's answer is arbitrary.
"""

import os
import re
from pathlib import Path

import pytest

pytest.importorskip("torch", reason="needs PyTorch")
pytest.importorskip("expecttest", reason="PyTorch's op samples need expecttest")

import op_db  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
LINES = (Path(__file__).parents[1] / "fixtures" / "op_db.txt").read_text("utf-8").splitlines()
# For each op that converts, a pattern for the reasons for which some of its samples may not.
CONVERTED = dict(line.partition(": ")[::2] for line in LINES if not line.startswith("#"))
# The type, whether sizes are free, and how many samples. Free sizes take far longer to trace.
RUNS = [("float64", False, 4), ("int64", False, 2)]
if os.environ.get("ALL_SAMPLES"):
    RUNS = [("float64", False, None), ("int64", False, None), ("float32", True, 4)]


def results_of(name, runs):
    for dtype, free_sizes, limit in runs:
        samples = op_db.samples_of(name, dtype, limit)
        outcomes = op_db.outcomes(samples, dtype, free_sizes)
        for sample, (kind, details) in zip(samples, outcomes, strict=True):
            yield kind, details, f"{dtype} {sample}"


@pytest.mark.parametrize("name", [name for name in op_db.OPS if name in CONVERTED])
def test_it_converts_and_agrees(name):
    excuse = CONVERTED[name]
    # Where some are refused, it takes more samples to find one that is not.
    runs = [(dtype, free, limit and limit * (3 if excuse else 1)) for dtype, free, limit in RUNS]
    results = list(results_of(name, runs))
    faults = [
        f"{sample}: {kind}: {details}"
        for kind, details, sample in results
        if kind != "same" and not (kind == "refused" and excuse and re.search(excuse, details))
    ]
    assert faults == []
    assert any(kind == "same" for kind, _, _ in results)


@pytest.mark.parametrize("name", [name for name in op_db.OPS if name not in CONVERTED])
def test_any_other_is_refused_in_words_or_agrees(name):
    runs = [(dtype, False, 8 if os.environ.get("ALL_SAMPLES") else 1) for dtype, _, _ in RUNS[:2]]
    assert [each for each in results_of(name, runs) if each[0] in ("wrong", "crashed")] == []


def test_the_list_names_ops_of_pytorch():
    """Its releases differ in a few."""
    assert len(CONVERTED.keys() - op_db.OPS.keys()) < 5


def test_a_wrong_value_or_gradient_is_found(monkeypatch):
    from hetu_bn.interop.pytorch.aten import RULES

    samples = op_db.samples_of("abs", "float64")
    for rule, found in [(lambda x: x, "output 0"), (lambda x: x * (1.0 - 2 * (x < 0)), "gradient")]:
        monkeypatch.setitem(RULES, "abs", rule)
        ((kind, details),) = op_db.outcomes(samples, "float64", free_sizes=False)
        assert kind == "wrong" and details.startswith(found)
