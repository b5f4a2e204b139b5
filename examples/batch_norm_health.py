"""A network that trains well and then fails in inference; the report that says why; the cure.

The fault is `momentum=0.001`: right for a long run, but in this short one the running statistics
never catch up with the weights. Run it with `python examples/batch_norm_health.py`.
"""

import numpy as np
from sklearn.datasets import load_digits

import hetu_bn as ht


def dense_bn_relu(x, inputs, outputs, name):
    x = ht.matmul_op(x, ht.init.he_normal((inputs, outputs), name=f"{name}_weight"))
    scale = ht.init.ones((outputs,), name=f"{name}_scale")
    bias = ht.init.zeros((outputs,), name=f"{name}_bias")
    return ht.relu_op(ht.batch_normalization_op(x, scale, bias, momentum=0.001, name=name))


def main():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    train, test = order[:1400], order[1400:]

    def loader(data):
        return ht.dataloader_op(
            [
                ht.Dataloader(data[train], 100, "train", shuffle=True),
                ht.Dataloader(data[test], len(test), "test"),
            ]
        )

    x, y = loader(images), loader(labels)
    hidden = dense_bn_relu(dense_bn_relu(x, 64, 64, "first"), 64, 64, "second")
    logits = ht.matmul_op(hidden, ht.init.he_normal((64, 10), name="head"))
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, y), [0])
    step = ht.optim.MomentumOptimizer(0.05).minimize(loss)
    executor = ht.Executor({"train": [logits, y, step], "test": [logits, y]}, seed=0)

    def accuracy(name):
        scores, truth, *_ = executor.run(name, convert_to_numpy_ret_vals=True)
        return float(np.mean(scores.argmax(1) == truth))

    for _ in range(5):
        training = np.mean([accuracy("train") for _ in range(executor.get_batch_num("train"))])
    before = accuracy("test")
    print(f"accuracy in training {training:.1%}, in inference {before:.1%}\n")
    print(ht.debug.batch_norm_health(executor, "train"))

    ht.debug.recompute_running_statistics(executor, "train")
    after = accuracy("test")
    print(f"\nwith recomputed statistics, in inference {after:.1%}\n")
    print(ht.debug.batch_norm_health(executor, "train"))
    return training, before, after


if __name__ == "__main__":
    main()
