"""What an executor keeps for many feed shapes, and what those plans share."""

import gc
import weakref

import numpy as np
import pytest
from support import error

import hetu_bn as ht
from hetu_bn.runtime import runner


class Model:
    def __init__(self, **options):
        self.x = h = ht.placeholder_op("x")
        for i in range(2):
            h = ht.conv2d_op(h, ht.init.he_normal((16, 16, 3, 3), name=f"w{i}"), padding=1)
            h = ht.batch_normalization_op(h, ht.init.random_normal((16,)), None)
        update = ht.optim.SGDOptimizer(0.5).minimize(ht.reduce_mean_op(h * h, None))
        groups = {"test": [h], "train": [update]}
        self.executor = ht.Executor(groups, seed=0, **options)
        config = self.executor.config
        self.plain = ht.Executor(groups, config, backends=["numpy"], optimize=False)

    def feeds(self, batch):
        return {self.x: np.random.default_rng(batch).standard_normal((batch, 16, 6, 6))}

    def check(self, *batches):
        for feeds in map(self.feeds, batches):
            got, want = (each.run("test", None, feeds)[0] for each in (self.executor, self.plain))
            assert error(got, want) < 1e-5

    def prepared(self):
        return list(self.executor._store.prepared._by_recipe.values())


def test_plans_share_their_prepared_weights():
    model = Model(num_threads=1)  # so that all of these batches get the same kernels
    model.check(2)
    first = model.prepared()
    model.check(3, 4, 5, 2)
    assert len(first) >= 4 and model.prepared() == first


@pytest.mark.parametrize("check_numerics", [False, True])
def test_shared_weights_follow_updates_and_loads(check_numerics, tmp_path):
    model = Model(check_numerics=check_numerics)
    executor = model.executor
    executor.save(tmp_path, "first")
    for change in (
        lambda: executor.run("train", None, model.feeds(4)),
        lambda: model.plain.load_dict({k: v / 2 for k, v in executor.state_dict().items()}),
        lambda: executor.load(tmp_path, "first"),
    ):
        model.check(2, 3)
        change()
        model.check(3, 5, 2)


def test_weights_that_differ_in_how_they_are_prepared_are_not_shared():
    x, w = ht.placeholder_op("x"), ht.init.he_normal((8, 8, 3, 3))
    mean, var = (ht.init.ones((8,), trainable=False) for _ in range(2))

    def build(weight, eps):
        y = ht.conv2d_op(x, weight)
        return [
            ht.batch_normalization_op(y, None, None, eps=eps, running_mean=mean, running_var=var)
        ]

    turned = ht.transpose_op(w, (1, 0, 2, 3))
    groups = {
        "a": build(w, 1e-5),
        "b": build(w, 3),
        "c": build(turned, 3),
        "d": [ht.conv2d_op(x, w)],
    }
    fast = ht.Executor(groups, seed=0)
    plain = ht.Executor(groups, fast.config, backends=["numpy"], optimize=False)
    feeds = {x: np.random.default_rng(0).standard_normal((2, 8, 5, 5))}
    for name in "abcdabcd":
        assert error(fast.run(name, None, feeds)[0], plain.run(name, None, feeds)[0]) < 1e-5
        assert fast.plan(name).prepare


def test_a_run_that_stops_while_preparing_spoils_no_other_plan():
    model = Model()
    model.check(2)

    def interrupt(step, inputs, outputs, call):
        call()
        for value, array in zip(step.outputs, outputs, strict=True):
            if value.storage == "prepared":
                array[...] = 0
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.executor._run("test", None, model.feeds(3), None, interrupt)
    model.check(2)


def test_prepared_weights_go_with_their_last_plan(monkeypatch):
    monkeypatch.setattr(runner, "PLAN_LIMIT", 1)
    monkeypatch.setattr(runner, "_ALWAYS_KEPT", 1)
    model = Model()
    model.check(2)
    memory = [weakref.ref(each.buffer.base) for each in model.prepared()]
    model.executor.run("train", None, model.feeds(2))
    model.executor._latest.clear()
    gc.collect()
    assert memory and not any(each() is not None for each in memory)


def test_shapes_that_come_again_are_neither_planned_nor_bound(monkeypatch):
    x = ht.placeholder_op("x")
    nodes = [ht.reduce_sum_op(x * 2 + x, None)]
    executor = ht.Executor(nodes, backends=["numpy"], optimize=False)

    def cycle():
        for size in range(100, 20_100, 100):
            assert float(executor.run(feed_dict={x: np.ones(size)})[0]) == 3 * size

    cycle()
    monkeypatch.setattr(runner, "make_plan", None)
    monkeypatch.setattr(runner, "BoundPlan", None)
    cycle()
    (arena,) = executor._runner._arenas.blocks.values()
    assert arena.nbytes <= 1.25 * max(executor.plan().arena_bytes.values())


@pytest.mark.parametrize(("limit", "value"), [("PLAN_LIMIT", 40), ("STEP_LIMIT", 80)])
def test_the_plan_cache_is_bounded(limit, value, monkeypatch):
    monkeypatch.setattr(runner, limit, value)
    x = ht.placeholder_op("x")
    executor = ht.Executor([x * 2 + x], backends=["numpy"], optimize=False)
    for size in [*range(1, 100), 1]:
        assert executor.run(feed_dict={x: np.ones(size)})[0].asnumpy().tolist() == [3] * size
    assert len(executor._runner._entries.entries) == 40
