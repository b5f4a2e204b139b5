"""The benchmarks' networks in PyTorch, over tensors named as their variables are."""

import torch
from torch.nn import functional as F

from benchmarks.networks import same_padding


def last(tensor):
    """Channels-last, for the ranks that PyTorch has that for."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats.get(tensor.ndim, torch.contiguous_format))


def tensors(state, channels_last=False):
    result = {}
    for name, array in state.items():
        if "/" not in name:  # an optimizer's slot
            tensor = torch.tensor(array)
            tensor = last(tensor) if channels_last else tensor
            result[name] = tensor.requires_grad_("running" not in name)
    return result


def parameters(weights):
    return [tensor for tensor in weights.values() if tensor.requires_grad]


def _batch_norm(x, weights, name, training):
    keys = ("running_mean", "running_var", "scale", "bias")
    found = [weights.get(f"{name}_bn_{key}") for key in keys]
    return F.batch_norm(x, *found, training=training)


class TorchLayers:
    """The twin of `networks.HetuLayers`. Each call of a network takes a new one."""

    relu, relu6, silu = staticmethod(F.relu), staticmethod(F.relu6), staticmethod(F.silu)
    sigmoid, tanh = staticmethod(torch.sigmoid), staticmethod(torch.tanh)
    hardswish = staticmethod(F.hardswish)

    def __init__(self, weights, training=True):
        self._weights, self._training, self._count = weights, training, 0

    def _name(self):
        self._count += 1
        return f"layer{self._count - 1}"

    def _weight_and_bias(self):
        name = self._name()
        return self._weights[f"{name}_weight"], self._weights.get(f"{name}_bias")

    def conv(self, x, inputs, outputs, kernel, stride=1, groups=1, bias=False, axes=2, dilation=1):
        convolve, (weight, bias) = (F.conv1d, F.conv2d, F.conv3d)[axes - 1], self._weight_and_bias()
        padding = same_padding(weight.shape[2:], dilation)
        return convolve(x, weight, bias, stride, padding, dilation, groups)

    def upsample(self, x, inputs, outputs, kernel=2, stride=2, padding=0):
        return F.conv_transpose2d(x, *self._weight_and_bias(), stride, padding)

    def norm(self, x, channels):
        return _batch_norm(x, self._weights, self._name(), self._training)

    def linear(self, x, inputs, outputs):
        weight, bias = self._weight_and_bias()
        return torch.addmm(bias, x, weight)

    def max_pool(self, x, size, stride, padding=0):
        return F.max_pool2d(x, size, stride, padding)

    def avg_pool(self, x, size, stride=None, padding=0):
        return F.avg_pool2d(x, size, stride, padding)

    def leaky_relu(self, x):
        return F.leaky_relu(x, 0.2)

    def softmax(self, x):
        return x.softmax(-1)

    def resize(self, x, factor, mode="nearest"):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    def permute(self, x, *axes):
        return x.permute(*axes)

    def max(self, x, axis):
        return x.max(axis).values

    def mean(self, x, axes=(2, 3), keepdims=False):
        return x.mean(axes, keepdims)

    def join(self, parts):
        return torch.cat(parts, 1)


def resnet(x, weights, training=True):
    """examples/resnet.py; the names in `weights` give its depth."""

    def conv_bn(x, name, stride):
        weight = weights[f"{name}_weight"]
        x = F.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        return _batch_norm(x, weights, name, training)

    x = F.relu(conv_bn(x, "stem", 1))
    for block in sorted(name[:7] for name in weights if name.endswith("_a_weight")):
        stride = 2 if f"{block}_skip_weight" in weights else 1
        y = conv_bn(F.relu(conv_bn(x, f"{block}_a", stride)), f"{block}_b", 1)
        x = F.relu(y + (conv_bn(x, f"{block}_skip", 2) if stride == 2 else x))
    return x.mean((2, 3)) @ weights["head_weight"] + weights["head_bias"]
