"""Small PyTorch networks of the common families, built from the layers that the full ones use."""

import torch
from torch import nn
from torch.nn import functional as F


def conv_bn(channels_in, channels, size, stride=1, groups=1):
    conv = nn.Conv2d(channels_in, channels, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(channels)]


class Block(nn.Module):
    """Named as in the published ResNets."""

    def __init__(self, channels_in, channels, stride):
        super().__init__()
        self.conv1, self.bn1 = conv_bn(channels_in, channels, 3, stride)
        self.conv2, self.bn2 = conv_bn(channels, channels, 3)
        skip = conv_bn(channels_in, channels, 1, stride) if stride != 1 else []
        self.downsample = nn.Sequential(*skip)

    def forward(self, x):
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(y + self.downsample(x))


class ResNet(nn.Module):
    def __init__(self, widths=(4, 8), blocks=1, classes=5):
        super().__init__()
        self.conv1, self.bn1 = conv_bn(3, widths[0], 7, 2)
        self.stages = [f"layer{index + 1}" for index in range(len(widths))]
        for index, width in enumerate(widths):
            first = Block(widths[max(index - 1, 0)], width, 2 if index else 1)
            rest = (Block(width, width, 1) for _ in range(blocks - 1))
            self.add_module(self.stages[index], nn.Sequential(first, *rest))
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        for stage in self.stages:
            x = getattr(self, stage)(x)
        return self.fc(torch.flatten(F.adaptive_avg_pool2d(x, 1), 1))


class VGG(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
            nn.AdaptiveAvgPool2d(4),
        )
        self.classifier = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 5))

    def forward(self, x):
        x = self.features(x)
        return self.classifier(x.view(x.size(0), -1))


def bn_relu_conv(channels_in, channels, size):
    conv = nn.Conv2d(channels_in, channels, size, padding=size // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(channels_in), nn.ReLU(), conv)


class DenseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1, bias=False)
        self.layers = nn.ModuleList(bn_relu_conv(channels, 2, 3) for channels in (4, 6))
        self.transition = nn.Sequential(bn_relu_conv(8, 4, 1), nn.AvgPool2d(2), nn.BatchNorm2d(4))
        self.classifier = nn.Linear(4, 5)

    def forward(self, x):
        features = [self.stem(x)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        x = F.relu(self.transition(torch.cat(features, 1)))
        return self.classifier(torch.flatten(F.adaptive_avg_pool2d(x, 1), 1))


class MobileNetV2(nn.Module):
    """Its stem pads unevenly, as the ports from TensorFlow do."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, bias=False), nn.BatchNorm2d(4), nn.ReLU6())
        self.inverted = nn.Sequential(
            *(*conv_bn(4, 12, 1), nn.ReLU6()),
            *(*conv_bn(12, 12, 3, groups=12), nn.ReLU6()),
            *conv_bn(12, 4, 1),
        )
        self.last = nn.Conv2d(4, 6, 2, padding="same", groups=2)
        self.classifier = nn.Linear(6, 5)

    def forward(self, x):
        x = self.stem(F.pad(x * 8, (0, 1, 0, 1)))
        return self.classifier(self.last(x + self.inverted(x)).mean([2, 3]))


def as_if_trained(family):
    """In inference mode, with no batch norm left at its neutral start."""
    torch.manual_seed(0)
    model = family()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight, layer.running_var):
                nn.init.uniform_(values, 0.5, 1.5)
            for values in (layer.bias, layer.running_mean):
                nn.init.uniform_(values, -0.3, 0.3)
    return model.eval()
