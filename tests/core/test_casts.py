"""No loader, feed or load changes a value by a cast, beyond the rounding of a float."""

import math
import time

import ml_dtypes
import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn.core.casting import cast_exactly

TYPES = [np.dtype(t) for t in (*"?bBhHiIlLefd", ml_dtypes.bfloat16)]
EDGES = [2**bits + step for bits in (7, 8, 11, 16, 24, 31, 32, 53, 63, 64) for step in (-1, 0, 1)]
VALUES = [0, 1, 2, 0.5, 1e-30, 1e30, 1e300, math.inf, math.nan, *EDGES]


def is_whole(dtype):
    return dtype.kind in "iub"


def held_by(dtype):
    """Values of this type, each as an array and as an exact Python number."""
    for value in (*VALUES, *(-value for value in VALUES)):
        if not is_whole(dtype):
            with np.errstate(over="ignore"):
                array = np.float64([value]).astype(dtype)
            yield array, float(array[0])
        elif isinstance(value, int) and value in integers_of(dtype):
            yield np.array([value], dtype), value


def integers_of(dtype):
    return range(2) if dtype.kind == "b" else range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_a_cast_is_refused_just_where_it_would_change_the_value(source):
    for target in TYPES:
        for array, value in held_by(source):
            if is_whole(target):
                fits = math.isfinite(value) and value % 1 == 0 and int(value) in integers_of(target)
            else:
                with np.errstate(over="ignore"):
                    new = float(array.astype(target)[0])
                fits = new == value if is_whole(source) else math.isinf(new) == math.isinf(value)
            if fits:
                assert cast_exactly(array, target).tobytes() == array.astype(target).tobytes()
            else:
                with pytest.raises(ValueError, match="cannot hold"):
                    cast_exactly(array, target)


def batches(data, count=1, pause=0, **options):
    node = ht.dataloader_op([ht.Dataloader(data, 2, **options)])
    executor = ht.Executor([node], backends=["numpy"])
    return [time.sleep(pause) or executor.run()[0].asnumpy().tolist() for _ in range(count)]


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    "data, options, culprit",
    [
        (np.uint8([10, 255]), {"dtype": "u1", "batch_func": lambda b: b / 255}, "batch_func"),
        (np.uint8([10, 255]), {"dtype": "u1", "augment": lambda b, rng: b + 1.0}, "augment"),
        ([0.5, 1], {"dtype": "i8"}, "raw_data"),
        ([1, 2**24 + 1], {}, "raw_data"),
        ([1, -1], {"dtype": "u1", "batch_func": abs}, "raw_data"),
        ({0: 1.0, 1: 7e4}, {"dtype": "f2"}, r"raw_data\[1\]"),
    ],
)
def test_a_loader_refuses_to_change_a_value(data, options, culprit, prefetch):
    with pytest.raises(ht.FeedError, match=f"loader 'default': .*{culprit}: .* cannot hold"):
        batches(data, prefetch=prefetch, **options)


def test_what_passes_between_a_loaders_functions_is_not_cast():
    functions = {"augment": lambda batch, rng: batch / 2, "batch_func": lambda batch: batch * 4}
    assert batches([1, 3], dtype=np.uint8, **functions) == [[2, 6]]


@pytest.mark.parametrize("hook", ["batch_func", "augment"])
def test_a_function_may_use_one_buffer_for_all_its_results(hook):
    buffer = np.empty(2, np.float32)
    hooks = {hook: lambda batch, *rng: np.multiply(batch, 1, out=buffer)}
    assert batches(range(8), 4, 0.01, prefetch=3, **hooks) == np.arange(8).reshape(4, 2).tolist()
    both = [ht.dataloader_op([ht.Dataloader(data, 2, **hooks)]) for data in ([1, 2], [3, 4])]
    assert [each.asnumpy().tolist() for each in ht.Executor(both).run()] == [[1, 2], [3, 4]]


def test_items_of_several_types_keep_their_values():
    items = [[2**60 + 1, True], [2.0, np.uint8(3)]]
    for data in items, np.array(items, object), dict(enumerate(items)):
        assert batches(data, dtype=np.int64) == [[[2**60 + 1, 1], [2, 3]]]


def test_a_data_frame_is_converted_column_by_column():
    pandas = pytest.importorskip("pandas")
    frame = pandas.get_dummies(pandas.DataFrame({"a": [1.5, 2], "b": ["x", "y"]}))
    assert batches(frame) == batches(frame.to_numpy()) == [[[1.5, 1, 0], [2, 0, 1]]]
    frame = pandas.DataFrame({"id": [2**60 + 1, 0], "x": [1.0, 2], "n": pandas.array([3, 4])})
    assert batches(frame, dtype=np.int64) == [[[2**60 + 1, 1, 3], [0, 2, 4]]]
    with pytest.raises(ht.GraphError, match="column 'id': float32 cannot hold"):
        batches(frame)
    with pytest.raises(ht.GraphError, match="column 'x': expected an array of real numbers"):
        batches(frame.assign(id=1, x=["a", "b"]))


@pytest.mark.parametrize("dtype, value", [("f4", 2**24 + 1), ("i4", 0.5), ("u1", -1), ("f2", 7e4)])
def test_a_feed_or_a_load_refuses_to_change_a_value(dtype, value):
    x, w = ht.placeholder_op("x", dtype=dtype), ht.Variable("w", [1], dtype=dtype)
    executor = ht.Executor([x, w], backends=["numpy"])
    for given in [value], np.array([value]), ht.array([value], ht.cpu(), type(value)):
        with pytest.raises(ht.FeedError, match="cannot hold"):
            executor.run(feed_dict={x: given})
        with pytest.raises(ht.StateError, match="'w': .* cannot hold"):
            executor.load_dict({"w": given})
    assert list(map(float, executor.run(feed_dict={x: [2.0]}))) == [2, 1]


def test_an_integer_variable_gets_the_value_that_was_written_or_none():
    w = ht.init.constant((1,), 2**53 + 1, dtype=np.int64, name="w")
    assert ht.Executor([w]).state_dict()["w"].tolist() == [2**53 + 1]
    small = ht.Variable("small", [1.0], dtype=np.int32)
    for value in 2**40, 0.5:
        with pytest.raises(ht.GraphError, match="int32 cannot hold"):
            ht.Variable("v", [value], dtype=np.int32)
        with pytest.raises(ht.GraphError, match="that int32 can hold"):
            ht.assign_op(small, value)
