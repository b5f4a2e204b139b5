"""What `log_to_tensorboard` writes, read back by TensorBoard's own reader."""

import sys

import numpy as np
import pytest

import hetu_bn as ht

reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
DATA = np.random.default_rng(0).normal(3, 2, (64, 4)).astype(np.float32)


def network(data=DATA, name="bn"):
    x = ht.dataloader_op([ht.Dataloader(data, 32)])
    with ht.name_scope("block"):
        dense = ht.matmul_op(x, ht.init.he_normal((4, 6), name="w"))
        y = ht.dropout_op(ht.batch_normalization_op(dense, None, None, name=name), 0.5)
    loss = ht.reduce_mean_op(ht.exp_op(y), None)
    return dense, loss, ht.Executor([loss, ht.optim.SGDOptimizer(0.1).minimize(loss)], seed=0)


def read(folder):
    return reader.EventAccumulator(str(folder), {reader.HISTOGRAMS: 0}).Reload()


def test_the_log_holds_the_graph_scalars_and_each_layer(tmp_path):
    dense, _, executor = network()
    losses, weights, gaps = [], [], []
    for step in range(3):
        weights.append(executor.state_dict()["w"])
        gaps.append(ht.debug.batch_norm_health(executor).layers[0].mean_gap)
        ht.debug.log_to_tensorboard(executor, tmp_path, step)
        losses.append(executor.run()[0])
        ht.debug.log_to_tensorboard(
            executor, tmp_path, step, scalars={"loss": losses[-1]}, layers=False
        )
    log = read(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    assert [(e.step, e.value) for e in log.Scalars("loss")] == list(enumerate(map(float, losses)))
    assert [e.value for e in log.Scalars("batch_norm_mean_gap/block/bn")] == pytest.approx(gaps)
    first = log.Histograms(f"activations/block/{dense.name}")[0].histogram_value
    exact = DATA[:32] @ weights[0]
    assert (first.min, first.max) == pytest.approx((exact.min(), exact.max()), 1e-5)
    assert sum(first.bucket) == first.num == exact.size
    assert log.Histograms("weights/block/w")[2].histogram_value.max == weights[2].max()
    # The gradient is the one that the next run applied, with its batch and its dropout mask.
    applied = np.sqrt(np.mean(((weights[1] - weights[2]) / 0.1) ** 2))
    assert log.Scalars("gradients_rms/block/w")[1].value == pytest.approx(applied, 1e-3)
    nodes = {node.name: node for node in log.Graph().node}
    assert "block/MatMulOp/MatMulOp" in nodes["block/bn/bn"].input
    assert all(source in nodes for node in nodes.values() for source in node.input)


def test_logging_leaves_training_as_it_was(tmp_path):
    (_, _, plain), (_, _, logged) = network(), network()
    for step in range(3):
        ht.debug.log_to_tensorboard(logged, tmp_path, step)
        assert float(plain.run()[0]) == float(logged.run()[0])


def test_a_ruined_layer_shows_and_odd_names_are_harmless(tmp_path):
    data = DATA.copy()
    data[0, 0] = np.nan
    dense, _, executor = network(data, name="^<b>/:1")
    ht.debug.log_to_tensorboard(executor, tmp_path, 0)
    log = read(tmp_path)
    assert np.isnan(log.Scalars(f"activations_rms/block/{dense.name}")[0].value)
    assert log.Histograms(f"activations/block/{dense.name}")[0].histogram_value.num == 31 * 6
    assert "block/^<b>/:1/^<b>/:1 " in {node.name for node in log.Graph().node}


def test_refusals(tmp_path, monkeypatch):
    _, _, executor = network()
    with pytest.raises(ht.GraphError, match="one number"):
        ht.debug.log_to_tensorboard(executor, tmp_path, 0, scalars={"loss": [1, 2]})
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(ht.HetuError, match="pip install tensorboard"):
        ht.debug.log_to_tensorboard(executor, tmp_path, 0)
    assert not list(tmp_path.iterdir())


def test_an_embedding_with_clipping_and_accumulation_logs_its_mean_gradient(tmp_path):
    table, index = ht.init.ones((50, 2), name="table"), ht.placeholder_op("index")
    loss = ht.embedding_lookup_op(table, index).sum()
    update = ht.optim.SGDOptimizer(1).minimize(loss, clip_norm=100, accumulate=2)
    executor = ht.Executor([update], backends=["numpy"])
    executor.run(feed_dict={index: [3]})
    ht.debug.log_to_tensorboard(executor, tmp_path, 0, feed_dict={index: [3, 3]})
    assert read(tmp_path).Histograms("gradients/table")[0].histogram_value.max == 1.5
    executor.run(feed_dict={index: [3, 3]})
    assert executor.state_dict()["table"][3].tolist() == [-0.5, -0.5]
