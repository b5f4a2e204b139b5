"""Seven kinds of batch-normalised network, each written once for both hetu_bn and PyTorch.

A network is a function of `(layers, x)`, where `layers` is a `HetuLayers` here or a `TorchLayers`
from `torch_models`. Both number the weights in the order of their use.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import hetu_bn as ht


def same_padding(kernel, dilation):
    return [(size - 1) // 2 * dilation for size in kernel]


class HetuLayers:
    relu, sigmoid = staticmethod(ht.relu_op), staticmethod(ht.sigmoid_op)
    tanh, hardswish = staticmethod(ht.tanh_op), staticmethod(ht.hardswish_op)
    softmax = staticmethod(ht.softmax_op)

    def __init__(self, momentum=0.1):
        self._momentum = momentum
        self._names = (f"layer{number}" for number in itertools.count())

    def conv(self, x, inputs, outputs, kernel, stride=1, groups=1, bias=False, axes=2, dilation=1):
        name, kernel = next(self._names), kernel if isinstance(kernel, tuple) else [kernel] * axes
        weight = ht.init.he_normal((outputs, inputs // groups, *kernel), f"{name}_weight")
        bias = ht.init.zeros((outputs,), f"{name}_bias") if bias else None
        window = {"stride": stride, "padding": same_padding(kernel, dilation), "dilation": dilation}
        return ht.conv_op(x, weight, bias, groups=groups, **window)

    def upsample(self, x, inputs, outputs, kernel=2, stride=2, padding=0):
        weight = ht.init.he_normal((inputs, outputs, kernel, kernel), f"{next(self._names)}_weight")
        return ht.conv_transpose_op(x, weight, stride=stride, padding=padding)

    def norm(self, x, channels):
        name = f"{next(self._names)}_bn"
        scale = ht.init.ones((channels,), f"{name}_scale")
        bias = ht.init.zeros((channels,), f"{name}_bias")
        return ht.batch_normalization_op(x, scale, bias, self._momentum, name=name)

    def linear(self, x, inputs, outputs):
        name = next(self._names)
        weight = ht.init.random_normal((inputs, outputs), stddev=0.05, name=f"{name}_weight")
        return ht.linear_op(x, weight, ht.init.zeros((outputs,), f"{name}_bias"))

    def relu6(self, x):
        return ht.clamp_op(x, min=0, max=6)

    def silu(self, x):
        return x * ht.sigmoid_op(x)

    def max_pool(self, x, size, stride, padding=0):
        return ht.max_pool_op(x, size, stride=stride, padding=padding)

    def avg_pool(self, x, size, stride=None, padding=0):
        return ht.avg_pool_op(x, size, stride=stride, padding=padding)

    def leaky_relu(self, x):
        return ht.leaky_relu_op(x, 0.2)

    def resize(self, x, factor, mode="nearest"):
        return ht.interpolate_op(x, scale_factor=factor, mode=mode)

    def permute(self, x, *axes):
        return x.transpose(*axes)

    def max(self, x, axis):
        return x.max(axis)

    def mean(self, x, axes=(2, 3), keepdims=False):
        return ht.reduce_mean_op(x, axes, keepdims)

    def join(self, parts):
        return ht.concatenate_op(parts, 1)


def conv_bn(layers, x, inputs, outputs, *args, **options):
    return layers.norm(layers.conv(x, inputs, outputs, *args, **options), outputs)


def cifar_resnet(layers, x, widths=(16, 32, 64)):
    """ResNet-20 (He et al., 2015), with projection shortcuts."""
    x, inputs = layers.relu(conv_bn(layers, x, 3, widths[0], 3)), widths[0]
    for width in sorted(widths * 3):
        stride = 1 if width == inputs else 2
        y = layers.relu(conv_bn(layers, x, inputs, width, 3, stride))
        y = conv_bn(layers, y, width, width, 3)
        x = layers.relu(y + (x if stride == 1 else conv_bn(layers, x, inputs, width, 1, stride)))
        inputs = width
    return layers.linear(layers.mean(x), inputs, 10)


def resnet50(layers, x):
    """With the stride in the 3x3 convolution."""
    x, inputs = layers.max_pool(layers.relu(conv_bn(layers, x, 3, 64, 7, 2)), 3, 2, 1), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for index in range(blocks):
            stride = 2 if width > 64 and not index else 1
            y = layers.relu(conv_bn(layers, x, inputs, width, 1))
            y = layers.relu(conv_bn(layers, y, width, width, 3, stride))
            y = conv_bn(layers, y, width, 4 * width, 1)
            x = layers.relu(y + (x if index else conv_bn(layers, x, inputs, 4 * width, 1, stride)))
            inputs = 4 * width
    return layers.linear(layers.mean(x), 2048, 1000)


def _inverted_residuals(layers, x, stages, activation, squeezes):
    """A stage is (expansion, outputs, blocks, stride, kernel)."""
    x, inputs = activation(conv_bn(layers, x, 3, 32, 3, 2)), 32
    for expansion, outputs, blocks, first_stride, kernel in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            width = inputs * expansion
            y = x if expansion == 1 else activation(conv_bn(layers, x, inputs, width, 1))
            y = activation(conv_bn(layers, y, width, width, kernel, stride, groups=width))
            if squeezes:
                gate = layers.conv(layers.mean(y, keepdims=True), width, inputs // 4, 1, bias=True)
                gate = layers.conv(activation(gate), inputs // 4, width, 1, bias=True)
                y = y * layers.sigmoid(gate)
            y = conv_bn(layers, y, width, outputs, 1)
            x, inputs = x + y if (stride, inputs) == (1, outputs) else y, outputs
    return layers.linear(layers.mean(activation(conv_bn(layers, x, 320, 1280, 1))), 1280, 1000)


def mobilenet_v2(layers, x):
    """Sandler et al., 2018."""
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    stages += [(6, 160, 3, 2), (6, 320, 1, 1)]
    return _inverted_residuals(layers, x, [(*s, 3) for s in stages], layers.relu6, False)


def efficientnet_b0(layers, x):
    """Tan and Le, 2019, without its dropout and stochastic depth."""
    stages = [(1, 16, 1, 1, 3), (6, 24, 2, 2, 3), (6, 40, 2, 2, 5), (6, 80, 3, 2, 3)]
    stages += [(6, 112, 3, 1, 5), (6, 192, 4, 2, 5), (6, 320, 1, 1, 3)]
    return _inverted_residuals(layers, x, stages, layers.silu, True)


def densenet(layers, x, growth=12):
    """DenseNet-BC of depth 40 (Huang et al., 2017)."""

    def bn_conv(x, inputs, outputs, kernel):
        return layers.conv(layers.relu(layers.norm(x, inputs)), inputs, outputs, kernel)

    x, width = layers.conv(x, 3, 2 * growth, 3), 2 * growth
    for block in range(3):
        if block:
            x, width = layers.avg_pool(bn_conv(x, width, width // 2, 1), 2), width // 2
        for _ in range(6):
            y = bn_conv(bn_conv(x, width, 4 * growth, 1), 4 * growth, growth, 3)
            x, width = layers.join([x, y]), width + growth
    return layers.linear(layers.mean(layers.relu(layers.norm(x, width))), width, 10)


def unet(layers, x):
    """Four levels of U-Net (Ronneberger et al., 2015), padded. Gives two logits for each pixel."""

    def twice(x, inputs, outputs):
        x = layers.relu(conv_bn(layers, x, inputs, outputs, 3))
        return layers.relu(conv_bn(layers, x, outputs, outputs, 3))

    skips = [twice(x, 3, 16)]
    for width in (32, 64, 128):
        skips.append(twice(layers.max_pool(skips[-1], 2, 2), width // 2, width))
    x = skips.pop()
    for width in (64, 32, 16):
        x = layers.join([skips.pop(), layers.upsample(x, 2 * width, width)])
        x = twice(x, 2 * width, width)
    return layers.conv(x, 16, 2, 1, bias=True)


def convnet_1d(layers, x):
    """A residual network for signals, such as the 12 leads of an electrocardiogram."""
    x, inputs = layers.relu(conv_bn(layers, x, 12, 32, 15, 2, axes=1)), 32
    for width, kernel in [(48, 7), (72, 5), (128, 3)]:
        x = layers.relu(conv_bn(layers, x, inputs, width, kernel, 2, axes=1))
        y = layers.relu(conv_bn(layers, x, width, width, kernel, axes=1))
        x, inputs = layers.relu(x + conv_bn(layers, y, width, width, kernel, axes=1)), width
    return layers.linear(layers.mean(x, (2,)), 128, 10)


def mlp(layers, x):
    for inputs, outputs in [(784, 256), (256, 128)]:
        x = layers.relu(layers.norm(layers.linear(x, inputs, outputs), outputs))
    return layers.linear(x, 128, 10)


class Network(NamedTuple):
    define: Callable
    shape: tuple[int, ...]  # of a training batch
    per_pixel: bool = False  # whether each pixel has a label, of 2 classes; else 10 or more


NETWORKS = {
    "ResNet-20": Network(cifar_resnet, (128, 3, 32, 32)),
    "ResNet-50": Network(resnet50, (8, 3, 224, 224)),
    "MobileNetV2": Network(mobilenet_v2, (16, 3, 224, 224)),
    "EfficientNet-B0": Network(efficientnet_b0, (16, 3, 224, 224)),
    "DenseNet-40": Network(densenet, (64, 3, 32, 32)),
    "U-Net": Network(unet, (8, 3, 128, 128), per_pixel=True),
    "1-D ConvNet": Network(convnet_1d, (32, 12, 4096)),
}
# Channel counts that fill no whole vectors, odd planes, and steps so small that overhead counts.
OTHER_NETWORKS = {
    "ResNet-20, 12-24-72 wide": Network(
        functools.partial(cifar_resnet, widths=(12, 24, 72)), (50, 3, 37, 37)
    ),
    "MobileNetV2, odd planes": Network(mobilenet_v2, (10, 3, 101, 75)),
    "MLP": Network(mlp, (64, 784)),
}


def loss(logits, labels, per_pixel=False):
    """The mean cross entropy."""
    if per_pixel:
        logits = ht.transpose_op(logits, (0, 2, 3, 1))
    return ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, labels), None)
