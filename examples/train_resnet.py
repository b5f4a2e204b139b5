"""Trains a small batch-normalised ResNet on scikit-learn's digits, or on Fashion-MNIST."""

import argparse
import time
from collections import Counter

import numpy as np
from resnet import resnet
from tqdm import tqdm

import hetu_bn as ht

SETTINGS = {
    "digits": {"epochs": 30, "batch": 64, "blocks": 1, "flip": False},
    "fashion-mnist": {"epochs": 6, "batch": 128, "blocks": 1, "flip": True},
}


def digits():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = images[order].reshape(-1, 1, 8, 8) / 16, labels[order]
    return images[360:], labels[360:], images[:360], labels[:360]


def fashion_mnist(directory):
    train_x, train_y, test_x, test_y = ht.data.fashion_mnist(directory, onehot=False)
    return train_x.reshape(-1, 1, 28, 28), train_y, test_x.reshape(-1, 1, 28, 28), test_y


def train(data, epochs, batch, blocks, flip, backends=None, seed=0):
    """Returns the accuracy on the test set, and the executor."""
    train_x, train_y, test_x, test_y = data
    mean, std = train_x.mean(), train_x.std()
    rng = np.random.default_rng(seed)

    def mirror_half(images):
        chosen = rng.random(len(images)) < 0.5
        images[chosen] = images[chosen, :, :, ::-1]
        return images

    def loaders(train, test, augment=None):
        return ht.dataloader_op(
            [
                ht.Dataloader(train, batch, "train", batch_func=augment, shuffle=True),
                ht.Dataloader(test, batch, "test", drop_last=False),
            ]
        )

    x = loaders((train_x - mean) / std, (test_x - mean) / std, mirror_half if flip else None)
    labels = loaders(train_y, test_y)
    logits = resnet(x, channels=1, blocks=blocks)
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, labels), [0])
    steps = epochs * (len(train_x) // batch)
    schedule = ht.lr.CosineScheduler(0.1, steps, warmup_steps=steps // 20)
    update = ht.optim.MomentumOptimizer(schedule, nesterov=True, l2reg=5e-4).minimize(loss)
    groups = {"train": [loss, update], "test": [logits, labels]}
    executor = ht.Executor(groups, seed=seed, backends=backends)

    progress = tqdm(range(steps), desc="training", unit="step", mininterval=0.5)
    for _ in progress:
        schedule.step()
        value, _ = executor.run("train")
        progress.set_postfix_str(f"loss {float(value):.3f}", refresh=False)

    right = 0
    for _ in range(executor.get_batch_num("test")):
        scores, truth = executor.run("test", convert_to_numpy_ret_vals=True)
        right += int((scores.argmax(1) == truth).sum())
    return right / len(test_y), executor


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", choices=SETTINGS, default="digits")
    parser.add_argument("--data-dir", help="the folder with Fashion-MNIST's four IDX files")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--backends", nargs="+", help="for example: onednn numpy")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    settings = SETTINGS[args.dataset]
    if args.epochs is not None:
        if args.epochs < 1:
            parser.error("--epochs must be 1 or more")
        settings = {**settings, "epochs": args.epochs}

    start = time.perf_counter()
    try:
        data = digits() if args.dataset == "digits" else fashion_mnist(args.data_dir)
        print("The first run compiles the kernels, which takes some seconds.")
        accuracy, executor = train(data, **settings, backends=args.backends, seed=args.seed)
    except ht.HetuError as error:
        parser.exit(1, f"{error}\n")
    print(f"test accuracy: {accuracy:.2%} after {time.perf_counter() - start:.0f} s")
    used = Counter(step.backend for step in executor.plan("train").steps)
    print("back ends:", ", ".join(f"{name} ({count} steps)" for name, count in used.most_common()))


if __name__ == "__main__":
    main()
