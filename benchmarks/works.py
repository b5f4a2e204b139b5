"""The work that is timed, and its inputs, which are the same in every process."""

import math
from dataclasses import dataclass

import numpy as np
from resnet import resnet
from resnet18 import random_weights, resnet18

import hetu_bn as ht

RATE, MOMENTUM = 0.01, 0.9


@dataclass(frozen=True)
class Work:
    kind: str  # "bn", "bn2" (with double backward), "resnet20", "mlp" or "resnet18"
    shape: tuple[int, ...]  # channels first
    channels_last: bool = False

    def __str__(self):
        return f"{self.kind} {'x'.join(map(str, self.shape))}" + " last" * self.channels_last

    def inputs(self, count):
        batch, channels, *rest = self.shape
        shape = (batch, *rest, channels) if self.channels_last else self.shape
        return [_aligned_normal(shape, seed) for seed in range(count)]

    def labels(self):
        return np.arange(self.shape[0]) % 10

    def scale_and_bias(self):
        scale = np.linspace(0.5, 2, self.shape[1], dtype=np.float32)
        return scale, 1 - scale

    def network(self, x):
        if self.kind == "resnet18":
            return resnet18(x, random_weights())
        return resnet(x) if self.kind == "resnet20" else _mlp(x)

    def weights(self):
        logits = self.network(ht.placeholder_op("x"))
        return ht.Executor([logits], seed=0, backends=["numpy"]).state_dict()


def _aligned_normal(shape, seed):
    """On a cache line, which lets JAX too read it without a copy."""
    raw = np.empty(math.prod(shape) + 16, np.float32)
    array = raw[-raw.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)
    return np.random.default_rng(seed).standard_normal(dtype=np.float32, out=array)


def _mlp(x):
    for name, shape in [("first", (784, 256)), ("second", (256, 128))]:
        x = ht.matmul_op(x, ht.init.he_normal(shape, f"{name}_weight"))
        scale = ht.init.ones(shape[1:], f"{name}_bn_scale")
        bias = ht.init.zeros(shape[1:], f"{name}_bn_bias")
        x = ht.relu_op(ht.batch_normalization_op(x, scale, bias, name=f"{name}_bn"))
    weight = ht.init.random_normal((128, 10), stddev=0.05, name="head_weight")
    return ht.linear_op(x, weight, ht.init.zeros((10,), "head_bias"))


def _batch_norms(kind, images, matrices):
    works = [Work(kind, shape, last) for last in (False, True) for shape in images]
    return works + [Work(kind, shape) for shape in matrices]


_IMAGES = [(128, 16, 32, 32), (32, 64, 56, 56), (32, 256, 14, 14), (32, 512, 7, 7)]
RESNET20 = Work("resnet20", (128, 3, 32, 32))
GROUPS = {
    "bn": _batch_norms("bn", _IMAGES, [(4096, 1024)]),
    "bn2": _batch_norms("bn2", _IMAGES, [(4096, 1024)]),
    "networks": [
        RESNET20,
        Work("resnet18", (1, 3, 224, 224)),
        Work("resnet18", (32, 3, 224, 224)),
        Work("mlp", (64, 784)),
    ],
    "other": [
        *_batch_norms("bn", [(64, 3, 61, 61), (2, 37, 28, 28), (32, 100, 5, 5)], [(1000, 75)]),
        Work("resnet20", (8, 3, 32, 32)),
        Work("resnet20", (80, 3, 32, 32)),
    ],
}
