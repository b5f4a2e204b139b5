"""Which runs move the state that layers keep."""

import threading

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn.ops.norm.batch_norm import ghost

DATA = np.float32([[1, 2], [3, 5], [6, 7], [2, 2]])


def moves(nodes, feeds, inference=None):
    executor = ht.Executor(nodes)
    before = executor.state_dict()
    executor.run(feed_dict=feeds, inference=inference)
    after = executor.state_dict()
    return any((after[name] != before[name]).any() for name in before if name.startswith("bn"))


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"virtual_batch_size": 2}, {"training": True}], ids=str
)
def test_only_a_run_that_trains_moves_the_running_statistics(options):
    x, scale = ht.placeholder_op("x", shape=(4, 2)), ht.init.ones((2,))
    frozen, count = ht.init.zeros((2,), trainable=False), ht.Variable("count", [0], trainable=False)
    y = ht.batch_normalization_op(x, scale, frozen, name="bn", **options)
    loss, feeds = ht.dropout_op(y, 0.9) ** 3, {x: DATA}
    dx, dscale, dfrozen = ht.gradients(loss, [x, scale, frozen])
    for nodes in [dx], [y, dx * 2], [dfrozen], ht.gradients(dx * dx, [x]), ht.gradients(loss, [y]):
        assert not moves(nodes, feeds) and not moves(nodes, feeds, inference=True)
    assert moves([dx], feeds, inference=False)
    assert moves([dx, ht.assign_op(count, 1)], feeds)
    assert moves([ht.norm_op(dscale, 0)], feeds)
    assert moves([ht.optim.SGDOptimizer().minimize(loss)], feeds)


def test_a_saliency_map_still_draws_new_dropout_masks():
    x = ht.placeholder_op("x")
    executor = ht.Executor(ht.gradients(ht.dropout_op(x, 0.5), [x]), seed=0, backends=["numpy"])
    first, second = (executor.run(feed_dict={x: np.ones(64)})[0].asnumpy() for _ in "ab")
    assert (first != second).any()


def test_a_saliency_map_leaves_a_converted_modules_buffers_alone():
    torch = pytest.importorskip("torch")
    linear = torch.nn.utils.spectral_norm(torch.nn.Linear(2, 3))
    model = ht.from_torch(torch.nn.Sequential(linear, torch.nn.BatchNorm1d(3)), torch.ones(4, 2))
    (x,), (y,) = model.inputs, model.outputs
    executor = ht.Executor(ht.gradients(y**3, [x]), backends=["numpy"])
    before = executor.state_dict()
    executor.run(feed_dict={x: DATA})
    np.testing.assert_equal(executor.state_dict(), before)
    executor.run(feed_dict={x: DATA}, inference=False)
    assert (executor.state_dict()["0.weight_u"] != before["0.weight_u"]).any()


def test_threads_that_plan_one_ghost_batch_norm_at_once_move_its_statistics_once(monkeypatch):
    x, scale = ht.Variable("x", DATA), ht.init.ones((2,))
    y = ht.batch_normalization_op(x, scale, None, momentum=0.5, virtual_batch_size=2, name="bn")
    nodes = [y, *ht.gradients(y**3, [scale])]
    slow, fast = (ht.Executor(nodes) for _ in "ab")
    make, other = ghost.GhostMomentsOp.__init__, threading.Thread(target=fast.run)

    def overtaken(*arguments, **keywords):
        monkeypatch.undo()
        other.start(), other.join()
        make(*arguments, **keywords)

    monkeypatch.setattr(ghost.GhostMomentsOp, "__init__", overtaken)
    slow.run()
    for executor in slow, fast:
        executor.run(feed_dict={}, eval_node_list=nodes[::-1])
        np.testing.assert_allclose(executor.state_dict()["bn_running_mean"], 0.75 * DATA.mean(0))
