"""Trains a U-Net to find discs and squares in noisy pictures, and saves what it found."""

import argparse

import numpy as np
from PIL import Image
from tqdm import trange

import hetu_bn as ht
from hetu_bn import layers

COLOURS = np.uint8([[0, 0, 0], [230, 160, 0], [90, 180, 230]])  # background, disc, square


def scenes(rng, count, size=44):
    """Pictures (count, 1, size, size), and each pixel's class. Only its outline tells a shape."""
    labels = np.zeros((count, size, size), np.int64)
    for scene in labels:
        for kind in rng.integers(1, 3, 3):
            centre = rng.uniform(6, size - 6, (2, 1, 1))
            distance = np.linalg.norm(np.indices(scene.shape) - centre, (2, np.inf)[kind - 1], 0)
            radius = rng.uniform(4, 7)
            if not scene[distance < radius + 2].any():
                scene[distance < radius] = kind
    return np.float32(rng.normal(labels > 0, 0.3))[:, None], labels


def convolve_twice(x, inputs, outputs, name):
    for part, channels in [(f"{name}_a", inputs), (f"{name}_b", outputs)]:
        x = layers.Conv2d(channels, outputs, 3, padding="same", bias=False, name=part)(x)
        x = ht.relu_op(layers.BatchNorm(outputs, name=f"{part}_bn")(x))
    return x


def unet(x, widths=(8, 16, 32)):
    """Logits (N, 3, H, W) for pictures (N, 1, H, W) of any size."""
    skips = [convolve_twice(x, 1, widths[0], "down0")]
    for level in range(1, len(widths)):
        x = ht.max_pool_op(skips[-1], 2)
        skips.append(convolve_twice(x, widths[level - 1], widths[level], f"down{level}"))
    x = skips.pop()
    for level, skip in reversed(list(enumerate(skips))):
        x = ht.concatenate_op([skip, ht.interpolate_op(x, skip, mode="bilinear")], 1)
        x = convolve_twice(x, widths[level] + widths[level + 1], widths[level], f"up{level}")
    return layers.Conv2d(widths[0], 3, 1, name="head")(x)


def build():
    """The executor, and the placeholders for pictures and labels."""
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels", dtype=np.int64)
    logits = unet(x)
    loss = ht.cross_entropy_op(logits, labels)
    update = ht.optim.AdamOptimizer(0.01).minimize(loss)
    return ht.Executor({"train": [loss, update], "test": [logits]}, seed=0), x, labels


def main(path, steps=300):
    """Saves rows of pictures, true classes and found ones. Returns the share of right pixels."""
    (executor, x, labels), rng = build(), np.random.default_rng(0)
    for _ in trange(steps, desc="training", unit="step"):
        pictures, truth = scenes(rng, 16)
        executor.run("train", feed_dict={x: pictures, labels: truth})
    pictures, truth = scenes(rng, 8)
    found = executor.run("test", feed_dict={x: pictures})[0].asnumpy().argmax(1)
    grey = np.uint8(np.clip(pictures[:, 0] * 128 + 64, 0, 255))[..., None].repeat(3, -1)
    sheet = np.vstack([np.hstack(row) for row in (grey, COLOURS[truth], COLOURS[found])])
    Image.fromarray(sheet.repeat(3, 0).repeat(3, 1)).save(path)
    return (found == truth).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default="unet.png", help="default: %(default)s")
    path = parser.parse_args().path
    print(f"{main(path):.1%} of the test pixels are right; see {path}")
