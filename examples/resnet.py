"""The CIFAR ResNet of He et al. (2015), with projection shortcuts. `blocks=3` is ResNet-20."""

import hetu_bn as ht


def conv_bn(x, channels_in, channels_out, size, stride, name, **bn_options):
    weight = ht.init.he_normal((channels_out, channels_in, size, size), name=f"{name}_weight")
    x = ht.conv2d_op(x, weight, padding=size // 2, stride=stride)
    scale = ht.init.ones((channels_out,), name=f"{name}_bn_scale")
    bias = ht.init.zeros((channels_out,), name=f"{name}_bn_bias")
    return ht.batch_normalization_op(x, scale, bias, name=f"{name}_bn", **bn_options)


def block(x, channels_in, channels_out, stride, name, **bn_options):
    with ht.name_scope(name):
        y = ht.relu_op(conv_bn(x, channels_in, channels_out, 3, stride, f"{name}_a", **bn_options))
        y = conv_bn(y, channels_out, channels_out, 3, 1, f"{name}_b", **bn_options)
        if stride != 1 or channels_in != channels_out:
            x = conv_bn(x, channels_in, channels_out, 1, stride, f"{name}_skip", **bn_options)
        return ht.relu_op(y + x)


def resnet(x, channels=3, blocks=3, widths=(16, 32, 64), classes=10, **bn_options):
    """Logits for images of shape (batch, channels, height, width)."""
    with ht.name_scope("stem"):
        x = ht.relu_op(conv_bn(x, channels, widths[0], 3, 1, "stem", **bn_options))
    channels = widths[0]
    for stage, width in enumerate(widths):
        for index in range(blocks):
            stride = 2 if stage and not index else 1
            x = block(x, channels, width, stride, f"block{stage}{index}", **bn_options)
            channels = width
    with ht.name_scope("head"):
        weight = ht.init.random_normal((channels, classes), stddev=0.05, name="head_weight")
        bias = ht.init.zeros((classes,), name="head_bias")
        return ht.linear_op(ht.reduce_mean_op(x, [2, 3]), weight, bias)
