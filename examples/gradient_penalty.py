"""Trains a batch-normalised ResNet whose loss also penalises its gradient for the input."""

import numpy as np
from resnet import resnet
from train_resnet import digits

import hetu_bn as ht


def penalized_losses(x, labels):
    """The cross-entropy, and the squared norm of its gradient for the images."""
    logits = resnet(x, channels=1, blocks=1, widths=(16, 32))
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, labels), [0])
    (slope,) = ht.gradients(loss, [x])
    return loss, ht.reduce_sum_op(slope * slope, None)


def main(steps=300):
    train_x, train_y, _, _ = digits()
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels")
    loss, penalty = penalized_losses(x, labels)
    update = ht.optim.MomentumOptimizer(0.05).minimize(loss + 10 * penalty)
    executor = ht.Executor([loss, penalty, update], seed=0)
    rng = np.random.default_rng(0)
    for step in range(1, steps + 1):
        rows = rng.choice(len(train_x), 64, replace=False)
        values = executor.run(feed_dict={x: train_x[rows], labels: train_y[rows]})
        if step % 50 == 0:
            print(f"step {step}: loss {float(values[0]):.4f}, penalty {float(values[1]):.5f}")
    return float(values[0])


if __name__ == "__main__":
    main()
