"""Small steps that every layer repeats share a launch, and compute what they did alone."""

import numpy as np
import pytest
from batch_norm_cases import normal
from support import error, slots

import hetu_bn as ht

GPU = ht.gpu(0)


def train(nodes, feeds, **options):
    """The results of three steps, the state after them, and the steps of the plan."""
    executor = ht.Executor(nodes, ctx=GPU, seed=0, **options)
    results = [executor.run("default", None, feeds, True, False) for _ in range(3)]
    values = [value for result in results for value in result if value is not None]
    return [*values, *executor.state_dict().values()], executor.plan().steps


def batched_as_alone(nodes, feeds, monkeypatch):
    got, steps = train(nodes, feeds)
    monkeypatch.setattr("hetu_bn.planner.pipeline.batch", lambda plan: None)
    for ours, alone in zip(got, train(nodes, feeds)[0], strict=True):
        assert error(ours, alone) == 0
    return steps


def test_each_kind_of_small_work_is_one_step(simulated, monkeypatch):
    (x,), feeds = slots(normal(2, 4, 4, 4))
    with ht.autocast("bfloat16"):
        for _ in range(3):
            x = ht.conv2d_op(x, ht.init.he_normal((4, 4, 3, 3)), 1)
            x = ht.batch_normalization_op(x, ht.init.ones((4,)), None)
        loss = ht.reduce_mean_op(x * normal(2, 4, 4, 4, seed=1), None)
    steps = batched_as_alone([loss, ht.optim.SGDOptimizer(0.1).minimize(loss)], feeds, monkeypatch)
    assert [(s.op_type, s.implementation) for s in steps if "at once" in s.implementation] == [
        ("CastOp", "map, 3 at once"),
        ("ReorderOp", "copy, 3 at once"),
        ("CastOp", "map, 3 at once"),
        ("RunningStatisticsOp", "map, 3 at once"),
        ("ReorderOp", "copy, 3 at once"),
        ("ReorderOp", "copy, 6 at once"),
    ]


@pytest.mark.parametrize("momenta", [(0.1, 0.1, 0.1), (0.1, 0.5, 0.1), (None, None, None)], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_running_statistics_keep_their_order_and_momentum(gpu, monkeypatch, momenta, shared):
    (x,), feeds = slots(normal(6, 4))
    running = {"running_mean": ht.init.zeros((4,), trainable=False)} if shared else {}
    nodes = [
        ht.batch_normalization_op(x + shift, None, None, momentum=momentum, **running)
        for shift, momentum in enumerate(momenta)
    ]
    steps = batched_as_alone(nodes, feeds, monkeypatch)
    together = 1 if shared else momenta.count(momenta[0])
    assert sum(step.op_type == "RunningStatisticsOp" for step in steps) == 4 - together


def test_a_warning_names_its_own_layer(gpu):
    (good, bad), feeds = slots(normal(6, 4), np.full((6, 4), np.inf, np.float32))
    layers = [(good, "first"), (bad, "second"), (good, "third")]
    nodes = [ht.batch_normalization_op(x, None, None, name=name) for x, name in layers]
    executor = ht.Executor(nodes, ctx=GPU)
    with pytest.warns(ht.BatchNormWarning, match="'second'") as caught:
        executor.run("default", None, feeds, True, False)
    assert len(caught) == 1
    state = executor.state_dict()
    assert state["third_running_mean"].all() and not state["second_running_mean"].any()
