"""The ImageNet ResNet-18, over arrays named as in timm's and torchvision's checkpoints."""

import numpy as np

import hetu_bn as ht

WIDTHS = (64, 128, 256, 512)
STATISTICS = ("running_mean", "running_var")


def resnet18(x, weights, training=None):
    """Logits for images (batch, 3, height, width). `training=False` freezes every batch norm."""

    def variable(name):
        return ht.Variable(name, value=weights[name], trainable=not name.endswith(STATISTICS))

    def conv_bn(x, conv, bn, stride):
        weight = variable(f"{conv}.weight")
        return ht.batch_normalization_op(
            ht.conv2d_op(x, weight, padding=weight.shape[-1] // 2, stride=stride),
            variable(f"{bn}.weight"),
            variable(f"{bn}.bias"),
            running_mean=variable(f"{bn}.running_mean"),
            running_var=variable(f"{bn}.running_var"),
            training=training,
            name=bn,
        )

    x = ht.max_pool2d_op(ht.relu_op(conv_bn(x, "conv1", "bn1", 2)), 3, 3, padding=1, stride=2)
    for name, stride in blocks():
        with ht.name_scope(name):
            y = ht.relu_op(conv_bn(x, f"{name}.conv1", f"{name}.bn1", stride))
            y = conv_bn(y, f"{name}.conv2", f"{name}.bn2", 1)
            if stride != 1:
                x = conv_bn(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = ht.relu_op(y + x)
    features = ht.reduce_mean_op(x, [2, 3])
    return ht.linear_op(features, variable("fc.weight"), variable("fc.bias"), trans_B=True)


def blocks():
    """Each residual block's name and stride."""
    for stage in range(1, len(WIDTHS) + 1):
        yield f"layer{stage}.0", 1 if stage == 1 else 2
        yield f"layer{stage}.1", 1


def random_weights(seed=0, widths=WIDTHS, classes=1000):
    """Arrays of the right names and shapes, for tests and timings that need no download."""
    rng = np.random.default_rng(seed)
    weights = {}

    def conv_bn(conv, bn, channels_in, channels, size):
        spread = (channels_in * size * size) ** -0.5
        weights[f"{conv}.weight"] = rng.normal(0, spread, (channels, channels_in, size, size))
        for name, mean in [("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)]:
            weights[f"{bn}.{name}"] = mean + rng.uniform(-0.2, 0.2, channels)

    channels = widths[0]
    conv_bn("conv1", "bn1", 3, channels, 7)
    for index, (name, stride) in enumerate(blocks()):
        width = widths[index // 2]
        conv_bn(f"{name}.conv1", f"{name}.bn1", channels, width, 3)
        conv_bn(f"{name}.conv2", f"{name}.bn2", width, width, 3)
        if stride != 1:
            conv_bn(f"{name}.downsample.0", f"{name}.downsample.1", channels, width, 1)
        channels = width
    weights["fc.weight"] = rng.normal(0, channels**-0.5, (classes, channels))
    weights["fc.bias"] = rng.normal(0, 0.1, classes)
    return {name: array.astype(np.float32) for name, array in weights.items()}
