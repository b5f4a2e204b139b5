"""Trains a small MobileNetV2 on Fashion-MNIST with a modern recipe.

The recipe has augmentation, label smoothing, no weight decay on batch norm, gradient clipping, a
cosine schedule and a moving average. Stop it at any time: the same command resumes from the latest
checkpoint, and ends with the weights that an unbroken run would have.
"""

import argparse
from pathlib import Path

import numpy as np
from tqdm import tqdm

import hetu_bn as ht
from hetu_bn import layers

BLOCKS = [(16, 1), (24, 2), (24, 1), (48, 2), (48, 1)]  # the channels and stride of each
CHECKPOINT = "mobilenet.safetensors"


class MobileNet:
    """Inverted residual blocks (Sandler et al., 2018), for 28x28 grey images."""

    def __init__(self, images, blocks):
        self.weights, self.statistics = [], []
        x = ht.relu6_op(self.conv_bn(images, 1, 16, 3, "stem"))
        channels = 16
        for index, (outputs, stride) in enumerate(blocks):
            name, wide = f"block{index}", channels * (4 if index else 1)
            y = ht.relu6_op(self.conv_bn(x, channels, wide, 1, f"{name}_expand")) if index else x
            y = ht.relu6_op(self.conv_bn(y, wide, wide, 3, f"{name}_depthwise", stride, wide))
            y = self.conv_bn(y, wide, outputs, 1, f"{name}_project")
            x, channels = x + y if (stride, channels) == (1, outputs) else y, outputs
        x = ht.relu6_op(self.conv_bn(x, channels, 128, 1, "last"))
        head = layers.Linear(128, 10, name="head")
        self.weights += head.parameters()
        self.logits = head(x.mean((2, 3)))

    def conv_bn(self, x, inputs, outputs, size, name, stride=1, groups=1):
        weight = ht.init.he_normal((outputs, inputs // groups, size, size), f"{name}_weight")
        norm = layers.BatchNorm(outputs, name=f"{name}_bn")
        y = norm(ht.conv_op(x, weight, stride=stride, padding=size // 2, groups=groups))
        self.weights += [weight, *norm.parameters()]
        self.statistics += [norm.running_mean, norm.running_var]
        return y


def shift_and_mirror(images, rng):
    """Moves each image by up to 2 pixels each way, and mirrors half of them."""
    padded = np.pad(images[:, 0], [(0, 0), (2, 2), (2, 2)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (28, 28), axis=(1, 2))
    moved = windows[np.arange(len(images)), *rng.integers(5, size=(2, len(images)))]
    return np.where(rng.random((len(images), 1, 1)) < 0.5, moved[:, :, ::-1], moved)[:, None]


def accuracy(executor):
    right = total = 0
    for _ in range(executor.get_batch_num("test")):
        scores, truth = executor.run("test", convert_to_numpy_ret_vals=True)
        right, total = right + (scores.argmax(1) == truth).sum(), total + len(truth)
    return right / total


def train(data, folder, epochs=5, batch=128, dtype="float32", blocks=BLOCKS, save_every=100):
    """Returns the test accuracy of the last weights and of their average, and the executor."""
    train_x, train_y, test_x, test_y = data

    def loaders(train, test, **options):
        return ht.dataloader_op(
            [
                ht.Dataloader(train, batch, "train", shuffle=True, prefetch=2, **options),
                ht.Dataloader(test, batch, "test", drop_last=False),
            ]
        )

    shape = -1, 1, 28, 28
    images = loaders(train_x.reshape(shape), test_x.reshape(shape), augment=shift_and_mirror)
    labels = loaders(train_y, test_y)
    with ht.autocast(dtype):
        model = MobileNet(images, blocks)
        loss = ht.cross_entropy_op(model.logits, labels, label_smoothing=0.1)

    steps = epochs * (len(train_x) // batch)
    schedule = ht.lr.CosineScheduler(0.01, steps, warmup_steps=steps // 20)
    # Batch norm's scales and all biases have one axis.
    decayed = [weight for weight in model.weights if weight.ndim > 1]
    others = [weight for weight in model.weights if weight.ndim == 1]
    groups = [
        (ht.optim.AdamWOptimizer(schedule, weight_decay=0.05), decayed),
        (ht.optim.AdamWOptimizer(schedule), others),
    ]
    update = ht.optim.minimize_groups(loss, groups, clip_norm=1)
    average = ht.optim.MovingAverage(model.weights + model.statistics, decay=0.99)
    runs = {"train": [loss, update, average.update], "test": [model.logits, labels]}
    executor = ht.Executor(runs, seed=0)

    if Path(folder, CHECKPOINT).exists():
        executor.load(folder, CHECKPOINT)  # also the schedule's and the loaders' positions
        print(f"Resuming after step {schedule.steps} from {Path(folder, CHECKPOINT)}")
    with tqdm(desc="training", initial=schedule.steps, total=steps, unit="step") as progress:
        while schedule.steps < steps:
            schedule.step()
            value, *_ = executor.run("train")
            if schedule.steps % save_every == 0 or schedule.steps == steps:
                executor.save(folder, CHECKPOINT)
            progress.set_postfix_str(f"loss {value:.3f}", refresh=False)
            progress.update()

    last = accuracy(executor)
    with average.applied(executor):
        return last, accuracy(executor), executor


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", help="the folder with Fashion-MNIST's four IDX files")
    parser.add_argument("--checkpoints", default="checkpoints", help="where to save and resume")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    try:
        data = ht.data.fashion_mnist(args.data_dir, onehot=False)
        print("The first run compiles the kernels, which takes some seconds.")
        last, averaged, _ = train(data, args.checkpoints, args.epochs, dtype=args.dtype)
    except ht.HetuError as error:
        parser.exit(1, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. The same command resumes from the latest checkpoint.\n")
    print(f"test accuracy: {last:.2%}, and {averaged:.2%} with the moving average")


if __name__ == "__main__":
    main()
