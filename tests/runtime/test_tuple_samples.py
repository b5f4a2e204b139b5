"""Loaders whose samples are tuples."""

import collections
import copy
import pickle

import numpy as np
import pytest

import hetu_bn as ht

PREFETCH = pytest.mark.parametrize("prefetch", [0, 2])
BIG = 2**60  # no float holds the labels


class Pairs:
    def __init__(self):
        self.read, self.buffer = [], np.zeros(2)

    def __len__(self):
        return 11

    def __getitem__(self, index):
        self.read.append(index)
        self.buffer[:] = index, 0.5
        return self.buffer, BIG + index


def executor_for(data, batch_size=2, seed=0, **options):
    nodes = ht.dataloader_op([ht.Dataloader(data, batch_size, **options)])
    assert type(nodes) is tuple
    return ht.Executor(nodes, seed=seed, backends=["numpy"])


def take(executor, count=1):
    return [[batch.asnumpy().tolist() for batch in executor.run()] for _ in range(count)]


def types(executor):
    return [batch.dtype.name for batch in executor.run()]


def jitter(batch, rng):
    x, y = batch
    x[:, 1] = rng.random(len(x))
    return x, y


@PREFETCH
def test_members_stay_together_and_each_sample_is_read_once(prefetch):
    data = Pairs()
    executor = executor_for(data, 4, shuffle=True, drop_last=False, prefetch=prefetch)
    x, y = (sum(parts, []) for parts in zip(*take(executor, 3), strict=True))
    order = [label - BIG for label in y]
    assert x == [[i, 0.5] for i in order] and order != sorted(order) == list(range(11))
    assert data.read[:12] == [0, *order]


def test_floats_get_the_dtype_and_integers_keep_their_own():
    sample = np.ones(2), 0.5, 1, np.ones(2, np.uint8), np.ones(1, ">i4"), True
    kept = ["int64", "uint8", "int32", "bool"]
    assert types(executor_for([sample])) == ["float32", "float32", *kept]
    assert types(executor_for([sample], dtype=np.float16)) == ["float16", "float16", *kept]


def test_a_named_tuple_and_a_tuple_of_one():
    pair = collections.namedtuple("Pair", "image label")
    assert take(executor_for([pair([1.5], 2)])) == [[[[1.5]], [2]]]
    assert take(executor_for([([1.5],)])) == [[[[1.5]]]]


def test_a_list_of_tuples_of_numbers_is_a_table():
    x = ht.dataloader_op([ht.Dataloader([(1, 2.5), (3, 4)], 2)])
    assert take(ht.Executor([x])) == [[[[1, 2.5], [3, 4]]]]


def test_the_functions_decide_the_members_and_their_types():
    def one_hot(batch):
        assert type(batch) is tuple
        return batch[0] / 255, np.eye(2)[batch[1]], batch[1]

    data = [(np.uint8([255, 0]), 1), (np.uint8([0, 255]), 0)]
    executor = executor_for(data, augment=lambda b, rng: [b[0][:, ::-1], b[1]], batch_func=one_hot)
    assert types(executor) == ["float32", "float32", "int64"]
    assert take(executor) == [[[[0, 1], [1, 0]], [[0, 1], [1, 0]], [1, 0]]]


def test_a_function_that_works_in_place_leaves_the_data_alone():
    data = [(np.float32([1, 2]), 0)]
    take(executor_for(data, augment=jitter))
    assert data[0][0].tolist() == [1, 2]


@PREFETCH
def test_a_checkpoint_resumes_them(prefetch, tmp_path):
    options = {"shuffle": True, "augment": jitter, "prefetch": prefetch}
    first, second = (executor_for(Pairs(), 3, seed, **options) for seed in (1, 2))
    take(first, 2)
    first.save(tmp_path / "file")
    second.load(tmp_path / "file")
    assert take(second, 5) == take(first, 5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda nodes: pickle.loads(pickle.dumps(nodes))])
def test_copied_nodes_still_share_one_reading(clone):
    x, y = clone(ht.dataloader_op([ht.Dataloader(Pairs(), 2)]))
    assert take(ht.Executor([y, x])) == [[[BIG, BIG + 1], [[0, 0.5], [1, 0.5]]]]
    assert x.dataloaders["default"].raw_data.read == [0, 0, 1]


def test_one_member_may_be_fed_or_left_out_and_a_plan_knows_their_shapes():
    x, y = ht.dataloader_op([ht.Dataloader(Pairs(), 3, name) for name in ("both", "labels")])
    executor = ht.Executor({"both": [x, y], "labels": [y]})
    assert [value.shape for value in executor.plan("both").results] == [(3, 2), (3,)]
    assert executor.run("labels")[0][0] == BIG
    fed, labels = executor.run("both", feed_dict={x: [7]})
    assert (fed.item(), labels[0]) == (7, BIG)


def test_a_pytorch_data_set_serves():
    torch = pytest.importorskip("torch")
    whole = torch.utils.data.TensorDataset(torch.eye(3).double(), torch.arange(3))
    executor = executor_for(torch.utils.data.Subset(whole, [2, 0]))
    assert take(executor) == [[[[0, 0, 1], [1, 0, 0]], [2, 0]]]
    assert types(executor) == ["float32", "int64"]


@pytest.mark.parametrize(
    "second, options, message",
    [
        (([1.0],), {}, r"raw_data\[1\]: expected 2 members, got 1"),
        (np.ones(2), {}, r"raw_data\[1\]: expected a tuple, got ndarray"),
        (([1.0, 2.0], 0), {}, r"member 0 of raw_data\[1\]: expected shape \(1,\) as at \[0\]"),
        (([1.0], 0.5), {}, r"member 1 of raw_data\[1\]: int64 cannot hold .* int64 at first"),
        (([1.0], "cat"), {}, r"member 1 of raw_data\[1\]: expected an array of real numbers"),
        (([1.0], 0), {"augment": lambda b, rng: b[0]}, "augment: expected a tuple, got ndarray"),
        (([1.0], 0), {"batch_func": lambda b: None}, "batch_func: expected a tuple, got NoneType"),
        (([1.0], 0), {"batch_func": lambda b: (b[0], None)}, "member 1 of the result of batch_f"),
    ],
)
def test_a_bad_member_is_named(second, options, message):
    with pytest.raises(ht.FeedError, match=message):
        take(executor_for([([1.0], 0), second], **options))


def test_the_loaders_of_a_node_must_have_the_same_members():
    loaders = [ht.Dataloader([([1.0], 0)], 1, "a"), ht.Dataloader([([1.0], 0.5)], 1, "b")]
    with pytest.raises(ht.GraphError, match=r"'a' of \(float32, int64\), 'b' of \(float32, fl"):
        ht.dataloader_op(loaders)
