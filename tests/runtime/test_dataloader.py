"""Dataloader and dataloader_op."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import hetu_bn as ht


def batches(count, *arguments, **options):
    executor = ht.Executor([ht.dataloader_op([ht.Dataloader(*arguments, **options)])], seed=0)
    return executor.get_batch_num(), [executor.run()[0].asnumpy().tolist() for _ in range(count)]


def test_batches_wrap_around():
    assert batches(3, range(5), 2) == (2, [[0, 1], [2, 3], [0, 1]])
    assert batches(4, range(5), 2, drop_last=False) == (3, [[0, 1], [2, 3], [4], [0, 1]])
    assert batches(2, range(2), 5) == (1, [[0, 1], [0, 1]])


def test_func_maps_once_and_batch_func_may_work_in_place():
    data, calls = np.arange(4, dtype=np.float32), []

    def negate(batch):
        batch *= -1
        return batch

    got = batches(3, data, 2, func=lambda raw: calls.append(1) or raw[::-1], batch_func=negate)
    assert got == (2, [[-3, -2], [-1, 0], [-3, -2]])
    assert (calls, data.tolist()) == ([1], [0, 1, 2, 3])


def test_shuffling_is_by_sample_with_one_order_for_a_name():
    x, y = (ht.dataloader_op([ht.Dataloader(np.arange(24) * k, 6, shuffle=True)]) for k in (1, 2))
    executor = ht.Executor([x, y], seed=0)
    drawn = np.array([executor.run(convert_to_numpy_ret_vals=True) for _ in range(8)])
    np.testing.assert_array_equal(drawn[:, 0] * 2, drawn[:, 1])
    first, second = drawn[:, 0].reshape(2, 24).tolist()
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second and np.ptp(first[:6]) > 5


def test_each_name_has_its_own_loader_and_position():
    x = ht.dataloader_op([[range(4), 1, "a"], {"raw_data": [8, 9], "batch_size": 1, "name": "b"}])
    executor = ht.Executor({"a": [x], "b": [x], "c": [x]})
    assert [float(executor.run(name)[0]) for name in "aabab"] == [0, 1, 8, 2, 9]
    with pytest.raises(ht.FeedError, match="expected a loader named 'c'"):
        executor.run("c")


def test_a_fetched_batch_is_the_callers_own():
    data = np.ones(2, np.float32)
    ht.Executor([ht.dataloader_op([[data, 2]])]).run(convert_to_numpy_ret_vals=True)[0][:] = 0
    assert data.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "i8", "f2", ">f8", ml_dtypes.bfloat16])
def test_any_type_of_number(dtype):
    assert batches(1, np.asfortranarray(np.eye(2), dtype), 2)[1] == [[[1, 0], [0, 1]]]


def test_integers_stay_exact_when_asked_for():
    assert batches(1, [2**60 + 1], 1, dtype=np.int64)[1] == [[2**60 + 1]]


def test_a_memory_map_is_read_a_batch_at_a_time(tmp_path):
    np.save(tmp_path / "data.npy", np.full((4096, 1024), 7, np.uint8))
    data = np.load(tmp_path / "data.npy", mmap_mode="r")
    batches(1, range(2), 1, shuffle=True)  # imports allocate too
    tracemalloc.start()
    got = batches(1, data, 2, shuffle=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert got == (2048, [[[7] * 1024] * 2])
    assert peak < data.nbytes / 4


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: ht.Dataloader([], 1), "one sample or more"),
        (lambda: ht.Dataloader([[1], [1, 2]], 1), "raw_data: expected an array"),
        (lambda: ht.Dataloader("train.npy", 1), "raw_data: expected an array"),
        (lambda: ht.Dataloader((np.eye(2), [0, 1, 2]), 1), r"give list\(zip\(inputs, labels"),
        (lambda: ht.Dataloader([1], 0), "batch_size must be 1 or more"),
        (lambda: ht.Dataloader([1], 1, ("a", "b")), "name must be one name"),
        (lambda: ht.Dataloader([1], 1, "a", None, True), "batch_func must be a function"),
        (lambda: ht.Dataloader([1], 1, augment=True), "augment must be a function"),
        (lambda: ht.Dataloader([1], 1, prefetch=-1), "prefetch must be 0 or more"),
        (lambda: ht.Dataloader({}, 1), "one sample or more"),
        (lambda: ht.dataloader_op([[[1], 1], [[1], 1]]), "distinct names"),
        (lambda: ht.dataloader_op([np.ones(3)]), "needs Dataloader objects"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ht.GraphError, match=message):
        make()
