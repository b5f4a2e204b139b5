"""State that only an order tells apart goes to its own place, or the load is refused."""

from pathlib import Path

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn import optim
from hetu_bn.checkpoint.file import read_file, write_file

FIXTURE = Path(__file__).parents[1] / "fixtures", "checkpoint_v1_two_optimizers.safetensors"


def executor_of(nodes):
    return ht.Executor(nodes, backends=["numpy"])


def refuses(executor, folder, name):
    before = executor.state_dict()
    with pytest.raises(ht.StateError, match=f"named '{name}' come in another order"):
        executor.load(folder, "run")
    np.testing.assert_equal(executor.state_dict(), before)


W = ht.Variable("w", [1.0])
NAMESAKES = {  # the repeated name, and a node that holds such a variable
    "head/w": lambda key: ht.Variable("head/w", [1.0]),
    "dense/kernel:0": lambda key: ht.Variable("dense/kernel:0", [1.0]),
    "w/average(_updates)?": lambda key: optim.MovingAverage([W], {"a": 0.5, "b": 0.9}[key]).update,
    "w/velocity": lambda key: optim.MomentumOptimizer({"a": 0.1, "b": 0.2}[key]).minimize(W),
    "dropout_key": lambda key: ht.dropout_op(W, 0.5),
    "sample_key": lambda key: ht.normal_sample_op((1,), 0, 1),
}


@pytest.mark.parametrize("name", NAMESAKES)
def test_namesakes_that_are_fetched_in_another_order_are_refused(name, tmp_path):
    a, b = map(NAMESAKES[name], "ab")
    executor_of([a, b]).save(tmp_path, "run")
    executor_of([a, b]).load(tmp_path, "run")
    refuses(executor_of([b, a]), tmp_path, name)


@pytest.mark.parametrize("name", NAMESAKES)
def test_namesakes_that_are_also_defined_in_another_order_are_refused(name, tmp_path):
    def in_lists(order):
        return {key: [NAMESAKES[name](key)] for key in order}

    def in_scopes(order):
        return [ht.name_scope(key)(NAMESAKES[name])(key) for key in order]

    def by_their_settings(order):
        return list(map(NAMESAKES[name], order))

    for make in in_lists, in_scopes, *[by_their_settings] * name.startswith("w/"):
        executor_of(make("ab")).save(tmp_path, "run")
        executor_of(make("ab")).load(tmp_path, "run")
        refuses(executor_of(make("ba")), tmp_path, name)


def test_distinct_names_and_renamed_lists_load_in_any_order(tmp_path):
    def weights(names, value=None):
        return [ht.Variable(name, [value or float(len(name))]) for name in names]

    names = ["a/k:0", "a/k:10"]
    executor_of({"old": weights([*names, "w", "w"])}).save(tmp_path, "run")
    executor = executor_of({"new": weights(["w", "w", *names[::-1]], 9)})
    executor.load(tmp_path, "run")
    assert list(map(float, executor.run("new"))) == [1, 1, 6, 5]


def two_optimizers(defined, listed, one_list, shared, accumulate=(1, 1)):
    """Plain SGD has no slots, so nothing but the schedule is at stake."""
    weights = {key: W if shared else ht.Variable(key, [1.0]) for key in defined}
    rates = {key: ht.lr.ExponentialScheduler(0.5, 0.5) for key in defined}
    updates = {
        key: optim.SGDOptimizer(rates[key]).minimize(
            weights[key], accumulate=accumulate[key == "d"]
        )
        for key in defined
    }
    nodes = [updates[key] for key in listed] if one_list else {k: [updates[k]] for k in listed}
    return executor_of(nodes), rates


@pytest.mark.parametrize(
    "defined, one_list, shared",
    [("gd", False, False), ("dg", True, False), ("gd", True, True), ("dg", False, True)],
)
def test_each_optimizer_gets_its_own_schedule(defined, one_list, shared, tmp_path):
    executor, saved = two_optimizers("gd", "gd", one_list, shared)
    saved["g"].step(), saved["g"].step()
    executor.save(tmp_path, "run")
    executor, loaded = two_optimizers(defined, "dg", one_list, shared)
    executor.load(tmp_path, "run")
    assert (loaded["g"].get(), loaded["d"].get()) == (0.25, 0.5)


def test_optimizers_that_cannot_be_paired_off_are_refused(tmp_path):
    a, b, c = (ht.Variable(name, [1.0]) for name in "abc")

    def executor(first, second, rates):
        sgds = map(optim.SGDOptimizer, rates)
        groups = zip(sgds, (first, second), strict=True)
        return executor_of([a + b + c, optim.minimize_groups(a + b + c, groups)])

    rates = [ht.lr.FixedScheduler(rate) for rate in (0.1, 0.2)]
    executor([a], [b], rates).save(tmp_path, "run")
    executor([a, c], [b], rates).load(tmp_path, "run")
    with pytest.raises(ht.StateError, match="update other variables"):
        executor([a, b], [c], rates).load(tmp_path, "run")
    with pytest.raises(ht.StateError, match="share a scheduler"):
        executor([a], [b], rates[:1] * 2).load(tmp_path, "run")


@pytest.mark.parametrize("listed", ["gd", "dg"])
@pytest.mark.parametrize("then", [(3, 1), (3, 3)])
@pytest.mark.parametrize("now", [(1, 2), (2, 2)])
def test_a_count_of_accumulated_gradients_stays_with_its_sums(then, now, listed, tmp_path):
    executor, _ = two_optimizers("gd", "gd", False, False, then)
    executor.run("g"), executor.save(tmp_path, "run")
    executor, _ = two_optimizers("gd", listed, False, False, now)
    executor.load(tmp_path, "run")
    executor.run("g"), executor.run("d")
    assert (executor.state_dict()["g"], executor.state_dict()["d"]) == (0.5, 1)


def test_an_executor_that_does_not_train_gets_the_averages(tmp_path):
    ema = optim.MovingAverage([W], 0.5)
    trained = executor_of([optim.MomentumOptimizer(1, 0).minimize(W), ema.update])
    trained.run(), trained.run(), trained.save(tmp_path, "run")
    served = executor_of({"default": [W], "average": [ema.update]})
    served.load(tmp_path, "run")
    with ema.applied(served):
        assert float(served.run()[0]) == 0.5


@pytest.mark.parametrize("size, expected", [(4, 8), (2, 8), (8, 8), (5, 5), (24, 0)])
def test_loaders_go_on_from_their_samples_with_another_batch_size(size, expected, tmp_path):
    def executor(size, order):
        x = ht.dataloader_op([[range(24), size, "a"], [range(24), 1, "b"]])
        return executor_of({name: [x] for name in order})

    saved, loaded = executor(4, "ab"), executor(size, "ba")
    for name in "a" * 8 + "b":
        saved.run(name)
    saved.save(tmp_path, "run"), loaded.load(tmp_path, "run")
    assert [loaded.run(name)[0].asnumpy()[0] for name in "ab"] == [expected, 1]


def released(order="gd"):
    """Release 0.2 wrote the fixture from this, after `advance(executor, rates)`."""
    teacher, first, second = (ht.Variable(n, [[1.0, 2.0]]) for n in ("teacher", "head/w", "head/w"))
    rates = {key: ht.lr.ExponentialScheduler(2**-4, 0.5) for key in "gd"}
    with ht.autocast("float16"):
        losses = [(ht.stop_gradient_op(teacher) @ w.T).sum() * 2**-4 for w in (first, second)]
    g = optim.AdamOptimizer(rates["g"]).minimize(losses[0], accumulate=2)
    d = optim.AdamOptimizer(rates["d"]).minimize(losses[1], [second], accumulate=3)
    averages = [optim.MovingAverage([first], decay).update for decay in (0.5, None)]
    lists = {"g": [g, *averages], "d": [d]}
    return executor_of({key: lists[key] for key in order}), rates


def advance(executor, rates):
    for key in "ggddgdd":
        rates[key].step(), executor.run(key)


def test_a_file_of_release_0_2_loads_whole_and_goes_on():
    """Never write this file again: it stands for the files that users hold."""
    (loaded, rates), (unbroken, own_rates) = released(), released()
    loaded.load(*FIXTURE)
    stored, state = ht.checkpoint.read(Path(*FIXTURE)), loaded.state_dict()
    assert {"teacher/steps", "head/w/average:1", "accumulated_gradients:1"} < stored.keys()
    np.testing.assert_equal({name: state[name] for name in stored}, stored)
    advance(loaded, rates), advance(unbroken, own_rates), advance(unbroken, own_rates)
    state, expected = loaded.state_dict(), unbroken.state_dict()
    np.testing.assert_equal(*({name: each[name] for name in stored} for each in (state, expected)))
    refuses_other_order, _ = released("dg")
    with pytest.raises(ht.StateError, match="nothing was loaded"):
        refuses_other_order.load(*FIXTURE)


def test_an_older_files_optimizers_follow_the_names_of_their_lists(tmp_path):
    executor, saved = two_optimizers("gd", "gd", False, False)
    saved["g"].step(), saved["g"].step()
    executor.save(tmp_path, "run")
    arrays, record = read_file(tmp_path / "run")
    keys = "rule", "scheduler", "state"
    record["optimizers"] = [{key: each[key] for key in keys} for each in record["optimizers"]]
    del record["clues"], record["epochs"]
    write_file(tmp_path / "run", arrays, record)
    executor, loaded = two_optimizers("gd", "dg", False, False)
    executor.load(tmp_path, "run")
    assert (loaded["g"].get(), loaded["d"].get()) == (0.25, 0.5)
