"""Graphs that have been pickled or deep-copied give the same numbers."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from known_answers import CASES
from numpy.testing import assert_array_equal
from support import quick_first, run, slots

import hetu_bn as ht
from hetu_bn.graph.traversal import topo_sort

DATA = np.random.default_rng(0).standard_normal((8, 3), np.float32)
copiers = pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))],
    ids=["deepcopy", "pickle"],
)


def network(depth):
    h = x = ht.placeholder_op("x")
    for _ in range(depth):
        h = h + ht.relu_op(ht.layers.BatchNorm(3)(ht.layers.Linear(3, 3)(h)))
    h = ht.batch_normalization_op(ht.dropout_op(h, 0.9), None, None, momentum=None)
    loss = ht.reduce_mean_op(h**4, None)
    return x, loss, ht.optim.AdamOptimizer().minimize(loss)


def train(x, *nodes):
    executor = ht.Executor(nodes, seed=0, backends=["numpy"])
    return [float(executor.run(feed_dict={x: DATA})[0]) for _ in range(2)], executor.state_dict()


@copiers
@pytest.mark.parametrize("depth", quick_first([2, 200], 1))
def test_a_copy_trains_alike(duplicate, depth):
    graph = network(depth)
    np.testing.assert_equal(train(*duplicate(graph)), train(*graph))


@copiers
def test_every_op(duplicate):
    for case in CASES:
        inputs, feeds = slots(*case.arrays(np.float32))
        graph = [case.build(*inputs)], feeds
        got, expected = (run(*g, seed=0, backends=["numpy"])[0] for g in (duplicate(graph), graph))
        assert_array_equal(got, expected, err_msg=case.name)


@copiers
def test_copies_get_new_ids_in_the_old_order(duplicate):
    nodes = topo_sort(network(2))
    np.random.default_rng(0).shuffle(nodes)
    old, new = ([node.id for node in group] for group in (nodes, duplicate(nodes)))
    assert_array_equal(np.argsort(new), np.argsort(old))
    assert max(old) < min(new) and max(new) < ht.placeholder_op("later").id


@copiers
def test_a_copy_can_join_its_original(duplicate):
    x = ht.placeholder_op("x")
    y = x * x * ht.Variable("w", [2.0])
    other_x, other_y = duplicate((x, y))
    gradients, _ = run(ht.gradients(y * other_y, [x, other_x]), {x: [1], other_x: [3]})
    assert_array_equal(gradients, [[72], [24]])


@copiers
def test_loaders_schedules_layers_and_initializers(duplicate):
    layer = ht.layers.Linear(3, 2, initializer=ht.init.GenTruncatedNormal())
    x = ht.dataloader_op([ht.Dataloader(DATA, 4, "default", shuffle=True)])
    loss = ht.reduce_mean_op(layer(x) ** 2, None)
    nodes = [loss, ht.optim.SGDOptimizer(ht.lr.StepScheduler(0.1, 1)).minimize(loss)]
    executors = [ht.Executor(n, seed=0) for n in (nodes, duplicate((nodes, layer))[0])]
    first, second = ([float(e.run()[0]) for _ in range(4)] for e in executors)
    assert first == second


def test_the_size_of_a_pickle_is_linear_in_the_depth():
    small, large = (len(pickle.dumps(network(depth))) for depth in (20, 80))
    assert large < 4.5 * small


def test_a_pickler_that_is_still_alive_does_not_matter(tmp_path):
    graph = network(100)
    with open(tmp_path / "graph", "wb") as file:
        pickler = pickle.Pickler(file)
        pickler.dump(graph)
        assert pickle.dumps(graph) and copy.deepcopy(graph)[1].name == graph[1].name


@pytest.mark.slow
def test_another_process_goes_on_building():
    x, loss, _ = network(200)
    code = """
import pickle, sys
import hetu_bn as ht
x, loss, data = pickle.load(sys.stdin.buffer)
loss = loss * 2
executor = ht.Executor([loss, ht.optim.SGDOptimizer().minimize(loss)], seed=0, backends=["numpy"])
print([float(executor.run(feed_dict={x: data})[0]) for _ in range(2)])
"""
    said = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps((x, loss, DATA))
    )
    loss = loss * 2
    assert said.decode().strip() == str(train(x, loss, ht.optim.SGDOptimizer().minimize(loss))[0])
