"""The health report names the layer that is dead, and spares the batch norms behind it."""

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn import layers

DATA = np.random.default_rng(0).normal(size=(64, 4))


def report(model, changes, data=DATA, loss=lambda y: y):
    """The statistics are those of the network before these changes to its variables."""
    x = ht.placeholder_op("x")
    executor = ht.Executor([loss(layers.Sequence(*model)(x))], seed=0, backends=["numpy"])
    if any(isinstance(layer, layers.BatchNorm) for layer in model):
        ht.debug.recompute_running_statistics(executor, feed_dicts=[{x: DATA}])
    assert ht.debug.batch_norm_health(executor, feed_dict={x: DATA}).healthy
    state = executor.state_dict()
    executor.load_dict(
        {name: np.zeros_like(state[name]) + new for name, new in changes.items()} or state, False
    )
    return ht.debug.batch_norm_health(executor, feed_dict={x: data})


def network(activation="relu"):
    return [
        layers.Linear(4, 6),
        layers.BatchNorm(6),
        layers.Linear(6, 6, activation=activation),  # the one that dies
        layers.BatchNorm(6),
        layers.Relu(),
        layers.Linear(6, 6, activation="relu"),
    ]


@pytest.mark.parametrize(
    ("activation", "changes", "symptom"),
    [
        ("relu", {"linear_bias:1": -50}, "linear:1/ReluOp gives only zeros"),
        (ht.tanh_op, {"linear_bias:1": 50}, "linear:1/TanhOp gives every sample the same values"),
        (None, {"linear_weight:1": 0}, "it gives only zeros"),
    ],
)
def test_the_first_dead_layer_is_named_and_nothing_behind_it(activation, changes, symptom):
    found = report(network(activation), changes)
    assert [(dead.name, dead.symptom) for dead in found.dead_layers] == [("linear:1", symptom)]
    assert not found.healthy and [layer.problems for layer in found.layers] == [[], []]
    assert found.layers[1].variance_ratio < 0.01  # it is measured all the same
    assert "linear:1 is dead" in str(found) and "# the one that dies" in str(found)


def test_a_dead_layer_after_the_last_batch_norm_or_without_any():
    for model, name in (network(), "linear:2"), (network()[::5], "linear:1"):
        found = report(model, {name.replace("linear", "linear_bias"): -50})
        assert not found.healthy and [dead.name for dead in found.dead_layers] == [name]


def test_dead_channels_before_a_batch_norm_are_laid_to_their_layer():
    found = report(network(), {"linear_bias:1": [0, -50, 0, 0, -50, 0]})
    assert [(dead.name, dead.channels) for dead in found.dead_layers] == [("linear:1", [1, 4])]
    assert found.layers[1].problems == []


def test_a_batch_norm_that_dies_is_the_one_to_blame():
    found = report(network(), {"batchnorm_weight": 0})
    assert [dead.name for dead in found.dead_layers] == ["batchnorm"]
    assert [layer.problems for layer in found.layers] == [["dead channels"], []]


def test_a_dead_branch_does_not_hide_what_follows_the_sum():
    branches = layers.SumLayers([layers.Linear(4, 4, activation="relu"), layers.Identity()])
    found = report([branches, layers.BatchNorm(4)], {"linear_bias": -50}, DATA + 9)
    assert [dead.name for dead in found.dead_layers] == ["linear"]
    assert found.layers[0].problems == ["gap"]


def test_no_layer_is_blamed_for_equal_samples_or_a_loss_of_zero():
    found = report(network(), {}, np.ones((64, 4)))
    assert not found.dead_layers and "constant channels" in found.layers[0].problems
    assert report(network(), {}, loss=lambda y: ht.relu_op(-1 - y)).healthy
    assert not report([layers.Linear(4, 9)], {}, np.ones((3, 4))).dead_layers


def test_a_penalty_on_the_weights_is_no_layer_and_the_labels_need_no_feed():
    model, labels = network(), ht.placeholder_op("labels")
    penalty = (model[0].weight_var ** 2).sum()
    assert report(model, {}, loss=lambda y: ht.relu_op(y - labels).mean() + penalty).healthy
