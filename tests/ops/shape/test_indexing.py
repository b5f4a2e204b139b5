"""Indexing, gathering, resizing and border padding, against PyTorch and on bad input."""

import re

import ml_dtypes
import numpy as np
import pytest
from support import backends_of, error, run, slots

import hetu_bn as ht
from cpu_links.jit import compiler

torch = pytest.importorskip("torch")

import indexing_cases as cases  # noqa: E402

each_kind = pytest.mark.parametrize("kind", cases.KINDS)
MOVES = "PositionsOp", "TakeOp", "ScatterAddOp"


def seeds(quick, all):
    return [pytest.param(n, marks=[pytest.mark.slow] * (n >= quick)) for n in range(all)]


@each_kind
@pytest.mark.parametrize("seed", seeds(10, 60))
def test_to_second_order_against_pytorch(kind, seed):
    problem = kind(seed)
    for dtype, backend, limit in [
        (np.float64, "numpy", 1e-12),
        (np.float64, "numba", 1e-12),
        (np.float32, "numba", 2e-5),
    ]:
        nodes, feeds, expected = cases.to_second_order(problem, dtype, seed)
        values, executor = run(nodes, feeds, backends=[backend])
        for got, want in zip(values, expected, strict=True):
            assert error(got, want) < limit, problem.settings
        assert all(backends_of(executor, op_type) <= {backend} for op_type in MOVES)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", ml_dtypes.bfloat16])
def test_every_type_is_moved_as_it_is(dtype):
    array = np.random.default_rng(0).integers(0, 2**62, (6, 37)).astype(dtype)
    (x,), feeds = slots(array)
    (got,), executor = run([x[[4, -1, 4], ::-3]], feeds)
    assert backends_of(executor, "TakeOp") == {"numba"}
    assert got.dtype == dtype and got.tobytes() == array[[4, -1, 4], ::-3].tobytes()


def test_the_number_of_threads_changes_no_bit():
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((3, 7, 50, 61), np.float32), rng.integers(0, 3, 9)
    (x, rows, picks), feeds = slots(*arrays, rng.integers(0, 50, (3, 7, 70, 61)))
    results = ht.interpolate_op(x, (77, 90)), x[rows], ht.gather_op(x, 2, picks)
    nodes = [node for y in results for node in (y, *ht.gradients(y * y, [x]))]
    one, *others = (run(nodes, feeds, num_threads=n)[0] for n in (1, 2, 5))
    for values in others:
        np.testing.assert_equal(values, one)
    for got, want in zip(one, run(nodes, feeds, backends=["numpy"])[0], strict=True):
        assert error(got, want) < 1e-6


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize(
    ("dtype", "bad"),
    [
        *(("float32", bad) for bad in (5, -1, 0.5, np.nan, np.inf, -np.inf, 2.0**40)),
        *(("int64", bad) for bad in (5, -1, 2**32, -(2**53))),
        ("uint8", 255),
    ],
)
def test_a_bad_index_is_named_and_changes_nothing(backend, dtype, bad):
    table, index = ht.Variable("table", np.ones((5, 3))), ht.placeholder_op("index", dtype=dtype)
    rows = ht.embedding_lookup_op(table, index)
    executor = ht.Executor([ht.optim.SGDOptimizer(1).minimize(rows.sum())], backends=[backend])
    with pytest.raises(ht.LabelError, match=re.escape(f"0 to 4, got {bad:.17g}")) as caught:
        executor.run(feed_dict={index: np.array([1] * 40 + [bad] + [2] * 40, dtype)})
    assert "embedding_lookup_op(table, index)" in str(caught.value)
    executor.run(feed_dict={index: np.array([4] * 81, dtype)})
    assert executor.state_dict()["table"][:, 0].tolist() == [1, 1, 1, 1, -80]


@pytest.mark.parametrize(
    ("build", "bad"),
    [(lambda x, i: x[:, i], -8), (lambda x, i: x[i], 5), (lambda x, i: ht.gather_op(x, 1, i), -1)],
)
def test_a_gradient_alone_checks_its_indices(build, bad):
    (x, index), feeds = slots(np.ones((5, 7), np.float32), np.array([[0, bad]]))
    with pytest.raises(ht.LabelError, match=f"got {bad}"):
        run(ht.gradients(build(x, index), [x]), feeds)


def test_a_float_index_that_may_have_been_rounded_is_refused():
    (x, index), feeds = slots(np.arange(3000.0), np.float16([2049]))
    with pytest.raises(ht.LabelError, match="float16 rounds larger ones"):
        run([x[index]], feeds)


def test_nothing_to_look_up():
    (table, index), feeds = slots(np.ones((5, 3), np.float32), np.zeros((0, 2), np.int64))
    rows = ht.embedding_lookup_op(table, index)
    (got, grad), _ = run([rows, *ht.gradients(rows, [table])], feeds)
    assert got.shape == (0, 2, 3)
    np.testing.assert_array_equal(grad, np.zeros((5, 3)))


def test_a_half_precision_table_sums_its_gradient_in_float32():
    (table, index), feeds = slots(np.ones((2, 3), np.float16), np.zeros(5000, np.int64))
    (grad,), _ = run(ht.gradients(table[index], [table]), feeds)
    assert grad[:, 0].tolist() == [5000, 0]


def test_a_new_shape_compiles_nothing(monkeypatch):
    x, index = ht.placeholder_op("x"), ht.placeholder_op("index")
    results = ht.interpolate_op(ht.pad_op(x, [(1, 2)], "EDGE"), None, 1.5), x[index, ::-2]
    executor = ht.Executor([*results, *(ht.gradients(y, [x])[0] for y in results)])
    executor.run(feed_dict={x: np.ones((2, 3, 4, 5)), index: [0, 1]})
    monkeypatch.setattr(compiler, "compile_function", lambda *_, **__: pytest.fail("it compiled"))
    executor.run(feed_dict={x: np.ones((3, 17, 9, 40)), index: [0, 1, 2] * 30})


@pytest.mark.parametrize(
    "between",
    [
        lambda h: ht.interpolate_op(h, scale_factor=2, mode="nearest"),
        lambda h: ht.interpolate_op(h, (7, 13), mode="bilinear"),
        lambda h: ht.pad_op(h, [(1, 1), (2, 0)], "REFLECT"),
        lambda h: h[:, ::-1, 1:, ::2],
    ],
)
def test_images_stay_channels_last(between):
    (x,), feeds = slots(np.ones((2, 3, 10, 10), np.float32))
    h = between(ht.conv_op(x, ht.init.he_normal((8, 3, 3, 3))))
    loss = (ht.conv_op(h, ht.init.he_normal((8, 8, 3, 3))) ** 2).mean()
    _, executor = run([ht.optim.SGDOptimizer(0.1).minimize(loss)], feeds)
    assert backends_of(executor, "TakeOp") == backends_of(executor, "ScatterAddOp") == {"numba"}
    copied = [step.inputs[0].shape for step in executor.plan().steps if step.op_type == "ReorderOp"]
    assert [shape for shape in copied if shape[0] == 2] == [feeds[x].shape]


def test_the_size_may_follow_another_node():
    x, like = ht.placeholder_op("x"), ht.placeholder_op("like")
    y = ht.interpolate_op(x, like, mode="linear", align_corners=True)
    executor = ht.Executor([y, *ht.gradients(y, [like])])
    for size in (3, 5):
        got, grad = executor.run(
            "default", None, {x: [[[0, 4]]], like: np.ones((7, 2, size))}, True
        )
        np.testing.assert_array_equal(got, [[np.linspace(0, 4, size)]])
        assert not grad.any()


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("odd", [np.nan, -np.inf, np.inf, 1])
def test_the_second_derivative_of_max_pooling_picks_what_pytorch_picks(rank, odd):
    rng = np.random.default_rng(0)
    image = rng.choice(np.float32([odd, odd, 0, -1]), (2, 19, *[6] * rank))
    values = rng.standard_normal(image.shape, np.float32)
    pool = getattr(torch.nn.functional, f"max_pool{rank}d")
    _, places = pool(torch.tensor(image), 3, 2, 1, ceil_mode=True, return_indices=True)
    want = torch.tensor(values).flatten(2).gather(2, places.flatten(2)).reshape(places.shape)
    (x, v, dy), feeds = slots(image, values, want.numpy())
    (dx,) = ht.gradients(ht.max_pool_op(x, 3, stride=2, padding=1, ceil_mode=True), [x], dy)
    (got,), executor = run(ht.gradients(dx, [dy], v), feeds)
    assert backends_of(executor, "MaxPool2dGatherOp") == {"numba"}
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda x: x[0, 0, 0, 0], ht.ShapeError, "too many indices"),
        (lambda x: x[:, 4], ht.ShapeError, "index 4 is out of range for axis 1"),
        (lambda x: x[:, -5], ht.ShapeError, "index -5 is out of range"),
        (lambda x: x[::0], ht.GraphError, "step must be other than 0"),
        (lambda x: x[1.5:], ht.GraphTypeError, "slice's bound"),
        (lambda x: x[:x], ht.GraphTypeError, "slice's bound"),
        (lambda x: x[1.5], ht.GraphTypeError, "an index must be"),
        (lambda x: x["a"], ht.GraphTypeError, "an index must be"),
        (lambda x: x[[[0], [0, 1]]], ht.GraphTypeError, "an index must be"),
        (lambda x: x[True], ht.GraphTypeError, "where_op"),
        (lambda x: x[x > 0], ht.GraphTypeError, "where_op"),
        (lambda x: x[[0], [1]], ht.GraphError, "at most one array"),
        (lambda x: x[..., 0, ...], ht.GraphError, r"at most one \.\.\."),
        (lambda x: ht.gather_op(x, 3, x), ht.ShapeError, "axis 3 is out of range"),
        (lambda x: ht.gather_op(x, x, 1), ht.GraphTypeError, "dim"),
        (lambda x: ht.gather_op(x, 1, [0]), ht.ShapeError, "the index must have the rank"),
        (lambda x: ht.gather_op(x, 1, [[[0] * 9]]), ht.ShapeError, "no larger"),
        (lambda x: ht.embedding_lookup_op(x, None), ht.GraphTypeError, "an index must be"),
        (lambda x: ht.embedding_lookup_op([[1.0]], x), ht.GraphTypeError, "must be a node"),
        (lambda x: ht.interpolate_op(x), ht.GraphError, "exactly one of size and scale_factor"),
        (lambda x: ht.interpolate_op(x, 4, 2), ht.GraphError, "exactly one of"),
        (lambda x: ht.interpolate_op(x, 4), ht.ShapeError, "for mode 'bicubic'.*rank 4"),
        (lambda x: ht.interpolate_op(x, 4, mode="area"), ht.GraphError, "mode must be one of"),
        (lambda x: ht.interpolate_op(x, 0, mode="linear"), ht.GraphError, "size must be 1 or"),
        (lambda x: ht.interpolate_op(x, 2.5, mode="linear"), ht.GraphTypeError, "size"),
        (lambda x: ht.interpolate_op(x, (4, 4), mode="linear"), ht.ShapeError, "size must have"),
        (lambda x: ht.interpolate_op(x, None, -1), ht.GraphError, "scale_factor"),
        (lambda x: ht.interpolate_op(x, None, "2"), ht.GraphTypeError, "scale_factor"),
        (lambda x: ht.interpolate_op(x, None, 0.1, "linear"), ht.ShapeError, "may be empty"),
        (lambda x: ht.interpolate_op(x, 4, None, "nearest", True), ht.GraphError, "align_corners"),
        (lambda x: ht.pad_op(x, [(8, 0)], "REFLECT"), ht.ShapeError, "size 9 or more"),
        (lambda x: ht.pad_op(x, [(1, 1)], "WRAP"), ht.GraphError, "mode must be"),
        (lambda x: ht.pad_op(x, (1, 1), "EDGE"), ht.GraphError, r"\(before, after\) pairs"),
    ],
)
def test_bad_arguments(build, kind, message):
    with pytest.raises(kind, match=message) as caught:
        build(ht.placeholder_op("x", shape=(None, 4, 8)))
    assert "test_indexing.py" in str(caught.value)
