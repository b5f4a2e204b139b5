"""An optimizer that leaves unused rows alone touches only the rows that were looked up."""

import ml_dtypes
import numpy as np
import pytest
from support import backends_of, error

import hetu_bn as ht
from hetu_bn.graph.traversal import topo_sort

ROWS = 300
OPTIMIZERS = {
    "sgd": lambda: ht.optim.SGDOptimizer(0.1),
    "adagrad": lambda: ht.optim.AdaGradOptimizer(0.1, 0.01),
}
each_setup = pytest.mark.parametrize("backends", [None, ("onednn", "numpy")])


def recommender(dtype=np.float32, rows=ROWS):
    """One table is looked up twice, another is a vector, and a third variable is dense."""
    users, items = (ht.placeholder_op(name, dtype=np.int64) for name in ("users", "items"))
    table = ht.init.random_normal((rows, 19), name="table", dtype=dtype)
    bias = ht.init.random_normal((rows,), name="bias", dtype=dtype)
    gain = ht.init.random_normal((19,), name="gain", dtype=dtype)
    scores = (ht.embedding_lookup_op(table, users) * table[items] * gain).sum(-1) + bias[items]
    return users, items, ((scores - 1) ** 2).mean()


def batches(users, items):
    """With many repeats, and with the last rows counted from the end."""
    rng = np.random.default_rng(0)
    for shape in [(8, 4), (8, 4), (1, 1), (5, 7)]:
        yield {users: rng.integers(0, 9, shape) ** 2, items: rng.integers(-6, 6, shape)}


def whole_table_steps(executor):
    """A step that puts rows where the table lies does not go over it."""
    return [
        step
        for step in executor.plan().steps
        if any(value.shape[:1] == (ROWS,) and value.base is None for value in step.results)
    ]


@each_setup
@pytest.mark.parametrize("clip_norm", [None, 0.5])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_follows_pytorch_and_no_step_goes_over_the_table(kind, clip_norm, backends):
    torch = pytest.importorskip("torch")
    users, items, loss = recommender()
    update = OPTIMIZERS[kind]().minimize(loss, clip_norm=clip_norm)
    executor = ht.Executor([loss, update], seed=0, backends=backends)
    names, first = ("table", "bias", "gain"), executor.state_dict()
    table, bias, gain = weights = [torch.tensor(first[n]).double().requires_grad_() for n in names]
    if kind == "sgd":
        optimizer = torch.optim.SGD(weights, 0.1)
    else:
        optimizer = torch.optim.Adagrad(weights, 0.1, initial_accumulator_value=0.01, eps=1e-7)
    for feeds in batches(users, items):
        got, _ = executor.run(feed_dict=feeds)
        scores = (table[feeds[users]] * table[feeds[items]] * gain).sum(-1) + bias[feeds[items]]
        optimizer.zero_grad()
        (want := ((scores - 1) ** 2).mean()).backward()
        torch.nn.utils.clip_grad_norm_(weights, clip_norm or np.inf)
        optimizer.step()
        assert float(got) == pytest.approx(want.item(), rel=1e-5)
    for name, weight in zip(names, weights, strict=True):
        assert error(executor.state_dict()[name], weight.detach()) < 1e-5
    np.testing.assert_array_equal(executor.state_dict()["table"][65:-6], first["table"][65:-6])
    assert not whole_table_steps(executor)
    for op_type in ("MergeRowsOp", "PutRowsOp"):
        assert backends_of(executor, op_type) == {"numpy" if backends else "numba"}


def trained(nodes, feeds, **options):
    executor = ht.Executor(nodes, seed=0, **options)
    results = [executor.run(feed_dict=each, convert_to_numpy_ret_vals=True) for each in feeds]
    values = [value for run in results for value in run if value is not None]
    # A row of a float32 copy is filled by its first update.
    state = [value for name, value in executor.state_dict().items() if "/float32" not in name]
    return [*values, *state], executor


def assert_like_the_dense_update(nodes, users, items, limit=1e-5, **options):
    got, executor = trained(nodes, batches(users, items), **options)
    want, _ = trained(nodes, batches(users, items), optimize=False, backends=["numpy"])
    for ours, dense in zip(got, want, strict=True):
        assert error(ours, dense) < limit
    return executor


@pytest.mark.parametrize(("dtype", "limit"), [(np.float64, 1e-13), (ml_dtypes.bfloat16, 0.03)])
def test_other_types(dtype, limit):
    users, items, loss = recommender(dtype)
    update = OPTIMIZERS["adagrad"]().minimize(loss)
    assert not whole_table_steps(assert_like_the_dense_update([update], users, items, limit))


@each_setup
@pytest.mark.parametrize("check_numerics", [False, True])
def test_with_other_readers_and_writers_of_the_table(backends, check_numerics):
    users, items, loss = recommender()
    (table,) = (node for node in topo_sort([loss]) if node.name == "table")
    nodes = [table, *ht.gradients(loss, [table]), ht.optim.MovingAverage([table], 0.5).update]
    nodes += [make().minimize(loss) for make in OPTIMIZERS.values()]
    options = {"backends": backends, "check_numerics": check_numerics}
    assert backends_of(assert_like_the_dense_update(nodes, users, items, **options), "PutRowsOp")


@pytest.mark.parametrize(
    "minimize",
    [
        ht.optim.SGDOptimizer(0.01, l2reg=0.1).minimize,
        ht.optim.SGDOptimizer(0.01, momentum=0.5).minimize,
        ht.optim.RMSPropOptimizer().minimize,
        lambda loss: ht.optim.SGDOptimizer(0.01).minimize(loss, accumulate=2),
    ],
)
def test_a_rule_that_moves_unused_rows_stays_dense(minimize):
    users, items, loss = recommender()
    executor = assert_like_the_dense_update([minimize(loss)], users, items)
    assert not backends_of(executor, "PutRowsOp")


def test_a_table_that_is_also_used_whole_stays_dense():
    table, index = ht.Variable("table", np.ones((ROWS, 2))), ht.placeholder_op("index")
    executor = ht.Executor([ht.optim.SGDOptimizer(1).minimize(table[index].sum() + table.sum())])
    executor.run(feed_dict={index: [1, 1]})
    assert executor.state_dict()["table"][:3, 0].tolist() == [0, -2, 0]


@each_setup
def test_a_bad_index_changes_no_row(backends):
    table, index = ht.Variable("table", np.ones((ROWS, 2))), ht.placeholder_op("index")
    update = ht.optim.SGDOptimizer(1).minimize(table[index].sum())
    executor = ht.Executor([update], backends=backends)
    with pytest.raises(ht.LabelError, match="got 300"):
        executor.run(feed_dict={index: [1, ROWS]})
    executor.run(feed_dict={index: [2, 2]})
    assert executor.state_dict()["table"][:, 0].tolist() == [1, 1, -1, *[1] * (ROWS - 3)]
    assert not whole_table_steps(executor)


def test_threads_change_no_bit_and_each_kernel_agrees_with_numpy():
    users, items, loss = recommender(rows=50_000)
    update = OPTIMIZERS["adagrad"]().minimize(loss)
    picks = np.random.default_rng(0).zipf(1.2, (2, 10_000)) % 50_000
    feeds = {users: picks[0], items: picks[1]}
    one, three = (trained([update], [feeds], num_threads=n)[0] for n in (1, 3))
    np.testing.assert_equal(one, three)
    plan = ht.testing.compare_backends([update], feeds)
    assert "MergeRowsOp" in {step.op_type for step in plan.steps}
