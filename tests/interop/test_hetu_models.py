"""Three models without convolutions, written in Hetu's names alone. Each must learn."""

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn import init, layers

pytestmark = pytest.mark.slow  # each compiles some dozens of kernels


def fit(loss, prediction, feeds, optimizer, steps):
    """Trains on three quarters of the samples, and predicts the others."""
    groups = {"train": [loss, optimizer.minimize(loss)], "validate": [prediction]}
    executor = ht.Executor(groups, ctx=ht.cpu(0), seed=0, bsp=-1, cstable_policy=None)
    rng, count = np.random.default_rng(0), len(next(iter(feeds.values()))) * 3 // 4
    for _ in range(steps):
        batch = rng.integers(count, size=64)
        executor.run("train", feed_dict={node: data[batch] for node, data in feeds.items()})
    (held_out,) = executor.run("validate", feed_dict={n: data[count:] for n, data in feeds.items()})
    return held_out.asnumpy(), slice(count, None)


def test_wide_and_deep():
    rng = np.random.default_rng(0)
    fields, numbers = rng.integers(8, size=(4000, 3)), rng.normal(size=(4000, 2))
    # The wide part can learn the second term, and only the deep part the first.
    scores = np.where(fields[:, 0] % 2 == fields[:, 1] % 2, 1, -1) + 0.5 * numbers[:, 0]
    clicks = np.float32(scores > 0)[:, None]

    sparse, dense, y_ = (ht.Variable(name, trainable=False) for name in ("sparse", "dense", "y_"))
    table = init.random_normal([24, 4], stddev=0.3, name="table")
    embedded = ht.array_reshape_op(ht.embedding_lookup_op(table, sparse), (-1, 12))
    deep = layers.Sequence(layers.Linear(12, 32), layers.BatchNorm(32, "bn"), layers.Relu())
    y = ht.sigmoid_op(layers.Linear(34, 1)(ht.concat_op(deep(embedded), dense, axis=1)))
    loss = ht.reduce_mean_op(ht.binarycrossentropy_op(y, y_), [0])

    feeds = {sparse: np.float32(fields + [0, 8, 16]), dense: numbers, y_: clicks}
    predicted, rest = fit(loss, y, feeds, ht.optim.SGDOptimizer(0.5), 400)
    assert np.mean((predicted > 0.5) == clicks[rest]) > 0.95


def test_matrix_factorization():
    rng = np.random.default_rng(0)
    users, items = np.divmod(rng.permutation(40 * 30), 30)  # each pair once
    ratings = (rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30)))[users, items]

    pair, y_ = ht.placeholder_op("pair"), ht.placeholder_op("y_")
    tastes, traits = (
        layers.Embedding(rows, 3, name=f"side{i}")(ht.split_op(pair, [1], [i], [2]))
        for i, rows in enumerate((40, 30))
    )
    y = ht.reduce_sum_op(ht.mul_op(tastes, traits), [1, 2])
    penalty = ht.reduce_mean_op(ht.reduce_norm2_op(tastes, [2]), [0]) * 1e-3
    loss = layers.MSELoss()(y, y_) + penalty

    feeds = {pair: np.stack([users, items], 1), y_: ratings}
    predicted, rest = fit(loss, y, feeds, ht.optim.AMSGradOptimizer(0.05), 400)
    assert np.mean((predicted - ratings[rest]) ** 2) < 0.02 * ratings.var()


def test_transformer():
    length, width, words = 6, 32, 9
    text = np.random.default_rng(0).integers(1, words, size=(2000, length))
    text[::3, -1] = 0  # padding
    earlier = np.where(text, np.roll(text, 1, axis=1), -1)  # only attention can see that word
    earlier[:, 0] = -1

    ids, labels = ht.placeholder_op("ids"), ht.placeholder_op("labels")
    embedding = layers.Embedding(words, width, init.GenNormal(stddev=0.3))
    places = layers.Embedding(length, width, init.GenNormal(stddev=0.3), "places")
    h = embedding(ids)
    h = h + ht.broadcastto_op(places(ht.arange_op(0, length)), h)
    h = layers.LayerNorm(width)(ht.array_reshape_op(h, (-1, width)))
    mask = ht.masked_fill_op(ht.zeroslike_op(ids), ht.bool_op(ids, val=0, cond=0), -1e4)
    attention = layers.MultiHeadAttention(width, 2, length, 0.05, causal_mask=True)
    q, k, v = (layers.Linear(width, width, name=name)(h) for name in "qkv")
    attended = attention(q, k, v, ht.array_reshape_op(mask, (-1, 1, 1, length)))
    h = layers.LayerNorm(width)(h + layers.Linear(width, width)(attended))
    mlp = layers.Sequence(layers.Linear(width, 64), layers.Mish(), layers.Linear(64, width))
    h = layers.SumLayers([layers.Identity(), mlp])(h)
    logits = layers.Linear(width, words, embedding.embedding_table, weight_transpose=True)(h)
    loss = layers.SoftmaxCrossEntropyLoss()(logits, ht.array_reshape_op(labels, (-1,)))

    feeds, optimizer = {ids: text, labels: earlier}, ht.optim.AdamOptimizer(0.005)
    predicted, rest = fit(loss, ht.argmax_op(logits, 1), feeds, optimizer, 200)
    assert np.mean(predicted.reshape(-1, length) == earlier[rest], where=earlier[rest] >= 0) > 0.98
