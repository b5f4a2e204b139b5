"""Indexing, gathering, resizing and border padding on a GPU, against PyTorch on the CPU."""

import numpy as np
import pytest
from support import error, run

import hetu_bn as ht

torch = pytest.importorskip("torch")

import indexing_cases as cases  # noqa: E402

KERNELS = {
    "PositionsOp": {"checked"},
    "TakeOp": {"rows", "elements"},
    "ScatterAddOp": {"rows", "elements"},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", cases.KINDS)
@pytest.mark.parametrize("seed", range(10))
def test_to_second_order(gpu, kind, seed):
    nodes, feeds, expected = cases.to_second_order(kind(seed), np.float64, seed)
    values, executor = run(nodes, feeds, ctx=ht.gpu(0))
    for step in executor.plan().steps:
        assert step.op_type not in KERNELS or step.implementation in KERNELS[step.op_type]
    for got, want in zip(values, expected, strict=True):
        assert error(got, want) < 1e-12


@pytest.mark.parametrize("bad", [5, -1, 1e9, np.nan])
def test_a_bad_index_changes_nothing(gpu_at_any_pace, bad):
    table, index = ht.Variable("table", np.ones((5, 3))), ht.placeholder_op("index")
    step = ht.optim.SGDOptimizer(1).minimize(ht.embedding_lookup_op(table, index).sum())
    executor = ht.Executor([step], ctx=ht.gpu(0))
    with pytest.raises(ht.LabelError, match="from 0 to 4"):
        executor.run(feed_dict={index: [1, bad]})
    executor.run(feed_dict={index: [4, 4]})
    assert executor.state_dict()["table"][:, 0].tolist() == [1, 1, 1, 1, -1]


def test_an_update_touches_only_the_rows_that_were_looked_up(gpu):
    table, index = ht.Variable("table", np.ones((50, 3))), ht.placeholder_op("index")
    step = ht.optim.SGDOptimizer(1).minimize(ht.embedding_lookup_op(table, index).sum())
    _, executor = run([step], {index: [4, 1, 4, 49]}, ctx=ht.gpu(0))
    steps = {step.op_type: step for step in executor.plan().steps}
    assert steps["MergeRowsOp"].implementation == "rows" and steps["PutRowsOp"].phase == "commit"
    want = 1 - np.bincount([4, 1, 4, 49])
    np.testing.assert_array_equal(executor.state_dict()["table"], np.tile(want, (3, 1)).T)
