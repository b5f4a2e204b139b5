"""The work that is timed, and its inputs, which are the same in every process."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np

import hetu_bn as ht
from benchmarks.more_networks import MORE_NETWORKS
from benchmarks.networks import NETWORKS, OTHER_NETWORKS, HetuLayers

RATE, MOMENTUM = 0.01, 0.9
_ALL = NETWORKS | MORE_NETWORKS


@dataclass(frozen=True)
class Work:
    kind: str  # "bn", "bn2" (with double backward), "training" or "inference"
    shape: tuple[int, ...]  # channels first
    channels_last: bool = False
    name: str = ""  # of the network

    def __str__(self):
        shape = "x".join(map(str, self.shape))
        return f"{self.name or self.kind} {shape}" + " last" * self.channels_last

    @property
    def network(self):
        return (_ALL | OTHER_NETWORKS)[self.name]

    def at_batch(self, batch):
        return dataclasses.replace(self, shape=(batch, *self.shape[1:]))

    def inputs(self, count):
        batch, channels, *rest = self.shape
        shape = (batch, *rest, channels) if self.channels_last else self.shape
        return [_aligned_normal(shape, seed) for seed in range(count)]

    def labels(self):
        if self.network.per_pixel:
            return (self.inputs(1)[0][:, 0] > 0).astype(np.int64)
        return np.arange(self.shape[0]) % 10

    def scale_and_bias(self):
        scale = np.linspace(0.5, 2, self.shape[1], dtype=np.float32)
        return scale, 1 - scale

    def logits(self, x):
        return self.network.define(HetuLayers(), x)

    def weights(self):
        return _weights(self.at_batch(4))


@functools.lru_cache(1)
def _weights(work):
    """With real running statistics: without them, a deep network's values overflow or vanish."""
    x = ht.placeholder_op("x")
    executor = ht.Executor([work.network.define(HetuLayers(momentum=1), x)], seed=0)
    if work.kind == "inference":
        executor.run(feed_dict={x: work.inputs(1)[0]}, inference=False)
    return executor.state_dict()


def _aligned_normal(shape, seed):
    """On a cache line, which lets JAX too read it without a copy."""
    raw = np.empty(math.prod(shape) + 16, np.float32)
    array = raw[-raw.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)
    return np.random.default_rng(seed).standard_normal(dtype=np.float32, out=array)


def _batch_norms(kind, images, matrices):
    works = [Work(kind, shape, last) for last in (False, True) for shape in images]
    return works + [Work(kind, shape) for shape in matrices]


def _networks(kind, networks):
    return [Work(kind, network.shape, name=name) for name, network in networks.items()]


_IMAGES = [(128, 16, 32, 32), (32, 64, 56, 56), (32, 256, 14, 14), (32, 512, 7, 7)]
_ODD_IMAGES = [(64, 3, 61, 61), (2, 37, 28, 28), (32, 100, 5, 5)]
GROUPS = {
    "training": _networks("training", _ALL),
    "inference-2": [work.at_batch(2) for work in _networks("inference", _ALL)],
    **{
        f"inference-{batch}": [work.at_batch(batch) for work in _networks("inference", NETWORKS)]
        for batch in (1, 32)
    },
    "other-training": _networks("training", OTHER_NETWORKS),
    "other-inference": [work.at_batch(2) for work in _networks("inference", OTHER_NETWORKS)],
    "bn": _batch_norms("bn", _IMAGES, [(4096, 1024)]),
    "bn2": _batch_norms("bn2", _IMAGES, [(4096, 1024)]),
    "other-bn": _batch_norms("bn", _ODD_IMAGES, [(1000, 75)]),
}
SEVEN = GROUPS["training"][: len(NETWORKS)]  # those whose memory and scaling are measured too
