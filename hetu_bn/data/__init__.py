"""Folders of images, standard data sets, and readers for their files."""

from hetu_bn.data.datasets import (
    cifar10,
    cifar100,
    convert_to_one_hot,
    fashion_mnist,
    mnist,
    normalize_cifar,
)
from hetu_bn.data.idx import read_idx
from hetu_bn.data.images import ImageFolder
from hetu_bn.data.pickles import read_pickle

__all__ = [
    "ImageFolder",
    "cifar10",
    "cifar100",
    "convert_to_one_hot",
    "fashion_mnist",
    "mnist",
    "normalize_cifar",
    "read_idx",
    "read_pickle",
]
