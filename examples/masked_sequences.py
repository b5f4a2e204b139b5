"""Trains a 1-D network on sequences of different lengths, whose padding changes no result.

The task is to tell which of four motifs is hidden in a sequence of random tokens.
"""

import numpy as np
from tqdm import trange

import hetu_bn as ht
from hetu_bn import layers

TOKENS, WIDTH = 9, 32  # token 0 is the padding
MOTIFS = np.array([[1, 2, 3, 4, 5], [5, 4, 3, 2, 1], [1, 3, 5, 2, 4], [4, 2, 5, 3, 1]])


def sequences(rng, count):
    """Tokens (count, length), padded to the longest sequence among them, and the labels."""
    lengths, labels = rng.integers(8, 65, count), rng.integers(len(MOTIFS), size=count)
    tokens = np.zeros((count, lengths.max()), np.int64)
    for row, length, motif in zip(tokens, lengths, MOTIFS[labels], strict=True):
        row[:length] = rng.integers(1, TOKENS, length)
        start = rng.integers(length - len(motif) + 1)
        row[start : start + len(motif)] = motif
    return tokens, labels


def network(tokens):
    """Logits (N, motifs)."""
    mask = (tokens != 0)[:, None]  # (N, 1, L)
    table = ht.init.random_normal((TOKENS, WIDTH), name="embedding")
    x = ht.embedding_lookup_op(table, tokens).transpose(0, 2, 1) * mask
    for name in ("conv0", "conv1"):
        x = layers.Conv1d(WIDTH, WIDTH, 5, padding="same", bias=False, name=name)(x)
        # The mask keeps the padding out of the statistics, and then out of the next layer.
        x = ht.relu_op(layers.BatchNorm(WIDTH, name=f"{name}_bn")(x, mask=mask)) * mask
    return layers.Linear(WIDTH, len(MOTIFS), name="head")(x.max(2))


def build():
    """The executor, and the placeholders for tokens and labels."""
    tokens, labels = (ht.placeholder_op(name, dtype=np.int64) for name in ("tokens", "labels"))
    logits = network(tokens)
    loss = ht.cross_entropy_op(logits, labels)
    update = ht.optim.AdamOptimizer(0.01).minimize(loss)
    return ht.Executor({"train": [loss, update], "test": [logits]}, seed=0), tokens, labels


def main(steps=200):
    """Returns the accuracy on new sequences."""
    (executor, tokens, labels), rng = build(), np.random.default_rng(0)
    for _ in trange(steps, desc="training", unit="step"):
        batch, truth = sequences(rng, 32)
        executor.run("train", feed_dict={tokens: batch, labels: truth})
    batch, truth = sequences(rng, 500)
    (logits,) = executor.run("test", feed_dict={tokens: batch})
    return (logits.asnumpy().argmax(1) == truth).mean()


if __name__ == "__main__":
    print(f"test accuracy: {main():.1%}")
