"""Ten more kinds of batch-normalised network, written like those in `networks`."""

import functools
import itertools

from benchmarks.networks import Network, conv_bn


def _unit(layers, x, inputs, outputs, *args, **options):
    return layers.relu(conv_bn(layers, x, inputs, outputs, *args, **options))


def se_resnext(layers, x):
    """SE-ResNeXt-26 32x4d (Xie et al., 2017; Hu et al., 2018): groups of 4 to 32 channels."""
    x, inputs = layers.max_pool(_unit(layers, x, 3, 64, 7, 2), 3, 2, 1), 64
    for width in sorted((128, 256, 512, 1024) * 2):
        stride, outputs = 2 if 128 < width == inputs else 1, 2 * width
        y = _unit(layers, _unit(layers, x, inputs, width, 1), width, width, 3, stride, groups=32)
        y = conv_bn(layers, y, width, outputs, 1)
        gate = layers.conv(layers.mean(y, keepdims=True), outputs, outputs // 16, 1, bias=True)
        y = y * layers.sigmoid(layers.conv(layers.relu(gate), outputs // 16, outputs, 1, bias=True))
        skip = x if inputs == outputs else conv_bn(layers, x, inputs, outputs, 1, stride)
        x, inputs = layers.relu(y + skip), outputs
    return layers.linear(layers.mean(x), 2048, 1000)


def shufflenet_v2(layers, x):
    """Ma et al., 2018, at width 1."""

    def branch(x, inputs, half, stride):
        x = conv_bn(layers, _unit(layers, x, inputs, half, 1), half, half, 3, stride, groups=half)
        return _unit(layers, x, half, half, 1)

    x, inputs, size = layers.max_pool(_unit(layers, x, 3, 24, 3, 2), 3, 2, 1), 24, 56
    for half, blocks in [(58, 4), (116, 8), (232, 4)]:
        for index in range(blocks):
            if index:
                parts = [x[:, :half], branch(x[:, half:], half, half, 1)]
            else:
                kept, size = conv_bn(layers, x, inputs, inputs, 3, 2, groups=inputs), size // 2
                parts = [_unit(layers, kept, inputs, half, 1), branch(x, inputs, half, 2)]
            x = layers.permute(layers.join(parts).reshape(-1, 2, half, size, size), 0, 2, 1, 3, 4)
            x, inputs = x.reshape(-1, 2 * half, size, size), 2 * half
    return layers.linear(layers.mean(_unit(layers, x, 464, 1024, 1)), 1024, 1000)


def inception(layers, x):
    """Inception-v3's stem, and two each of its blocks with 5x5 and with 1x7 and 7x1 filters."""

    def chain(x, inputs, *units):
        for outputs, kernel, *stride in units:
            x, inputs = _unit(layers, x, inputs, outputs, kernel, *stride), outputs
        return x

    x = layers.max_pool(chain(x, 3, (32, 3, 2), (32, 3), (64, 3)), 3, 2, 1)
    x, inputs = layers.max_pool(chain(x, 64, (80, 1), (192, 3)), 3, 2, 1), 192
    for pooled in (32, 64):
        branches = [[(64, 1)], [(48, 1), (64, 5)], [(64, 1), (96, 3), (96, 3)]]
        parts = [chain(x, inputs, *units) for units in branches]
        x = layers.join([*parts, chain(layers.avg_pool(x, 3, 1, 1), inputs, (pooled, 1))])
        inputs = 224 + pooled
    parts = [chain(x, 288, (384, 3, 2)), chain(x, 288, (64, 1), (96, 3), (96, 3, 2))]
    x, row, column = layers.join([*parts, layers.max_pool(x, 3, 2, 1)]), (1, 7), (7, 1)
    for width in (128, 160):
        long = [(width, 1), (width, column), (width, row), (width, column), (192, row)]
        branches = [[(192, 1)], [(width, 1), (width, row), (192, column)], long]
        parts = [chain(x, 768, *units) for units in branches]
        x = layers.join([*parts, chain(layers.avg_pool(x, 3, 1, 1), 768, (192, 1))])
    return layers.linear(layers.mean(x), 768, 1000)


def _basic_blocks(layers, x, stages, axes=2):
    """ResNet's blocks of two 3x3 filters. A stage is (inputs, outputs, stride, dilation)."""
    for inputs, outputs, stride, dilation in stages:
        unit = functools.partial(conv_bn, layers, axes=axes)
        y = layers.relu(unit(x, inputs, outputs, 3, stride, dilation=dilation))
        y = unit(y, outputs, outputs, 3, dilation=dilation)
        x = layers.relu(y + (x if inputs == outputs else unit(x, inputs, outputs, 1, stride)))
    return x


def resnet18(layers, x):
    """For the time to a first answer."""
    x = layers.max_pool(_unit(layers, x, 3, 64, 7, 2), 3, 2, 1)
    widths = [64, *sorted((64, 128, 256, 512) * 2)]
    stages = [(a, b, b // a, 1) for a, b in itertools.pairwise(widths)]
    return layers.linear(layers.mean(_basic_blocks(layers, x, stages)), 512, 1000)


def resnet_3d(layers, x):
    """A ResNet-10 for video (Tran et al., 2018), at half its width."""
    x = _unit(layers, x, 3, 32, (3, 7, 7), (1, 2, 2), axes=3)
    stages = [(32, 32, 1, 1), (32, 64, 2, 1), (64, 128, 2, 1), (128, 256, 2, 1)]
    return layers.linear(layers.mean(_basic_blocks(layers, x, stages, 3), (2, 3, 4)), 256, 400)


def yolo(layers, x):
    """The backbone and neck of YOLOv8n. The means of its three scales go to a classifier."""

    def unit(x, inputs, outputs, kernel=1, stride=1):
        return layers.silu(conv_bn(layers, x, inputs, outputs, kernel, stride))

    def split_stage(x, inputs, outputs, blocks=1, adds=False):
        x, half = unit(x, inputs, outputs), outputs // 2
        parts = [x[:, :half], x[:, half:]]
        for _ in range(blocks):
            y = unit(unit(parts[-1], half, half, 3), half, half, 3)
            parts.append(parts[-1] + y if adds else y)
        return unit(layers.join(parts), len(parts) * half, outputs)

    scales = [unit(x, 3, 16, 3, 2)]
    for width, blocks in [(32, 1), (64, 2), (128, 2), (256, 1)]:
        x = unit(scales[-1], width // 2, width, 3, 2)
        scales.append(split_stage(x, width, width, blocks, adds=True))
    pyramid = [unit(scales[-1], 256, 128)]
    for _ in range(3):
        pyramid.append(layers.max_pool(pyramid[-1], 5, 1, 2))
    top = unit(layers.join(pyramid), 512, 256)
    middle = split_stage(layers.join([layers.resize(top, 2), scales[3]]), 384, 128)
    low = split_stage(layers.join([layers.resize(middle, 2), scales[2]]), 192, 64)
    middle = split_stage(layers.join([unit(low, 64, 64, 3, 2), middle]), 192, 128)
    top = split_stage(layers.join([unit(middle, 128, 128, 3, 2), top]), 384, 256)
    return layers.linear(layers.join([layers.mean(x) for x in (low, middle, top)]), 448, 80)


def dcgan(layers, x):
    """The generator of 64x64 images (Radford et al., 2016), and then the discriminator."""
    x = layers.relu(layers.norm(layers.upsample(x, 100, 512, 4, 1), 512))
    for width in (256, 128, 64):
        x = layers.relu(layers.norm(layers.upsample(x, 2 * width, width, 4, 2, 1), width))
    x = layers.tanh(layers.upsample(x, 64, 3, 4, 2, 1))
    x = layers.leaky_relu(layers.conv(x, 3, 64, 4, 2))
    for width in (128, 256, 512):
        x = layers.leaky_relu(conv_bn(layers, x, width // 2, width, 4, 2))
    return layers.linear(x.reshape(-1, 8192), 8192, 10)


def pointnet(layers, x):
    """The classifier of Qi et al., 2017, with its input transform."""

    def describe(x, outputs):
        for inputs, width in [(3, 64), (64, 128), (128, 1024)]:
            x = _unit(layers, x, inputs, width, 1, axes=1)
        x = layers.max(x, 2)
        for width in (512, 256):
            x = layers.relu(layers.norm(layers.linear(x, 2 * width, width), width))
        return layers.linear(x, 256, outputs)

    return describe(x + describe(x, 9).reshape(-1, 3, 3) @ x, 40)


def tabular_resnet(layers, x):
    """Gorishniy et al., 2021."""
    x = layers.linear(x, 100, 256)
    for _ in range(4):
        hidden = layers.relu(layers.linear(layers.norm(x, 256), 256, 512))
        x = x + layers.linear(hidden, 512, 256)
    return layers.linear(layers.relu(layers.norm(x, 256)), 256, 10)


def levit(layers, x):
    """Like LeViT-128S (Graham et al., 2021), with a strided convolution between its stages."""

    def dense(x, inputs, outputs):
        return layers.norm(layers.linear(x, inputs, outputs), outputs)

    inputs = 3
    for width in (16, 32, 64):
        x, inputs = layers.hardswish(conv_bn(layers, x, inputs, width, 3, 2)), width
    for width, heads, blocks, size in [(128, 4, 2, 14), (256, 6, 3, 7), (384, 8, 4, 4)]:
        x = layers.permute(conv_bn(layers, x, inputs, width, 3, 2), 0, 2, 3, 1).reshape(-1, width)
        for _ in range(blocks):
            qkv = dense(x, width, 64 * heads).reshape(-1, size * size, heads, 64)
            q, k, v = (
                layers.permute(qkv[..., part], 0, 2, 1, 3)
                for part in (slice(16), slice(16, 32), slice(32, 64))
            )
            y = layers.softmax(q @ layers.permute(k, 0, 1, 3, 2) * 0.25) @ v
            y = layers.hardswish(layers.permute(y, 0, 2, 1, 3).reshape(-1, 32 * heads))
            x = x + dense(y, 32 * heads, width)
            x = x + dense(layers.hardswish(dense(x, width, 2 * width)), 2 * width, width)
        x, inputs = layers.permute(x.reshape(-1, size, size, width), 0, 3, 1, 2), width
    return layers.linear(layers.mean(x), 384, 1000)


def deeplab(layers, x):
    """DeepLabv3 (Chen et al., 2017) on a dilated ResNet-10. Gives two logits for each pixel."""
    x = layers.max_pool(_unit(layers, x, 3, 64, 7, 2), 3, 2, 1)
    x = _basic_blocks(
        layers, x, [(64, 64, 1, 1), (64, 128, 2, 1), (128, 256, 1, 2), (256, 512, 1, 4)]
    )
    parts = [_unit(layers, x, 512, 128, 1)]
    parts += [_unit(layers, x, 512, 128, 3, dilation=rate) for rate in (6, 12, 18)]
    x = _unit(layers, _unit(layers, layers.join(parts), 512, 256, 1), 256, 256, 3)
    return layers.resize(layers.conv(x, 256, 2, 1, bias=True), 8, "bilinear")


MORE_NETWORKS = {
    "SE-ResNeXt-26": Network(se_resnext, (8, 3, 160, 160)),
    "ShuffleNetV2": Network(shufflenet_v2, (16, 3, 224, 224)),
    "Inception": Network(inception, (8, 3, 192, 192)),
    "3-D ResNet-10": Network(resnet_3d, (4, 3, 16, 64, 64)),
    "YOLOv8n": Network(yolo, (8, 3, 320, 320)),
    "DCGAN": Network(dcgan, (32, 100, 1, 1)),
    "PointNet": Network(pointnet, (16, 3, 1024)),
    "Tabular ResNet": Network(tabular_resnet, (512, 100)),
    "LeViT": Network(levit, (32, 3, 224, 224)),
    "DeepLabv3": Network(deeplab, (2, 3, 256, 256), per_pixel=True),
}
