"""Trains a small ResNet on scikit-learn's digits: mpiexec -n 2 python examples/train_distributed.py

The batch is divided among the ranks and batch norm is synchronised, so that any number of ranks
that divides the batch takes the same steps.
"""

import argparse

import numpy as np
from resnet import resnet
from sklearn.datasets import load_digits

import hetu_bn as ht

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--batch", type=int, default=48, help="over all ranks")
parser.add_argument("--save", metavar="DIRECTORY", help="where rank 0 writes a checkpoint")
arguments = parser.parse_args()

digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))
images, classes = digits.images[order, None] / 16, digits.target[order]
held_out, batch = 357, max(arguments.batch // ht.dist.nrank(), 1)

x, labels = (
    ht.dataloader_op([ht.Dataloader(data[held_out:], batch, "train", shuffle=True)])
    for data in (images, classes)
)
logits = resnet(x, channels=1, blocks=1, sync=True)
loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, labels), [0])
train = ht.optim.MomentumOptimizer(0.05, l2reg=1e-4).minimize(loss)
groups = {"train": [ht.dist.all_reduce_op(loss, mean=True), train], "test": [logits]}
executor = ht.Executor(groups, comm_mode="AllReduce", seed=0)

for epoch in range(arguments.epochs):
    losses = [float(executor.run("train")[0]) for _ in range(executor.get_batch_num("train"))]
    if executor.rank == 0:  # inference needs no other rank
        (scores,) = executor.run("test", feed_dict={x: images[:held_out]})
        accuracy = np.mean(scores.asnumpy().argmax(1) == classes[:held_out])
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}, test accuracy {accuracy:.3f}")
if arguments.save:
    executor.save(arguments.save, "digits")
