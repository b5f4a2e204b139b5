"""`assign_op` and `MovingAverage`."""

import numpy as np
import pytest
from support import backends_of, error

import hetu_bn as ht
from hetu_bn.optim import MovingAverage, SGDOptimizer

OPTIONS = pytest.mark.parametrize(
    "options", [{}, {"backends": ["numpy"]}, {"optimize": False}, {"check_numerics": True}], ids=str
)


def state(executor):
    return {name: array.tolist() for name, array in executor.state_dict().items()}


@OPTIONS
def test_every_write_reads_the_values_from_before_the_run(options):
    a, b, c, w = (ht.Variable(name, [float(i)]) for i, name in enumerate("abcw", 1))
    square = ht.Variable("square", [[1.0, 2.0], [3.0, 4.0]])
    writes = [SGDOptimizer(1).minimize(w * a, [w]), ht.assign_op(a, b), ht.assign_op(b, a)]
    writes += [ht.assign_op(c, w), ht.assign_op(square, square.T)]
    executor = ht.Executor([a, *writes], **options)
    assert executor.run(convert_to_numpy_ret_vals=True) == [1, *[None] * 5]
    assert state(executor) == {"a": [2], "w": [3], "b": [1], "c": [4], "square": [[1, 3], [2, 4]]}


@OPTIONS
def test_values_are_broadcast_and_converted(options):
    fed = ht.placeholder_op("fed")
    cases = [(np.int64, 2**60 + 1, 2**60 + 1), (np.float16, fed, 2.5), (bool, fed, True)]
    for dtype, value, expected in cases:
        variable = ht.Variable("v", np.zeros((2, 3)), dtype=dtype)
        executor = ht.Executor([ht.assign_op(variable, value)], **options)
        executor.run(feed_dict={fed: [2.5] * 3})
        assert state(executor)["v"] == [[expected] * 3] * 2


def test_an_assignment_reaches_weights_that_inference_has_prepared():
    x, w = ht.Variable("x", np.ones((1, 16, 2, 2))), ht.init.ones((16, 16, 1, 1))
    executor = ht.Executor({"read": [ht.conv_op(x, w).mean()], "set": [ht.assign_op(w, 2)]})
    assert float(executor.run("read")[0]) == 16
    executor.run("set")
    assert float(executor.run("read")[0]) == 32 and not executor.plan("set").training


def test_two_writes_to_one_variable_are_refused():
    w = ht.Variable("w", [1.0])
    y = ht.batch_normalization_op(ht.Variable("x", [[1.0], [2.0]]), w, None, training=True)
    for nodes in (
        [ht.assign_op(w, 1), ht.assign_op(w, 2)],
        [SGDOptimizer().minimize(w), ht.assign_op(w, 2)],
        [y, ht.assign_op(y.running_mean, 0)],
    ):
        with pytest.raises(ht.GraphError, match="(?s)writes it twice.*assign_op"):
            ht.Executor(nodes).run()
    same = ht.assign_op(w, 2)
    assert ht.Executor([same, same]).run() == [None, None]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda w: ht.assign_op(w + 1, 1), "variable must be a variable"),
        (lambda w: ht.assign_op(ht.placeholder_op("x"), 1), "variable must be a variable"),
        (lambda w: ht.assign_op(w, "one"), "value must be a node, number or array"),
        (lambda w: ht.assign_op(w, [1, 2, 3]), r"\(3,\)"),
        (lambda w: ht.assign_op(w, 1) + 1, "has no value"),
        (lambda w: MovingAverage([]), "one variable or more"),
        (lambda w: MovingAverage([w + 1]), "float variables"),
        (lambda w: MovingAverage([w], 1.5), "decay must be"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ht.GraphError, match=message):
        make(ht.Variable("w", [1.0, 2.0]))


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize("decay", [0.9, 0, None])
def test_the_average_follows_pytorchs(decay, backend):
    torch = pytest.importorskip("torch")
    from torch.optim import swa_utils

    module = torch.nn.Linear(37, 3)
    rule = None if decay is None else swa_utils.get_ema_multi_avg_fn(decay)
    theirs = swa_utils.AveragedModel(module, multi_avg_fn=rule)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    weights = [ht.Variable(name, p.detach()) for name, p in module.named_parameters()]
    ema, loss = MovingAverage(weights, decay), sum((w * w).sum() for w in weights)
    executor = ht.Executor([SGDOptimizer(0.1).minimize(loss), ema.update], backends=[backend])
    for _ in range(5):
        assert executor.run() == [None, None]
        theirs.update_parameters(module)
        optimizer.zero_grad()
        sum((p * p).sum() for p in module.parameters()).backward()
        optimizer.step()
        own = state(executor)
        with ema.applied(executor):
            for name, exact in theirs.module.named_parameters():
                assert error(executor.state_dict()[name], exact.detach()) < 1e-6
        assert state(executor) == own
    assert backends_of(executor, "AverageOp") == {backend}


def test_a_constant_keeps_its_value_exactly():
    values = np.float32([0.1, 1e30, -np.inf, 7])
    executor = ht.Executor([MovingAverage([ht.Variable("w", values)], 0.9999).update])
    for _ in range(100):
        executor.run()
    assert state(executor)["w/average"] == values.tolist()


def averaged_model(dtype=np.float32):
    w = ht.Variable("w", [1.0], dtype=dtype)
    ema = MovingAverage([w], 0.5)
    return ema, ht.Executor({"train": [SGDOptimizer(0.3).minimize(w), ema.update], "test": [w]})


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_applying_it_and_resuming_leave_training_unchanged(dtype, tmp_path):
    (_, plain), (ema, executor) = averaged_model(dtype), averaged_model(dtype)
    with ema.applied(executor):  # before the first update
        assert float(executor.run("test")[0]) == 1
    for _ in range(3):
        plain.run("train"), executor.run("train")
        with pytest.raises(KeyboardInterrupt), ema.applied(executor):
            raise KeyboardInterrupt
        executor.save(tmp_path, "file")
        ema, executor = averaged_model(dtype)
        executor.load(tmp_path, "file")
    assert state(executor) == state(plain)
    with pytest.raises(ht.StateError, match="no averages"), ema.applied(plain):
        pass


def test_running_statistics_whose_size_only_a_feed_tells():
    x = ht.placeholder_op("x")
    y = ht.batch_normalization_op(x, None, None, momentum=1.0, training=True, name="bn")
    ema = MovingAverage([y.running_mean], None)
    executor = ht.Executor([y, ema.update])
    for mean in (3, 6, 100):
        executor.run(feed_dict={x: [[mean - 1, 0], [mean + 1, 0]]})
    with ema.applied(executor):
        assert state(executor)["bn_running_mean"] == [3, 0]


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("write", ["train", "assign", "average", "load_dict", "load", "shared"])
def test_a_write_inside_applied_is_refused(write, started, tmp_path):
    w, other = ht.Variable("w", [1.0]), ht.Variable("other", [0.0])
    ema, train = MovingAverage([w], 0.5), SGDOptimizer(0.25).minimize(w * other)
    lists = {"train": [train], "average": [ema.update], "assign": [ht.assign_op(w, 7)]}
    executor = ht.Executor({**lists, "count": [ht.assign_op(other, other + 1)]})
    for name in ["average", "assign"] * started:
        executor.run(name)
    executor.save(tmp_path, "file")
    writes = {name: lambda name=name: executor.run(name) for name in lists}
    writes["load_dict"] = lambda: executor.load_dict({"w": [3], "other": [3]}, strict=False)
    writes["load"] = lambda: executor.load(tmp_path, "file")
    writes["shared"] = ht.Executor([train], executor.config).run
    before = state(executor)
    with ema.applied(executor):
        with pytest.raises(ht.StateError, match="^'w.*cannot be written inside"):
            writes[write]()
        executor.run("count")  # which is not averaged, and so is kept
    assert state(executor) == {**before, "other": [1]}
    writes[write]()


def test_blocks_may_overlap_and_end_in_any_order():
    w = ht.Variable("w", [0.0])
    last, mean = MovingAverage([w], 0), MovingAverage([w], None)
    executor = ht.Executor([ht.assign_op(w, w + 2), last.update, mean.update])
    executor.run(), executor.run()
    for order, expected in [((0, 1), [2, 1, 1, 4]), ((1, 0), [2, 1, 2, 4])]:
        blocks, seen = [last.applied(executor), mean.applied(executor)], []
        for block in blocks:
            block.__enter__()
            seen += state(executor)["w"]
        for index in order:
            blocks[index].__exit__(None, None, None)
            seen += state(executor)["w"]
        assert seen == expected


def test_statistics_that_are_recomputed_inside_applied_stay_with_the_averages():
    y = ht.batch_normalization_op(ht.Variable("x", [[1.0], [5.0]]), None, None, name="bn")
    ema = MovingAverage([y.running_mean], None)
    executor = ht.Executor([y, ema.update])
    executor.run()
    with ema.applied(executor):
        ht.debug.recompute_running_statistics(executor, feed_dicts=[{}])
    assert state(executor)["bn_running_mean"] == [0]
    with ema.applied(executor):
        assert state(executor)["bn_running_mean"] == [3]
