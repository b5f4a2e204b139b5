"""The conformance table must fail each of these kernels, and pass the right one beside it."""

import dataclasses
import functools

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn.kernels.optimizers import SETTINGS
from hetu_bn.testing import check_backend


def right(node, inputs, outputs):
    node.evaluate_all(outputs, inputs)


def register(op_types, kernel):
    def rule(node, inputs, outputs):
        return functools.partial(kernel, node)

    ht.extend.register_backend("mine", dict.fromkeys(op_types.split(), rule))


def giving(function):
    """A kernel whose output is `function(*inputs)`."""
    return lambda node, inputs, outputs: np.copyto(outputs[0], function(*inputs), "unsafe")


def with_inputs(change):
    """The right kernel, on a changed first input."""
    return lambda node, inputs, outputs: right(node, [change(inputs[0]), *inputs[1:]], outputs)


def with_setting(**fixed):
    """The right kernel, with a hard-coded setting."""
    return lambda node, inputs, outputs: right(node.variant(**fixed), inputs, outputs)


def with_field(attribute, **fixed):
    def kernel(node, inputs, outputs):
        changed = dataclasses.replace(getattr(node, attribute), **fixed)
        right(node.variant(**{attribute: changed}), inputs, outputs)

    return kernel


def with_number(name, value):
    """The right update, with one of the optimizer's settings hard-coded."""

    def kernel(node, inputs, outputs):
        settings = inputs[-1].copy()
        settings[SETTINGS.index(name)] = value
        right(node, [*inputs[:-1], settings], outputs)

    return kernel


def writing(count):
    """A ReLU that writes only the first `count(size)` values."""

    def kernel(node, inputs, outputs):
        n = count(outputs[0].size)
        outputs[0].flat[:n] = np.maximum(inputs[0], 0).flat[:n]

    return kernel


def batch_norm(moments):
    """Batch norm in training, with the mean and variance that `moments` finds in rows of x."""

    def kernel(node, inputs, outputs):
        given, axis = node.by_role(inputs), node.settings.axis
        x = np.moveaxis(given["x"], axis, -1)
        if not node.settings.training or "mask" in given or not x.size:
            return right(node, inputs, outputs)
        rows = np.ascontiguousarray(x).reshape(-1, x.shape[-1])
        mean, var = moments(rows)
        scale, bias = (np.ravel(given.get(k, v)) for k, v in [("scale", 1), ("bias", 0)])
        if outputs[0] is not None:
            y = (x - mean) / np.sqrt(var + node.eps) * scale + bias
            outputs[0][...] = np.moveaxis(y, -1, axis)
        if outputs[1] is not None:
            outputs[1][...] = mean, var, np.full(len(mean), len(rows))

    return kernel


def exact_moments(rows):
    return rows.mean(0, np.float64), rows.var(0, np.float64)


def moments_from_squares(rows):
    mean, squares = (np.float32(np.mean(v, 0, np.float64)) for v in (rows, rows * rows))
    return mean, np.maximum(squares - mean * mean, 0)


def moments_about_the_first(rows):
    shifted = rows - rows[0]
    drift = shifted.sum(0) / len(rows)
    return drift + rows[0], (shifted * shifted).sum(0) / len(rows) - drift * drift


def moments_in_one_float32_sum(rows):
    mean = np.cumsum(rows, 0)[-1] / len(rows)
    return mean, np.cumsum((rows - mean) ** 2, 0)[-1] / len(rows)


def copying_the_state(node, inputs, outputs):
    for out, x in zip(outputs, inputs, strict=False):
        out[...] = x


def forgetting_the_slots(node, inputs, outputs):
    right(node, inputs, outputs)
    for new, old in zip(node.per_parameter(outputs), node.per_parameter(inputs), strict=True):
        new[1][...] = old[1]


def updating_one_block(node, inputs, outputs):
    right(node, inputs, outputs)
    for out, x in zip(outputs, inputs, strict=False):
        out.flat[2**16 :] = x.flat[2**16 :]


def norms_of_one_block(node, inputs, outputs):
    right(node, [x.ravel()[:1024] for x in inputs], outputs)


def clipping_without_a_skip(node, inputs, outputs):
    right(node, [np.nan_to_num(inputs[0], nan=1, posinf=1)], outputs)


def keeping_only_the_last_gradient(node, inputs, outputs):
    count = len(node.writes)
    right(node, [*(0 * total for total in inputs[:count]), *inputs[count:]], outputs)


def putting_with_16_bits(node, inputs, outputs):
    right(node, [*inputs[:2], inputs[2] % 2**16], outputs)


def blending_nan(node, inputs, outputs):
    right(node, inputs, outputs)
    outputs[0][np.isnan(inputs[-1][0])] = np.nan


def accumulating(node, inputs, outputs):
    old = outputs[0].copy()
    right(node, inputs, outputs)
    outputs[0] += old


def remembering(node, inputs, outputs, seen={}):  # noqa: B006
    outputs[0][...] = seen.setdefault((node.id, inputs[0].shape), np.maximum(inputs[0], 0))


def mask(draw):
    def kernel(node, inputs, outputs):
        rng, out = np.random.default_rng(int(inputs[0][0])), outputs[0]
        out[...] = draw(rng, out.shape, node.keep_prob)

    return kernel


def naive_softmax(x, shift=0):
    return np.exp(x - shift) / np.exp(x - shift).sum(-1, keepdims=True)


def softmax_from_zero(x):
    return naive_softmax(x, x.max(-1, keepdims=True, initial=0))


def softmax_of_one_block(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e[..., :1024].sum(-1, keepdims=True)


def last_argmax(node, inputs, outputs):
    right(node, [np.flip(inputs[0], node.dim)], outputs)
    outputs[0][...] = inputs[0].shape[node.dim] - 1 - outputs[0]


def failing_if_empty(node, inputs, outputs):
    outputs[0][...] = np.maximum(inputs[0], 0 * inputs[0].flat[0].astype(bool))


BROKEN = {
    "float32 squares": ("BatchNormOp", "batch_norm_large_mean", batch_norm(moments_from_squares)),
    "centred on the first": (
        "BatchNormOp",
        "batch_norm_outlier",
        batch_norm(moments_about_the_first),
    ),
    "one long sum": ("BatchNormOp", "batch_norm_long_sums", batch_norm(moments_in_one_float32_sum)),
    "unbiased variance": (
        "BatchNormOp",
        "batch_norm",
        batch_norm(lambda r: (r.mean(0), r.var(0, ddof=1))),
    ),
    "fixed eps": ("BatchNormOp", "batch_norm", with_field("settings", eps=1e-5)),
    "fixed eps in the gradient": (
        "BatchNormGradientOp",
        "batch_norm",
        with_field("settings", eps=1e-5),
    ),
    "fixed momentum": ("RunningStatisticsOp", "running_statistics", with_setting(momentum=0.1)),
    "always unbiased": (
        "RunningStatisticsOp",
        "running_statistics_biased",
        with_setting(unbiased=True),
    ),
    "NaN in the statistics": ("RunningStatisticsOp", "running_statistics", blending_nan),
    "no update": ("UpdateOp", "update_sgd", copying_the_state),
    "update of one block": ("UpdateOp", "update_sgd", updating_one_block),
    "no velocity": ("UpdateOp", "update_momentum", forgetting_the_slots),
    "no L2": ("UpdateOp", "update_sgd", with_number("l2reg", 0)),
    "no Nesterov": ("UpdateOp", "update_nesterov", with_field("rule", kind="momentum")),
    "no weight decay": ("UpdateOp", "update_adamw", with_number("weight_decay", 0)),
    "fixed beta2": ("UpdateOp", "update_adam", with_number("beta2", 0.999)),
    "fixed epsilon": ("UpdateOp", "update_adagrad", with_number("eps", 1e-7)),
    "norms of one block": ("SquaredNormsOp", "update_clipped", norms_of_one_block),
    "fixed limit": ("ClipFactorOp", "update_clipped", with_setting(limit=1.0)),
    "NaN is not skipped": ("ClipFactorOp", "update_clipped", clipping_without_a_skip),
    "no clipped update": ("ClippedUpdateOp", "update_clipped", copying_the_state),
    "no sum of gradients": ("AccumulateOp", "update_accumulated", keeping_only_the_last_gradient),
    "repeated rows stay apart": ("MergeRowsOp", "update_rows", giving(lambda rows, _: rows)),
    "16-bit row numbers": ("PutRowsOp", "update_rows", putting_with_16_bits),
    "no assignment": ("WriteOp", "assignment", copying_the_state),
    "fixed decay": ("AverageOp", "moving_average", with_setting(decay=0.999)),
    "1,024 values": ("ReluOp", "relu", writing(lambda size: 1024)),
    "65,536 values": ("ReluOp", "relu", writing(lambda size: 2**16)),
    "no tail": ("ReluOp", "relu", writing(lambda size: size if size < 64 else size - size % 8)),
    "NaN to 0": ("ReluOp", "relu", giving(lambda x: np.fmax(x, 0))),
    "ReLU by a mask": ("ReluOp", "relu", giving(lambda x: x * (x > 0))),
    "ReLU6": ("ReluOp", "relu", giving(lambda x: np.clip(x, 0, 6))),
    "stale result": ("ReluOp", "relu", remembering),
    "no empty tensors": ("ReluOp", "relu", failing_if_empty),
    "ReLU gradient at 0": (
        "ReluGradientOp",
        "relu",
        lambda node, inputs, outputs: right(
            node, [np.where(x == 0, np.float32(1e-30), x) for x in inputs], outputs
        ),
    ),
    "fixed slope": ("LeakyReluOp", "leaky_relu", with_setting(slope=0.1)),
    "leaky by maximum": ("LeakyReluOp", "leaky_relu", giving(lambda x: np.maximum(x, 3 * x))),
    "no maximum": ("SoftmaxOp", "softmax", giving(naive_softmax)),
    "maximum from 0": ("SoftmaxOp", "softmax", giving(softmax_from_zero)),
    "softmax of one block": ("SoftmaxOp", "softmax", giving(softmax_of_one_block)),
    "log of softmax": (
        "LogSoftmaxOp",
        "log_softmax",
        giving(lambda x: np.log(naive_softmax(x, x.max(-1, keepdims=True)))),
    ),
    "sigmoid overflows": ("SigmoidOp", "sigmoid", giving(lambda x: np.exp(x) / (1 + np.exp(x)))),
    "tanh cancels": ("TanhOp", "tanh", giving(lambda x: 1 - 2 / (np.exp(2 * x) + 1))),
    "exp is clipped": ("ExpOp", "exp", with_inputs(lambda x: np.minimum(x, 80))),
    "sqrt of abs": ("SqrtOp", "sqrt", with_inputs(np.abs)),
    "argmax takes the last": ("ArgmaxOp", "argmax", last_argmax),
    "pooling hides NaN": ("MaxPool2dOp", "max_pool", with_inputs(lambda x: np.fmax(x, -np.inf))),
    "pooling from a floor": ("MaxPool2dOp", "max_pool", with_inputs(lambda x: np.maximum(x, -100))),
    "matmul adds to its output": ("MatMulOp", "matmul", accumulating),
    "matmul in float16": ("MatMulOp", "matmul", with_inputs(lambda x: np.float32(np.float16(x)))),
    "convolution hides NaN": (
        "Conv2dOp",
        "conv",
        lambda node, inputs, outputs: right(
            node, [np.where(np.isnan(x), 0, x) for x in inputs], outputs
        ),
    ),
    "dropout does not scale": (
        "DropoutMaskOp",
        "dropout_draws",
        mask(lambda r, s, p: r.random(s) < p),
    ),
    "dropout keeps half": (
        "DropoutMaskOp",
        "dropout_draws",
        mask(lambda r, s, p: (r.random(s) < 0.5) / p),
    ),
    "dropout repeats a row": (
        "DropoutMaskOp",
        "dropout_draws",
        mask(lambda r, s, p: (r.permutation(s[-1]) < p * s[-1]) / p),
    ),
    "dropout's key stands still": ("AdvanceKeyOp", "dropout_draws", copying_the_state),
}


@pytest.mark.parametrize(("op_type", "case", "kernel"), BROKEN.values(), ids=BROKEN)
def test_a_broken_kernel_fails(op_type, case, kernel):
    register(op_type, kernel)
    with pytest.raises(AssertionError, match=f"^1 of 1 cases fail\ncase {case}") as caught:
        check_backend("mine", cases=[case])
    # It must be caught for its numbers, not for a slip in this file.
    assert ("Error: " in str(caught.value)) == (kernel is failing_if_empty)


@pytest.mark.parametrize(("op_type", "case"), sorted({row[:2] for row in BROKEN.values()}))
def test_the_right_kernel_passes(op_type, case):
    register(op_type, batch_norm(exact_moments) if op_type == "BatchNormOp" else right)
    assert check_backend("mine", cases=[case], effort=0.1) == [case]


def test_dropout_may_have_a_generator_of_its_own():
    register("DropoutMaskOp", mask(lambda rng, shape, p: rng.binomial(1, p, shape) / p))
    assert check_backend("mine", cases=["dropout_draws"]) == ["dropout_draws"]
