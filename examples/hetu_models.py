"""One model of each classic family, in the style of Hetu's scripts. hetu_train.py trains them.

Each takes flat images `x`, one-hot labels `y_` and the images' (channels, height, width), and
returns the loss and the logits.
"""

import math

import numpy as np

import hetu_bn as ht
from hetu_bn import init, layers


def dense(x, inputs, outputs, name):
    weight = init.random_normal((inputs, outputs), stddev=inputs**-0.5, name=f"{name}_weight")
    bias = init.zeros((outputs,), name=f"{name}_bias", ctx=x.ctx)
    y = ht.matmul_op(x, weight)
    return y + ht.broadcastto_op(bias, y)


def conv_bn(x, inputs, outputs, name, size=3, stride=1):
    weight = init.he_normal((outputs, inputs, size, size), name=f"{name}_weight", ctx=x.ctx)
    scale = init.ones((1, outputs, 1, 1), name=f"{name}_scale")
    bias = init.zeros((1, outputs, 1, 1), name=f"{name}_bias")
    x = ht.conv2d_op(x, weight, padding=size // 2, stride=stride)
    return ht.batch_normalization_op(x, scale, bias)


def halve(x):
    return ht.max_pool2d_op(x, kernel_H=2, kernel_W=2, padding=0, stride=2)


def with_loss(y, y_):
    return ht.reduce_mean_op(ht.softmaxcrossentropy_op(y, y_), [0]), y


def logreg(x, y_, shape):
    return with_loss(dense(x, math.prod(shape), 10, "logreg"), y_)


def mlp(x, y_, shape):
    x = ht.relu_op(dense(x, math.prod(shape), 256, "hidden"))
    x = ht.relu_op(dense(x, 256, 128, "hidden"))  # Names may repeat.
    return with_loss(dense(x, 128, 10, "out"), y_)


def lenet(x, y_, shape):
    channels, height, width = shape
    features = 16 * (height // 4) * (width // 4)
    model = layers.Sequence(
        layers.Reshape((-1, *shape)),
        layers.Conv2d(channels, 6, 5, padding=2, activation=ht.relu_op),
        layers.MaxPool2d(2, 2),
        layers.Conv2d(6, 16, 5, padding=2, activation=ht.relu_op),
        layers.AvgPool2d(2, 2),
        layers.Reshape((-1, features)),
        layers.Linear(features, 120, activation="relu"),
        layers.Linear(120, 84, activation="relu"),
        layers.Linear(84, 10),
    )
    return with_loss(model(x), y_)


def alexnet(x, y_, shape):
    channels, height, width = shape
    x = ht.array_reshape_op(x, (-1, *shape))
    for index, outputs in enumerate([32, 64, 96, 96, 64]):
        x = ht.relu_op(conv_bn(x, channels, outputs, f"conv{index}"))
        x = halve(x) if index in (0, 1, 4) else x
        channels = outputs
    features = channels * (height // 8) * (width // 8)
    x = ht.array_reshape_op(x, (-1, features))
    for inputs in (features, 256):
        x = ht.dropout_op(ht.relu_op(dense(x, inputs, 256, "fc")), 0.8)
    return with_loss(dense(x, 256, 10, "out"), y_)


def vgg(x, y_, shape):
    """VGG-16's thirteen convolutions, at a quarter of their width."""
    channels, height, width = shape
    x = ht.array_reshape_op(x, (-1, *shape))
    x = ht.pad_op(x, [[(32 - size) // 2] * 2 for size in (height, width)])
    for stage, (outputs, depth) in enumerate([(16, 2), (32, 2), (64, 3), (128, 3), (128, 3)]):
        for _ in range(depth):
            x = ht.relu_op(conv_bn(x, channels, outputs, f"stage{stage}"))
            channels = outputs
        x = halve(x)
    x = ht.relu_op(dense(ht.array_reshape_op(x, (-1, channels)), channels, 256, "fc"))
    return with_loss(dense(x, 256, 10, "out"), y_)


def resnet(x, y_, shape):
    """ResNet-14, whose shortcuts pool and pad instead of projecting."""
    channels = 16
    x = ht.relu_op(conv_bn(ht.array_reshape_op(x, (-1, *shape)), shape[0], channels, "stem"))
    for index, outputs in enumerate([16, 16, 32, 32, 64, 64]):
        stride = outputs // channels
        y = ht.relu_op(conv_bn(x, channels, outputs, f"block{index}", stride=stride))
        y = conv_bn(y, outputs, outputs, f"block{index}")
        if stride == 2:
            x = ht.avg_pool2d_op(x, kernel_H=2, kernel_W=2, padding=0, stride=2)
            x = ht.pad_op(x, [[0, 0], [0, outputs - channels], [0, 0], [0, 0]])
        x, channels = ht.relu_op(y + x), outputs
    return with_loss(dense(ht.reduce_mean_op(x, [2, 3]), channels, 10, "out"), y_)


def rows(x, shape, hidden):
    """Each image as a sequence of `height` slices, mapped to `hidden` features; and zeros."""
    length = shape[0] * shape[2]
    embed = layers.Linear(length, hidden, name="embed")
    steps = [embed(ht.slice_op(x, (0, i * length), (-1, length))) for i in range(shape[1])]
    zero = ht.Variable("start", value=np.zeros(1), trainable=False, ctx=x.ctx)
    return steps, ht.broadcastto_op(zero, steps[0])


def rnn(x, y_, shape, hidden=64):
    steps, state = rows(x, shape, hidden)
    cell = layers.Linear(2 * hidden, hidden, activation=ht.tanh_op, name="cell")
    for step in steps:
        state = cell(ht.concat_op(step, state, axis=1))
    return with_loss(dense(state, hidden, 10, "out"), y_)


def lstm(x, y_, shape, hidden=64):
    steps, state = rows(x, shape, hidden)
    memory = state
    gates = [layers.Linear(2 * hidden, hidden, name="gate") for _ in range(4)]
    for step in steps:
        both = ht.concat_op(step, state, axis=1)
        forget, write, read, candidate = (gate(both) for gate in gates)
        kept = ht.mul_op(memory, ht.sigmoid_op(forget + 1))
        memory = kept + ht.sigmoid_op(write) * ht.tanh_op(candidate)
        state = ht.sigmoid_op(read) * ht.tanh_op(memory)
    return with_loss(dense(state, hidden, 10, "out"), y_)


MODELS = {model.__name__: model for model in (logreg, mlp, lenet, alexnet, vgg, resnet, rnn, lstm)}
