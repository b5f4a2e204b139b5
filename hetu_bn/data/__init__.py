"""Standard data sets, and readers for their files. docs/data.md says where each is looked for."""

from hetu_bn.data.datasets import (
    cifar10,
    cifar100,
    convert_to_one_hot,
    fashion_mnist,
    mnist,
    normalize_cifar,
)
from hetu_bn.data.idx import read_idx
from hetu_bn.data.pickles import read_pickle

__all__ = [
    "cifar10",
    "cifar100",
    "convert_to_one_hot",
    "fashion_mnist",
    "mnist",
    "normalize_cifar",
    "read_idx",
    "read_pickle",
]
