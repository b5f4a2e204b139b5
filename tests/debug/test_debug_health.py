"""The batch norm health report, and recomputing running statistics."""

import numpy as np
import pytest
from support import error

import hetu_bn as ht

DATA = np.random.default_rng(0).standard_normal((96, 4, 3, 3)) * 3 + 5


def layer(source=None, scale=(1, 1, 1, 1), bias=(0, 0, 0, 0), **options):
    x = ht.placeholder_op("x") if source is None else source
    scale, bias = ht.Variable("scale", scale), ht.Variable("bias", bias)
    return x, ht.batch_normalization_op(x, scale, bias, name="bn", **options)


def health(executor, feeds):
    before = executor.state_dict()
    (found,) = ht.debug.batch_norm_health(executor, feed_dict=feeds).layers
    assert all(
        np.array_equal(x, before[k], equal_nan=True) for k, x in executor.state_dict().items()
    )
    return found


def statistics(executor):
    state = executor.state_dict()
    return state["bn_running_mean"], state["bn_running_var"]


@pytest.mark.parametrize("training", [None, False, True])
def test_the_gap_is_measured_and_untouched_statistics_are_reported(training):
    x, bn = layer(training=training)
    found = health(ht.Executor([bn]), {x: DATA})
    assert found.node is bn and found.values_per_channel == 96 * 9
    assert found.mean_gap == pytest.approx(DATA.mean((0, 2, 3)).max(), 1e-4)
    assert found.variance_ratio == pytest.approx(DATA.var((0, 2, 3), ddof=1).max(), 1e-4)
    assert found.problems == ["never updated", "gap"]


def test_a_well_trained_layer_is_healthy_on_fresh_batches():
    x, bn = layer()
    executor, rng = ht.Executor([ht.relu_op(bn)]), np.random.default_rng(1)
    for _ in range(60):
        executor.run(feed_dict={x: rng.normal(5, 3, (32, 4))}, inference=False)
    for _ in range(20):
        assert ht.debug.batch_norm_health(
            executor, feed_dict={x: rng.normal(5, 3, (32, 4))}
        ).healthy
    assert health(executor, {x: rng.normal(12, 3, (32, 4))}).problems == ["gap"]
    assert health(executor, {x: rng.normal(5, 0.1, (32, 4))}).problems == ["gap"]
    assert health(executor, {x: rng.normal(5, 3, (4, 4))}).problems == ["few values"]
    assert "not finite" in health(executor, {x: np.full((32, 4), np.nan)}).problems


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_constant_and_dead_channels_are_listed(data_format):
    x, bn = layer(scale=(1, 0, 1, 1), bias=(0, 1, 0, -50), data_format=data_format)
    data = DATA.copy()
    data[:, 2] = 100.1
    data = data if data_format == "NCHW" else data.transpose(0, 2, 3, 1)
    loss = ht.reduce_sum_op(ht.relu_op(bn), None)
    found = health(ht.Executor([ht.optim.SGDOptimizer().minimize(loss)]), {x: data})
    assert (found.constant_channels, found.dead_channels) == ([2], [1, 3])
    assert {"constant channels", "dead channels"} <= set(found.problems)


def test_the_variance_that_dropout_adds_shows_as_a_gap_and_is_cured():
    x = ht.placeholder_op("x")
    executor = ht.Executor([layer(ht.dropout_op(x, 0.3), momentum=1)[1]], seed=0)
    executor.run(feed_dict={x: DATA}, inference=False)
    assert health(executor, {x: DATA}).problems == ["gap"]
    ht.debug.recompute_running_statistics(executor, feed_dicts=[{x: DATA}])
    assert error(statistics(executor)[1], DATA.var((0, 2, 3), ddof=1)) < 1e-6


@pytest.mark.parametrize("unbiased", [False, True])
def test_recomputing_covers_one_epoch_and_changes_nothing_else(unbiased):
    data = np.sort(DATA, axis=0)  # the batches differ, and the last is short
    batches = ht.dataloader_op([ht.Dataloader(data, 40, shuffle=True, drop_last=False)])
    _, bn = layer(batches, unbiased_running_var=unbiased)
    frozen = ht.batch_normalization_op(bn, None, None, training=False)
    nodes = [batches, ht.optim.AdamOptimizer().minimize(ht.reduce_sum_op(frozen**2, None))]
    executor, untouched = ht.Executor(nodes, seed=0), ht.Executor(nodes, seed=0)
    executor.run(), untouched.run()
    ht.debug.recompute_running_statistics(executor)
    mean, var = statistics(executor)
    assert error(mean, data.mean((0, 2, 3))) < 1e-6
    assert error(var, data.var((0, 2, 3), ddof=unbiased)) < 1e-6
    old, new = untouched.state_dict(), executor.state_dict()
    changed = {name for name in old if not np.array_equal(old[name], new[name])}
    assert changed == {"bn_running_mean", "bn_running_var"}
    assert np.array_equal(executor.run()[0].asnumpy(), untouched.run()[0].asnumpy())


def test_recomputing_pools_shared_statistics_and_reaches_a_folded_filter():
    x = ht.placeholder_op("x")
    conv = ht.conv2d_op(x, ht.Variable("filter", np.eye(4).reshape(4, 4, 1, 1)))
    first = ht.batch_normalization_op(conv, None, None, name="bn")
    shared = {"running_mean": first.running_mean, "running_var": first.running_var}
    executor = ht.Executor([first, ht.batch_normalization_op(x * 2, None, None, **shared)])
    executor.run(feed_dict={x: DATA})
    endless = ({x: DATA} for _ in iter(int, 1))
    ht.debug.recompute_running_statistics(executor, feed_dicts=endless, batches=1)
    both = np.concatenate([DATA, 2 * DATA])
    mean, var = both.mean((0, 2, 3), keepdims=True), both.var((0, 2, 3), ddof=1, keepdims=True)
    y, _ = executor.run(feed_dict={x: DATA}, convert_to_numpy_ret_vals=True)
    assert error(y, (DATA - mean) / np.sqrt(var + 1e-5)) < 1e-5


def test_a_plain_average_goes_on_from_the_recomputed_batches():
    x, bn = layer(momentum=None)
    executor = ht.Executor([bn])
    ht.debug.recompute_running_statistics(executor, feed_dicts=[{x: DATA[:32]}, {x: DATA[32:64]}])
    executor.run(feed_dict={x: DATA[64:]}, inference=False)
    assert error(statistics(executor)[0], DATA.mean((0, 2, 3))) < 1e-6


def test_recomputing_refuses_bad_data_and_loses_nothing():
    x, bn = layer()
    executor = ht.Executor([bn])
    for kind, text, feed_dicts in [
        (ht.FeedError, "no data loader", None),
        (ht.FeedError, "no batch", []),
        (ht.FeedError, "fewer than 2", [{x: np.ones((1, 4))}]),
        (ht.NumericsError, "not finite", [{x: DATA}, {x: DATA * np.inf}]),
    ]:
        with pytest.raises(kind, match=text):
            ht.debug.recompute_running_statistics(executor, feed_dicts=feed_dicts)
    assert np.array_equal(statistics(executor), [np.zeros(4), np.ones(4)])
    with pytest.raises(ht.GraphError, match="no batch norm"):
        ht.debug.batch_norm_health(ht.Executor([x + 1]))


def test_the_example_shows_the_fault_the_report_and_the_cure(capsys):
    import batch_norm_health

    training, before, after = batch_norm_health.main()
    assert training > 0.95 and before < after - 0.1 and after > 0.95
    fault, cure = capsys.readouterr().out.split("with recomputed")
    assert "gap: call" in fault and "gap: call" not in cure
