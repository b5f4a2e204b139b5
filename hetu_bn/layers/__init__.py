"""Layers. One makes its variables once; each call on a node builds graph that shares them."""

from typing import TYPE_CHECKING, Any

from hetu_bn.interop.hetu import unsupported
from hetu_bn.layers.hetu import (
    BatchSplitOnlyLayer,
    BCELoss,
    BCEWithLogitsLoss,
    Concatenate,
    ConcatenateLayers,
    MAELoss,
    Mish,
    MSELoss,
    MultiHeadAttention,
    ReserveSplitLayer,
    Slice,
    SoftmaxCrossEntropyLoss,
    SumLayers,
)
from hetu_bn.layers.normalization import BatchNorm, GroupNorm, LayerNorm
from hetu_bn.layers.simple import (
    AdaptiveAvgPool2d,
    AvgPool2d,
    DropOut,
    Flatten,
    Identity,
    MaxPool2d,
    Relu,
    Reshape,
    Sequence,
)
from hetu_bn.layers.weighted import Conv1d, Conv2d, Conv3d, ConvTranspose2d, Embedding, Linear

__all__ = [
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm",
    "BatchSplitOnlyLayer",
    "Concatenate",
    "ConcatenateLayers",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose2d",
    "DropOut",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "Identity",
    "LayerNorm",
    "Linear",
    "MAELoss",
    "MSELoss",
    "MaxPool2d",
    "Mish",
    "MultiHeadAttention",
    "Relu",
    "ReserveSplitLayer",
    "Reshape",
    "Sequence",
    "Slice",
    "SoftmaxCrossEntropyLoss",
    "SumLayers",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unsupported.missing_attribute(__name__, name)
