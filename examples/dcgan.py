"""Trains a DCGAN (Radford et al., 2016) on scikit-learn's digits, and saves some of its own."""

import argparse
import functools

import numpy as np
from PIL import Image
from tqdm import trange
from train_resnet import digits

import hetu_bn as ht
from hetu_bn import layers

CODE = 16  # the length of the noise that a picture is made from
HALVING = {"kernel_size": 4, "stride": 2, "padding": 1}


def networks():
    """The generator, from noise (N, CODE, 1, 1) to pictures (N, 1, 16, 16), and the critic."""
    small = {"initializer": ht.init.GenNormal(0, 0.02), "bias": False}
    leaky = functools.partial(ht.leaky_relu_op, alpha=0.2)
    generator = layers.Sequence(
        layers.ConvTranspose2d(CODE, 64, 4, name="g0", **small),
        layers.BatchNorm(64, name="g0_bn"),
        ht.relu_op,
        layers.ConvTranspose2d(64, 32, name="g1", **HALVING, **small),
        layers.BatchNorm(32, name="g1_bn"),
        ht.relu_op,
        layers.ConvTranspose2d(32, 1, name="g2", **HALVING, **small),
        ht.tanh_op,
    )
    critic = layers.Sequence(
        # Without this bias, the batch norm after it would hide the pictures' contrast.
        layers.Conv2d(1, 32, name="c0", **HALVING),
        leaky,
        layers.Conv2d(32, 64, name="c1", **HALVING, **small),
        layers.BatchNorm(64, name="c1_bn"),
        leaky,
        layers.Conv2d(64, 1, 4, name="c2", **small),
    )
    return generator, critic


def build():
    """The executor, and the placeholders for noise and for digits (N, 1, 8, 8) from 0 to 1."""
    noise, real = ht.placeholder_op("noise"), ht.placeholder_op("real")
    generator, critic = networks()
    made = generator(noise)
    # Each call has its own batch statistics, so real and made pictures are normalised apart.
    real_score = critic(ht.interpolate_op(2 * real - 1, 16, mode="bilinear"))
    made_score = critic(made)
    losses = {
        critic: ht.softplus_op(-real_score).mean() + ht.softplus_op(made_score).mean(),
        generator: ht.softplus_op(-made_score).mean(),
    }
    adam = ht.optim.AdamOptimizer(1e-3, beta1=0.5)
    # Both updates start from the weights as they were before the run.
    updates = [adam.minimize(loss, network.parameters()) for network, loss in losses.items()]
    groups = {"train": [*losses.values(), *updates], "sample": [made]}
    return ht.Executor(groups, seed=0), noise, real


def main(path, steps=1500):
    """Saves a sheet of made digits, and returns them: (96, 16, 16), from 0 to 1."""
    (executor, noise, real), rng = build(), np.random.default_rng(0)
    pictures = digits()[0]
    for _ in trange(steps, desc="training", unit="step"):
        feeds = {noise: rng.normal(size=(64, CODE, 1, 1)), real: rng.choice(pictures, 64)}
        executor.run("train", feed_dict=feeds)
    (made,) = executor.run("sample", feed_dict={noise: rng.normal(size=(96, CODE, 1, 1))})
    made = (made.asnumpy()[:, 0] + 1) / 2
    framed = np.pad(1 - made, [(0, 0), (3, 3), (3, 3)], constant_values=1)
    sheet = np.vstack([np.hstack(row) for row in np.split(framed, 6)])
    Image.fromarray(np.uint8(255 * sheet).repeat(2, 0).repeat(2, 1)).save(path)
    return made


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default="dcgan.png", help="default: %(default)s")
    path = parser.parse_args().path
    main(path)
    print(f"see {path}")
