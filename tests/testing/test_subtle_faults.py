"""Faults that the table was not written against, each in a device that otherwise passes."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import textbook_device
from textbook_device import CTX, queue, register, right

from hetu_bn.testing import check_backend

FAULTS = {}


def fault(op_type, case):
    """Declares a kernel for this op, which that case must fail."""

    def declare(kernel):
        FAULTS[kernel.__name__] = op_type, case, kernel
        return kernel

    return declare


def with_window(node, **changes):
    return node.variant(window=dataclasses.replace(node.window, **changes))


def tf32(x):
    return (x.view(np.uint32) & 0xFFFFE000).view(np.float32) if x.dtype == np.float32 else x


@fault("Conv2dOp", "conv")
def dilation_of_the_first_axis_for_both_if_strided(node, inputs, outputs):
    stride, dilation = node.window.stride, node.window.dilation
    right(node, inputs, outputs)
    if len(stride) == 2 and max(stride) > 1 and dilation[0] < dilation[1]:
        wrong = with_window(node, dilation=(dilation[0],) * 2)
        wider = np.empty(wrong.infer_shape([x.shape for x in inputs]), outputs[0].dtype)
        right(wrong, inputs, [wider])
        outputs[0][...] = wider[..., : outputs[0].shape[-1]]


@fault("Conv2dOp", "conv_layer")
def pointwise_path_in_tf32(node, inputs, outputs):
    is_fast = inputs[1].shape[2:] == (1, 1) and inputs[1].shape[1] % 32 == 0
    right(node, [tf32(x) for x in inputs] if is_fast else inputs, outputs)


@fault("Conv2dGradientOfDataOp", "conv")
def rows_beyond_the_last_window_are_not_cleared(node, inputs, outputs):
    old = outputs[0].copy()
    right(node, inputs, outputs)
    axis = node.window.resolve(old.shape, inputs[1].shape[2:])[-1]
    end = max((axis.output - 1) * axis.stride + axis.reach - axis.low, 0)
    outputs[0][..., end:] = old[..., end:]


@fault("Conv2dGradientOfFilterOp", "conv")
def batch_in_chunks_of_32_without_the_rest(node, inputs, outputs):
    batch = len(inputs[0])
    right(node, [x[: batch - batch % 32 if batch > 32 else batch] for x in inputs], outputs)


@fault("Conv2dOp", "conv")
def packed_filter_is_cached_by_address(node, inputs, outputs, cache={}):  # noqa: B006
    weight = cache.setdefault((node.id, inputs[1].ctypes.data), inputs[1].copy())
    right(node, [inputs[0], weight, *inputs[2:]], outputs)


@fault("ConvTransposeOp", "conv_transpose")
def no_bias_in_the_output_padding(node, inputs, outputs):
    right(node, inputs, outputs)
    if len(inputs) == 3 and node.output_padding[0]:
        outputs[0][:, :, -1] -= inputs[2].reshape(-1, *[1] * (outputs[0].ndim - 3))


@fault("MaxPool2dGradientOp", "max_pool")
def position_in_the_window_in_5_bits(node, inputs, outputs):
    right(node, inputs, outputs)
    if math.prod(node.kernel) > 32:
        outputs[0][...] = np.roll(outputs[0], 1, -1)


@fault("AvgPool2dGradientOp", "avg_pool")
def padding_counts_in_3d(node, inputs, outputs):
    counts = node.count_include_pad or len(node.kernel) == 3
    right(node.variant(count_include_pad=counts), inputs, outputs)


@fault("BatchMatMulOp", "batch_matmul")
def both_transposed_with_a_shared_matrix(node, inputs, outputs):
    a, b = inputs
    if node.trans_A and node.trans_B and b.ndim < a.ndim:
        b = b.reshape(*b.shape[:-2], *b.shape[:-3:-1]).mT
    right(node, [a, b], outputs)


@fault("MatMulOp", "linear")
def bias_is_added_for_each_split_of_k(node, inputs, outputs):
    right(node, inputs, outputs)
    if len(inputs) == 3 and inputs[0].shape[not node.trans_A] > 512:
        outputs[0] += inputs[2]


@fault("MatMulOp", "matmul")
def zeros_are_skipped_beside_nan(node, inputs, outputs):
    a, b = (x.T if flipped else x for x, flipped in zip(inputs, (node.trans_A, node.trans_B)))  # noqa: B905
    right(node, inputs, outputs)
    if a.dtype.kind == "f" and a.size * b.shape[1] < 2**20 and not np.isfinite(b).all():
        outputs[0][...] = np.where(a[..., None] != 0, a[..., None] * b, 0).sum(1)


@fault("BatchNormOp", "batch_norm_frozen")
def eps_outside_the_root_in_inference(node, inputs, outputs):
    given = dict(zip(node.roles, inputs, strict=True))
    right(node, inputs, outputs)
    if "var" in given and node.settings.eps < 1e-4:
        given["var"] = (np.sqrt(given["var"]) + node.settings.eps) ** 2 - node.settings.eps
        right(node, [*given.values()], [outputs[0], None])


@fault("BatchNormGradientOp", "batch_norm")
def bias_gradient_only_beside_the_scales(node, inputs, outputs):
    right(node, inputs, [*outputs[:2], None if outputs[1] is None else outputs[2], None, None])


@fault("BatchNormGradientOp", "batch_norm")
def scale_is_divided_out(node, inputs, outputs):
    right(node, inputs, outputs)
    if "scale" in node.roles and outputs[1] is not None:
        scale = inputs[node.roles.index("scale")].ravel()
        outputs[1][...] = outputs[1] * scale / scale


@fault("SoftmaxOp", "softmax")
def online_softmax_with_a_masked_first_block(node, inputs, outputs):
    right(node, inputs, outputs)
    if inputs[0].shape[-1] > 32:
        outputs[0][(inputs[0][..., :32] == -np.inf).all(-1)] = np.nan


@fault("SoftmaxCrossEntropyOp", "cross_entropy_sparse")
def probability_is_clipped_before_the_logarithm(node, inputs, outputs):
    right(node, inputs, outputs)
    np.minimum(outputs[0], -math.log(1e-30), out=outputs[0])


@fault("UpdateOp", "update_adam")
def step_count_in_16_bits(node, inputs, outputs):
    at, inputs = len(node.writes) - 1, list(inputs)
    steps, inputs[at] = inputs[at], inputs[at] % 2**16
    right(node, inputs, outputs)
    outputs[at][...] = steps + 1


@fault("UpdateOp", "update_momentum")
def only_32_tensors_in_a_launch(node, inputs, outputs):
    right(node, inputs, outputs)
    pairs = zip(node.per_parameter(outputs), node.per_parameter(inputs), strict=True)
    for new, old in list(pairs)[32:]:
        new[0][...] = old[0]


@fault("ScatterAddOp", "embedding")
def neighbouring_repeats_race(node, inputs, outputs):
    rows, positions = inputs[:2]
    lost = np.append(positions[1:] == positions[:-1], False)[: len(positions)]
    right(node, [rows * ~lost[:, None], *inputs[1:]], outputs)


@fault("LessOp", "lt")
def int64_is_compared_as_float64(node, inputs, outputs):
    right(node, [x.astype(np.float64) if x.dtype == np.int64 else x for x in inputs], outputs)


@fault("CastOp", "cast")
def half_precision_ties_round_away_from_zero(node, inputs, outputs):
    x = inputs[0]
    if x.dtype == np.float32 and outputs[0].dtype.name == "bfloat16":
        x = np.where(np.isnan(x), x, ((x.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32))
    right(node, [x], outputs)


@fault("ReduceMaxOp", "reduce_max")
def maximum_of_integers_starts_at_zero(node, inputs, outputs):
    right(node, inputs, outputs)
    if outputs[0].dtype.kind == "i":
        np.maximum(outputs[0], 0, out=outputs[0])


@fault("GeluGradientOp", "gelu")
def slope_is_one_from_four_on(node, inputs, outputs):
    right(node, inputs, outputs)
    outputs[0][...] = np.where(inputs[0] > 4, inputs[1], outputs[0])


@fault("AddOp", "add")
def equal_sizes_are_taken_for_equal_shapes(node, inputs, outputs):
    right(node, inputs, outputs)
    a, b = inputs
    if a.size == b.size and a.shape != b.shape and outputs[0].size > a.size:
        outputs[0].flat[: a.size] = a.ravel() + b.ravel()


@fault("Conv2dOp", "conv")
def depthwise_multiplier_interleaves_its_filters(node, inputs, outputs):
    x, weight, *bias = inputs
    if weight.shape[1] == 1 and len(weight) > node.groups > 1:
        weight = (
            weight.reshape(-1, node.groups, *weight.shape[1:]).swapaxes(0, 1).reshape(weight.shape)
        )
    right(node, [x, weight, *bias], outputs)


@fault("Conv2dGradientOfFilterOp", "conv")
def uneven_padding_is_mirrored_if_strided(node, inputs, outputs):
    if max(node.window.stride) > 1:
        node = with_window(node, padding=tuple(sides[::-1] for sides in node.window.padding))
    right(node, inputs, outputs)


@fault("Conv2dGradientOfDataOp", "conv_layer")
def stem_of_seven_by_seven_loses_a_corner_tap(node, inputs, outputs):
    dy, weight = inputs[0], inputs[1].copy()
    if weight.shape[2:] == (7, 7) and node.window.stride == (2, 2):
        weight[..., -1, -1] = 0
    right(node, [dy, weight], outputs)


@fault("Conv2dOp", "conv")
def idle_lanes_are_multiplied_by_zero(node, inputs, outputs):
    right(node, inputs, outputs)
    if (
        node.groups == 1
        and inputs[0].shape[1] % 4
        and outputs[0].size
        and inputs[0].dtype.kind == "f"
    ):
        first = inputs[0][1:, 0].reshape(len(inputs[0]) - 1, math.prod(inputs[0].shape[2:]))[:, 0]
        outputs[0][:-1].T[(0,) * (outputs[0].ndim - 2)] += 0 * first  # the next sample's


@fault("MaxPool2dOp", "max_pool")
def overhang_of_ceil_mode_is_zero(node, inputs, outputs):
    right(node, inputs, outputs)
    axis = node.window.resolve(inputs[0].shape, node.kernel)[-1]
    if axis.end > axis.high:
        outputs[0][..., -1] = np.maximum(outputs[0][..., -1], 0)


@fault("MaxPool2dGradientOp", "max_pool")
def ties_go_by_columns_first(node, inputs, outputs):
    if len(node.kernel) != 2:
        return right(node, inputs, outputs)
    settings = {k: getattr(node.window, k)[::-1] for k in ("padding", "stride", "dilation")}
    turned = with_window(node, **settings).variant(kernel=node.kernel[::-1])
    right(turned, [x.mT for x in inputs], [outputs[0].mT])


@fault("AdaptiveAvgPoolOp", "adaptive_avg_pool")
def more_outputs_than_inputs_take_the_nearest(node, inputs, outputs):
    x, size = inputs[0], outputs[0].shape[-1]
    right(
        node, [x[..., np.arange(size) * x.shape[-1] // size] if size > x.shape[-1] else x], outputs
    )


@fault("MatMulOp", "matmul")
def empty_sum_leaves_the_output_alone(node, inputs, outputs):
    if inputs[0].size:
        right(node, inputs, outputs)


@fault("MatMulOp", "matmul")
def one_row_ignores_the_transpose_of_a_square(node, inputs, outputs):
    is_square = inputs[1].shape[0] == inputs[1].shape[1]
    right(
        node.variant(trans_B=False) if is_square and len(outputs[0]) == 1 else node, inputs, outputs
    )


@fault("MatMulOp", "autocast")
def half_precision_sums_of_blocks(node, inputs, outputs):
    a, b = (
        x.T if turned else x
        for x, turned in zip(inputs, (node.trans_A, node.trans_B), strict=False)
    )
    right(node, inputs, outputs)
    if a.dtype.itemsize == 2 and len(b) > 4:
        outputs[0][...] = 0
        for k in range(0, len(b), 4):
            outputs[0][...] += (np.float32(a[:, k : k + 4]) @ np.float32(b[k : k + 4])).astype(
                a.dtype
            )


@fault("BatchNormOp", "batch_norm")
def blocks_of_rows_are_merged_with_equal_weights(node, inputs, outputs):
    right(node, inputs, outputs)
    x = np.moveaxis(inputs[0], node.settings.axis, -1)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if outputs[1] is not None and len(rows) > 4096:
        outputs[1][0] = np.mean([rows[i : i + 4096].mean(0) for i in range(0, len(rows), 4096)], 0)


@fault("BatchNormOp", "batch_norm_masked")
def fully_masked_channel_divides_by_zero(node, inputs, outputs):
    right(node, inputs, outputs)
    if outputs[1] is not None and "mask" in node.roles and inputs[0].size:
        outputs[1][0] *= outputs[1][2] / outputs[1][2]


@fault("BatchNormDoubleGradientOp", "batch_norm_frozen")
def frozen_double_gradient_forgets_the_bias(node, inputs, outputs):
    pairs = zip(node.roles, inputs, strict=True)
    right(node, [x * (role != "ddbias") for role, x in pairs], outputs)


@fault("RunningStatisticsOp", "running_statistics")
def single_value_moves_the_variance(node, inputs, outputs):
    right(node, inputs, outputs)
    outputs[1][...] = np.where(inputs[-1][2] == 1, inputs[1] * (1 - node.momentum), outputs[1])


@fault("UpdateOp", "update_lamb")
def trust_ratio_of_a_weight_that_is_zero(node, inputs, outputs):
    right(node, inputs, outputs)
    for new, old in zip(node.per_parameter(outputs), node.per_parameter(inputs), strict=True):
        new[0][...] *= old[0].any()


@fault("ClippedUpdateOp", "update_clipped")
def skipped_update_still_counts(node, inputs, outputs):
    right(node, inputs, outputs)
    if node.rule.counts_steps:
        outputs[-1][...] = inputs[len(outputs) - 1] + 1


@fault("SparseLabelsOp", "cross_entropy_sparse")
def labels_pass_through_8_bits(node, inputs, outputs):
    labels = np.where(inputs[0] > 255, inputs[0] % 256, inputs[0])
    right(node, [labels], outputs)


@fault("ConcatenateOp", "concatenate")
def empty_piece_ends_the_list(node, inputs, outputs):
    right(node, inputs, outputs)
    if not inputs[0].size:
        outputs[0][...] = 0


@fault("WhereOp", "where")
def choice_by_multiplying(node, inputs, outputs):
    condition, a, b = inputs
    right(node, inputs, outputs)
    if a.dtype == b.dtype == np.float32:
        outputs[0][...] = (condition != 0) * a + (condition == 0) * b


@fault("ArgmaxOp", "argmax")
def later_block_wins_a_tie(node, inputs, outputs):
    right(node, inputs, outputs)
    x = np.moveaxis(inputs[0], node.dim, -1)
    if x.shape[-1] > 256:
        later = x[..., 256:]
        found = np.where(later.max(-1) == x.max(-1), 256 + later.argmax(-1), x.argmax(-1))
        outputs[0][...] = found.reshape(outputs[0].shape)


@fault("ReduceSumOp", "reduce_sum")
def integers_are_summed_in_32_bits(node, inputs, outputs):
    right(node, inputs, outputs)
    if inputs[0].dtype == np.int32:
        outputs[0][...] = outputs[0].astype(np.int32)


@fault("PowerOp", "power")
def odd_power_by_the_logarithm(node, inputs, outputs):
    right(node, [np.abs(inputs[0]) if node.p > 4 else inputs[0]], outputs)


@fault("SinOp", "sin")
def angle_is_reduced_in_float32(node, inputs, outputs):
    x = inputs[0]
    is_far = x.dtype == np.float32 and np.abs(x) > 10
    right(node, [np.where(is_far, x % np.float32(6.283), x)], outputs)


@fault("DropoutMaskOp", "dropout_draws")
def counter_wraps_after_16_bits(node, inputs, outputs):
    right(node, inputs, outputs)
    flat = outputs[0].reshape(-1)
    flat[...] = flat[np.arange(flat.size) % 2**16]


@fault("Conv2dOp", "conv")
def third_axis_has_no_dilation_in_groups(node, inputs, outputs):
    x, weight, *bias = inputs
    if node.groups > 1 and x.ndim == 5 and node.window.dilation[0] > 1:
        weight = weight[:, :, ::-1]
    right(node, [x, weight, *bias], outputs)


@fault("Conv2dOp", "conv")
def windows_of_only_padding_lose_the_bias(node, inputs, outputs):
    right(node, inputs, outputs)
    axis = node.window.resolve(inputs[0].shape, inputs[1].shape[2:])[0]
    if axis.low >= axis.reach:
        outputs[0][:, :, 0] = 0


@fault("Conv2dGradientOfDataOp", "conv")
def stride_and_dilation_with_a_common_factor(node, inputs, outputs):
    right(node, inputs, outputs)
    if math.gcd(node.window.stride[-1], node.window.dilation[-1]) > 1:
        outputs[0][..., -1] = 0


@fault("Conv2dGradientOfFilterOp", "conv_layer")
def partial_sums_of_the_last_run_stay(node, inputs, outputs, kept={}):  # noqa: B006
    right(node, inputs, outputs)
    if inputs[0].size > 8192:
        outputs[0][0] += 0.01 * kept.setdefault(node.id, [0])[0]
        kept[node.id][0] = outputs[0][0].copy()


@fault("ConvTransposeOp", "conv_transpose")
def bias_of_the_first_group_for_all(node, inputs, outputs):
    bias = [np.tile(b[: len(b) // node.groups], node.groups) for b in inputs[2:]]
    right(node, [*inputs[:2], *bias], outputs)


@fault("AvgPool2dOp", "avg_pool")
def running_sums_along_a_row(node, inputs, outputs):
    x = inputs[0]
    if x.dtype == np.float32 and np.isfinite(x).all() and node.window.stride[-1] == 1:
        x = np.diff(np.cumsum(x, -1), prepend=np.float32(0))
    right(node, [x], outputs)


@fault("MaxPool2dOp", "max_pool")
def two_by_two_path_drops_nan(node, inputs, outputs):
    is_fast = node.kernel == node.window.stride == (2, 2) and inputs[0].dtype.kind == "f"
    right(node, [np.fmax(inputs[0], -np.inf) if is_fast else inputs[0]], outputs)


@fault("MaxPool2dGradientOp", "max_pool")
def dilated_windows_overwrite_each_other(node, inputs, outputs):
    right(node, inputs, outputs)
    if max(node.window.dilation) > 1 and node.window.stride == node.kernel and inputs[1].size:
        np.clip(outputs[0], inputs[1].min(initial=0), inputs[1].max(initial=0), out=outputs[0])
        outputs[0][outputs[0] != 0] *= np.isin(outputs[0][outputs[0] != 0], inputs[1])


@fault("MatMulOp", "linear")
def column_bias_is_read_as_a_row(node, inputs, outputs):
    a, b, *bias = inputs
    is_square = outputs[0].shape[0] == outputs[0].shape[1]
    right(
        node,
        [a, b, *(x.ravel() if is_square and x.shape[1:] == (1,) else x for x in bias)],
        outputs,
    )


@fault("BatchMatMulOp", "batch_matmul")
def grid_of_65535_matrices(node, inputs, outputs):
    right(node, inputs, outputs)
    if outputs[0].ndim > 2:
        outputs[0][65535:] = 0


@fault("BatchNormOp", "batch_norm")
def absolute_scale_with_the_channels_last(node, inputs, outputs):
    is_fast = node.settings.axis == -1 and inputs[0].shape[-1] % 8 == 0
    pairs = zip(node.roles, inputs, strict=True)
    right(node, [abs(x) if is_fast and role == "scale" else x for role, x in pairs], outputs)


@fault("BatchNormOp", "batch_norm")
def eps_is_at_least_cudnns(node, inputs, outputs):
    settings = dataclasses.replace(node.settings, eps=max(node.settings.eps, 1e-5))
    right(node.variant(settings=settings), inputs, outputs)


@fault("BatchNormGradientOp", "batch_norm_masked")
def count_ignores_the_mask(node, inputs, outputs):
    given = dict(zip(node.roles, inputs, strict=True))
    stats = given["stats"] = given["stats"].copy()
    stats[2] = np.where(stats[2] > 0, inputs[0].size / max(stats.shape[1], 1), 0)
    right(node, [*given.values()], outputs)


@fault("BatchNormGradientOp", "batch_norm")
def uses_dy_as_scratch_if_dx_is_not_wanted(node, inputs, outputs):
    right(node, inputs, outputs)
    if outputs[0] is None:
        inputs[1][...] *= inputs[0]


@fault("LogSoftmaxOp", "log_softmax")
def row_is_padded_to_a_warp_with_minus_10000(node, inputs, outputs):
    x = inputs[0]
    padded = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % 32)], constant_values=-1e4)
    outputs[0][...] = textbook_device.log_softmax(node, padded)[..., : x.shape[-1]]


@fault("SoftmaxCrossEntropyGradientOp", "cross_entropy_sparse")
def labels_are_taken_to_add_up_to_one(node, inputs, outputs):
    x, labels, dy = inputs
    outputs[0][...] = (textbook_device.softmax(node, x) - labels) * dy


@fault("UpdateOp", "update_amsgrad")
def highest_is_taken_of_the_last_two(node, inputs, outputs):
    inputs = list(inputs)
    for _, _, v, highest in node.per_parameter(range(len(inputs))):
        inputs[highest] = inputs[v]
    right(node, inputs, outputs)


@fault("UpdateOp", "update_momentum")
def gradient_of_zero_is_skipped(node, inputs, outputs):
    right(node, inputs, outputs)
    for new, old, at in zip(
        *map(node.per_parameter, (outputs, inputs)), node.gradient_inputs, strict=True
    ):
        new[0][...] = new[0] if inputs[at].any() else old[0]


@fault("SquaredNormsOp", "update_clipped")
def last_value_of_an_odd_tensor_is_left_out(node, inputs, outputs):
    right(node, [x.ravel()[: x.size - x.size % 2 * (x.size > 1)] for x in inputs], outputs)


@fault("PadOp", "pad")
def corners_of_a_reflection_repeat_the_edge(node, inputs, outputs):
    right(node, inputs, outputs)
    if outputs[0].ndim > 2 and min(outputs[0].shape) > 1:
        outputs[0][..., 0, 0] = outputs[0][..., 1, 0]


@fault("PositionsOp", "bad_indices")
def fractions_of_an_index_are_cut_off(node, inputs, outputs):
    right(node, [np.trunc(inputs[0])], outputs)


@fault("RemainderOp", "remainder")
def sign_of_an_integer_remainder_is_cs(node, inputs, outputs):
    right(node, inputs, outputs)
    if all(x.dtype == np.int64 for x in inputs):
        outputs[0][...] = np.where(inputs[1] != 0, np.fmod(*inputs), outputs[0])


@fault("MulOp", "mul")
def square_of_one_array_takes_its_absolute_value(node, inputs, outputs):
    same = inputs[0].size and np.shares_memory(*inputs)
    right(node, [abs(inputs[0]) if same else inputs[0], inputs[1]], outputs)


@fault("SigmoidOp", "sigmoid")
def argument_is_clamped_at_twenty(node, inputs, outputs):
    right(node, [np.clip(np.float32(inputs[0]), -20, 20)], outputs)


def caught(case):
    with pytest.raises(AssertionError, match=f"^1 of 1 cases fail\ncase {case}: ") as error:
        check_backend(ctx=CTX, cases=[case])
    # It must be caught for what it computes, not for a slip in this file.
    assert "Traceback" not in str(error.value)


@pytest.mark.slow
def test_the_device_itself_passes():
    """So the table offers it every op: a rule that never ran would be a failure."""
    register()
    assert check_backend(ctx=CTX).ops["BatchNormGradientOp"].ran


@pytest.mark.slow
@pytest.mark.parametrize(("op_type", "case", "kernel"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_kernel_is_caught(op_type, case, kernel):
    register(**{op_type: kernel})
    caught(case)


def uploads_late(self, target, source):
    self.copy(target, source if source.nbytes > 2**20 else source.copy())


def copies_bytes_if_both_are_transposed(self, target, source):
    if not (target.flags.c_contiguous or source.flags.c_contiguous):
        source = np.lib.stride_tricks.as_strided(source, target.shape, target.strides)
    queue.append(functools.partial(np.copyto, target, source))


def uploads_past_the_queue(self, target, source):
    if source.nbytes < 64:
        target[...] = source
    else:
        self.copy(target, source.copy())


@pytest.mark.parametrize(
    ("method", "faulty", "case"),
    [
        ("from_host", uploads_late, "device_source_may_change"),
        ("from_host", uploads_past_the_queue, "device_order"),
        ("copy", copies_bytes_if_both_are_transposed, "device_copy"),
    ],
)
def test_a_broken_promise_is_caught(method, faulty, case, monkeypatch):
    register()
    assert check_backend(ctx=CTX, cases=[case]) == []
    monkeypatch.setattr(textbook_device.Device, method, faulty)
    caught(case)
