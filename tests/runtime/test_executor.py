"""Runs, results, state and errors."""

import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
from classifier import classifier, same_state
from support import CPU_BACKENDS, error, run, slots

import hetu_bn as ht
from hetu_bn.ops.base.writes import WriteInModeOp


def test_one_element_results_convert_to_numbers():
    (x,), feeds = slots(np.float32([1, 2]))
    (total,) = ht.Executor([ht.reduce_sum_op(x, None)]).run(feed_dict=feeds)
    array = total.asnumpy()
    assert array.shape == (1,)
    assert "%f" % array == f"{array:f}" == "%f" % total == "3.000000"  # noqa: UP031
    assert float(array + 1) == 4 and np.mean([array, array]) == 3


@pytest.mark.parametrize("size", [4, 100_000])
def test_later_runs_never_change_earlier_results(size):
    x, weight = ht.placeholder_op("x"), ht.init.ones((size,))
    doubled = x * 2
    step = ht.optim.SGDOptimizer(1).minimize(weight)
    executor = ht.Executor(
        [doubled, doubled, x, weight, ht.array_reshape_op(doubled, (2, -1)), step]
    )
    kept = []
    for i in range(8):
        feed = np.full(size, i, np.float32)
        *values, nothing = executor.run(feed_dict={x: feed}, convert_to_numpy_ret_vals=True)
        assert nothing is None and (feed == i).all()
        assert not np.shares_memory(values[0], values[1]) and not np.shares_memory(values[2], feed)
        kept.append([value[..., 1:] for value in values])  # a view alone must hold the memory
    for i, values in enumerate(kept):
        assert [set(value.ravel()) for value in values] == [{2 * i}] * 2 + [{i}, {1 - i}, {2 * i}]


@pytest.mark.parametrize("backend", ["numba", "numpy"])
def test_updates_read_old_values_and_chain(backend):
    a, b = ht.Variable("a", [2.0]), ht.Variable("b", [3.0])
    steps = [ht.optim.SGDOptimizer(rate).minimize(a * b) for rate in (1, 0.5)]
    _, executor = run(steps, backends=[backend])
    assert executor.state_dict() == {"a": 2 - 1.5 * 3, "b": 3 - 1.5 * 2}
    _, executor = run(steps[:1], backends=[backend])
    assert executor.state_dict() == {"a": -1, "b": 1}


def test_variables_are_shared_only_through_config():
    weight = ht.Variable("w", [1.0])
    trainer = ht.Executor([ht.optim.SGDOptimizer(1).minimize(weight)])
    shared, apart = ht.Executor([weight], config=trainer.config), ht.Executor([weight])
    trainer.run()
    assert (float(shared.run()[0]), float(apart.run()[0])) == (0, 1)
    assert float(trainer.run(eval_node_list=[weight + ht.Variable("new", [5.0])])[0]) == 5


def test_repeated_names_depend_only_on_structure():
    def names():
        x = ht.placeholder_op("x")
        for value in range(3):
            x = x * ht.Variable("w", [value])
        return {name: float(value[0]) for name, value in ht.Executor([x]).state_dict().items()}

    assert names() == names() == {"w": 0, "w:1": 1, "w:2": 2}


def test_load_dict_lists_every_problem_and_loads_nothing():
    executor, _ = classifier()
    before = executor.state_dict()
    state = {name: value + 1 for name, value in before.items() if name != "head_bias"}
    with pytest.raises(ht.StateError, match=r"(?s)head_bias.*extra.*stem_weight"):
        executor.load_dict({**state, "extra": 1, "stem_weight": np.ones(3)})
    assert same_state(executor.state_dict(), before)
    executor.load_dict({"head_bias": np.ones(10), "extra": 1}, strict=False)
    assert executor.state_dict()["head_bias"].all()


def test_folded_weights_follow_the_variables():
    executor, feeds = classifier()
    plain = ht.Executor(executor._groups, config=executor.config, optimize=False)
    halved = {name: value / 2 for name, value in executor.state_dict().items()}
    for change in (
        list,
        lambda: executor.run("train", None, feeds),
        lambda: plain.load_dict(halved),
    ):
        change()
        got, want = (each.run("test", None, feeds, True)[0] for each in (executor, plain))
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)
    assert "BatchNormOp" not in {step.op_type for step in executor.plan("test").steps}


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    ("slot", "value", "kind", "text"),
    [
        (0, np.ones((32, 4, 16, 16)), ht.ShapeError, "3 input channels"),
        (0, np.ones((32, 3, 16)), ht.ShapeError, "rank 4"),
        (0, "text", ht.FeedError, "numbers"),
        (0, [[1, 2], [3]], ht.FeedError, "numbers"),
        (0, np.ones((32, 3, 16, 16), complex), ht.FeedError, "real numbers"),
        (0, None, ht.FeedError, "numbers"),
        (1, ..., ht.FeedError, "needs a value"),
        (1, np.arange(31), ht.ShapeError, r"labels must have shape \(32,\)"),
        (1, np.full(32, 10), ht.LabelError, "0 to 9, got 10"),
        (1, np.full(32, -2), ht.LabelError, "got -2"),
        (1, np.full(32, 0.5), ht.LabelError, "got 0.5"),
    ],
)
def test_a_bad_run_names_its_line_and_changes_nothing(slot, value, kind, text, backend):
    executor, feeds = classifier(backends=[backend])
    before, bad = executor.state_dict(), {**feeds, list(feeds)[slot]: value}
    with pytest.raises(kind, match=text) as caught:
        executor.run("train", feed_dict={k: v for k, v in bad.items() if v is not ...})
    assert "test_executor.py:" in str(caught.value) or "resnet.py:" in str(caught.value)
    assert same_state(executor.state_dict(), before)
    assert np.isfinite(float(executor.run("train", feed_dict=feeds)[0]))


def test_bad_executor_arguments():
    x = ht.placeholder_op("x")
    with pytest.raises(ht.BackendError, match="unknown back end 'mkl'"):
        ht.Executor([x], backends=["mkl"])
    with pytest.raises(ht.GraphError, match="num_threads"):
        ht.Executor([x], num_threads=0)
    with pytest.raises(ht.GraphError, match="'default'"):
        ht.Executor([x]).run("train")
    with pytest.raises(ht.FeedError, match="must be nodes"):
        ht.Executor([x]).run(feed_dict={"x": 1})


def test_a_plan_too_large_for_memory():
    (a, b), feeds = slots(np.ones((2**20, 1), np.float32), np.ones((1, 2**20), np.float32))
    with pytest.raises(ht.OutOfMemoryError, match=r"(?s)\(1048576, 1048576\).*a \+ b"):
        run([ht.reduce_sum_op(a + b, None)], feeds)
    with pytest.raises(ht.OutOfMemoryError, match="huge"):
        ht.Executor([ht.init.zeros((2**20, 2**20), name="huge")])


def test_a_value_that_will_not_convert_says_why():
    class Stubborn:
        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("detach me first")

    class Nowhere:
        def __dlpack_device__(self):
            raise KeyError("detach me first")

    x = ht.placeholder_op("x")
    executor = ht.Executor([x + ht.Variable("w", [1.0])])
    for value, cause in [
        (Stubborn(), RuntimeError),
        ([Stubborn()], RuntimeError),
        (Nowhere(), KeyError),
    ]:
        with pytest.raises(ht.FeedError, match=r"(?s)detach me first.*test_executor.py") as caught:
            executor.run(feed_dict={x: value})
        assert isinstance(caught.value.__cause__, cause)
        with pytest.raises(ht.StateError, match="'w'.*detach me first"):
            executor.load_dict({"w": value})


def test_a_load_that_matches_no_name_warns():
    executor = ht.Executor([ht.Variable("w", [1.0])])
    with pytest.warns(UserWarning, match=r"\['module.w'\].*\['w'\]") as caught:
        executor.load_dict({"module.w": [2.0]}, strict=False)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        executor.load_dict({"module.w": [2.0], "w": [3.0]}, strict=False)


def test_a_result_formats_and_indexes():
    total, values = ht.Executor([ht.Variable("a", [0.25]), ht.Variable("b", [[1, 2]])]).run()
    assert (f"{total:.3f}", total.item(), values[0, 1]) == ("0.250", 0.25, 2)
    values[0][0] = 5
    assert values[0].tolist() == [1, 2]


def test_a_steady_step_allocates_no_activation():
    executor, feeds = classifier()
    for _ in range(2):
        executor.run("train", feed_dict=feeds)
    tracemalloc.start()
    executor.run("train", feed_dict=feeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    smallest_activation = 32 * 16 * 8 * 8 * 4
    assert peak < smallest_activation / 4


def test_loaders_of_a_run_keep_images_with_their_labels():
    def loader(count, shuffle):
        return ht.dataloader_op([ht.Dataloader(np.arange(count), 8, shuffle=shuffle)])

    (images, labels), _ = run([loader(32, True), loader(32, False)], seed=0)
    assert images.tolist() == labels.tolist() != list(range(8))
    with pytest.raises(ht.FeedError, match=r"\(32, 8, 4\) and \(33, 8, 4\)"):
        run([loader(32, True), loader(33, True)])


def test_a_run_from_inside_a_step_is_refused():
    class Reentrant(ht.Op):
        def infer_shape(self, input_shapes):
            return (1,)

        def compute(self, input_vals, output_val, stream_handle=None):
            executor.run()

    executor = ht.Executor([Reentrant(Reentrant, [])])
    with pytest.raises(ht.HetuError, match="inside one of its own steps"):
        executor.run()


def _batch_norm_and_gradient(x, other):
    y = ht.batch_normalization_op(x, None, None, training=True)
    return [y, *ht.gradients(y, [x], other)]


def _convolution_with_residual(x, other):
    x, other = (ht.transpose_op(each, (0, 3, 1, 2)) for each in (x, other))  # channels last
    y = ht.conv2d_op(x, ht.init.he_normal((16, 16, 1, 1))) + other
    return [ht.transpose_op(y, (0, 2, 3, 1))]


@pytest.mark.parametrize(
    ("build", "backend"),
    [
        (_batch_norm_and_gradient, "numba"),
        (_convolution_with_residual, "numba"),
        (_convolution_with_residual, "onednn"),
        (lambda x, other: [ht.batch_matmul_op(x, other)], "onednn"),
        (lambda x, other: [ht.batch_matmul_op(x, other, True) + x, x.argmax(-1)], "numba"),
        (lambda x, other: [ht.max_pool_op(x, 1), ht.dropout_op(other, 1)], "numba"),
        (lambda x, other: [x - other, ht.tanh_op(x), ht.concat_op(x, other, 2)], "numba"),
    ],
)
def test_kernels_follow_each_runs_arrays_and_keep_none(build, backend):
    inputs = ht.placeholder_op("x"), ht.placeholder_op("other")
    nodes, rng = build(*inputs), np.random.default_rng(0)
    fast, slow = (ht.Executor(nodes, seed=0, backends=[name]) for name in (backend, "numpy"))
    feeds = [{n: rng.standard_normal((4, 16, 16, 16), np.float32) for n in inputs} for _ in "abc"]
    results = [fast.run(feed_dict=each, convert_to_numpy_ret_vals=True) for each in feeds]
    assert {step.backend for step in fast.plan().steps} == {backend}
    for each, values in zip(feeds, results, strict=True):
        for got, want in zip(values, slow.run(feed_dict=each), strict=True):
            assert error(got, want) < 1e-5
    last_feed = weakref.ref(each[inputs[0]])
    del feeds, each
    assert last_feed() is None


@pytest.mark.parametrize("size", [3, 99])
def test_a_result_may_also_be_a_variables_new_value(size):
    v = ht.Variable("v", np.zeros((size, size), np.float32), trainable=False)
    (x,), feeds = slots(np.ones((size, size), np.float32))
    executor = ht.Executor({"write": [WriteInModeOp(v, x * 2, training=True)], "read": [v]})
    (result,) = executor.run("write", feed_dict=feeds, inference=False)
    assert (result.asnumpy() == 2).all()
    assert (executor.run("read")[0].asnumpy() == 2).all()
