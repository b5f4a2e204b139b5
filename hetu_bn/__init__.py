"""A define-then-run graph framework built around batch norm. docs/api.md lists the public names."""

import importlib
from types import ModuleType

from hetu_bn.core.errors import (
    BackendError,
    BackendWarning,
    BatchNormWarning,
    CheckpointError,
    DataError,
    DeviceError,
    DistributedError,
    DownloadError,
    FeedError,
    GraphError,
    GraphTypeError,
    HetuError,
    LabelError,
    NumericsError,
    OnnxError,
    OutOfMemoryError,
    ShapeError,
    StateError,
    UnsupportedError,
)
from hetu_bn.core.placement import context, cpu, get_current_context, gpu, is_gpu_ctx
from hetu_bn.graph.autodiff import gradients
from hetu_bn.graph.node import Op
from hetu_bn.graph.origin import name_scope
from hetu_bn.graph.variables import Variable, placeholder_op
from hetu_bn.interop.hetu.ops import (
    addmm_op,
    arange_op,
    baddbmm_op,
    binarycrossentropy_op,
    bool_op,
    broadcast_shape_op,
    const_pow_op,
    conv2d_reducesum_op,
    cos_op,
    crossentropy_op,
    crossentropy_sparse_op,
    div_handle_zero_op,
    floor_op,
    full_like_op,
    full_op,
    mask_op,
    masked_fill_op,
    max_op,
    min_op,
    nll_loss_op,
    norm_op,
    pow_op,
    rand_op,
    reduce_min_op,
    reduce_mul_op,
    reduce_norm1_op,
    reduce_norm2_op,
    reducesumaxiszero_op,
    repeat_op,
    reshape_to_op,
    roll_op,
    sign_op,
    sin_op,
    split_op,
    tile_op,
    where_const_op,
)
from hetu_bn.interop.hetu.unsupported import missing_attribute as _missing_attribute
from hetu_bn.interop.pytorch import from_torch
from hetu_bn.interop.pytorch.compile import compile_report
from hetu_bn.ndarray import NDArray, array, empty
from hetu_bn.ops.autocast import autocast
from hetu_bn.ops.base.basic import cast_op, oneslike_op, stop_gradient_op, zeroslike_op
from hetu_bn.ops.math.arithmetic import (
    add_op,
    addbyconst_op,
    div_const_op,
    div_op,
    minus_byconst_op,
    minus_op,
    mul_byconst_op,
    mul_op,
    opposite_op,
    sum_op,
    where_op,
)
from hetu_bn.ops.math.matmul import batch_matmul_op, linear_op, matmul_op
from hetu_bn.ops.math.reduction import (
    argmax_op,
    broadcastto_op,
    conv2d_broadcastto_op,
    reduce_mean_op,
    reduce_sum_op,
)
from hetu_bn.ops.math.trigonometry import (
    acos_op,
    acosh_op,
    asin_op,
    asinh_op,
    atan2_op,
    atan_op,
    atanh_op,
)
from hetu_bn.ops.math.unary import (
    abs_op,
    clamp_op,
    exp_op,
    gelu_op,
    leaky_relu_op,
    log_op,
    power_op,
    relu_op,
    rsqrt_op,
    sigmoid_op,
    sqrt_op,
    tanh_op,
)
from hetu_bn.ops.nn.activations import (
    elu_op,
    hardsigmoid_op,
    hardswish_op,
    mish_op,
    prelu_op,
    relu6_op,
    silu_op,
    softplus_op,
)
from hetu_bn.ops.nn.convolution import conv2d_add_bias_op, conv2d_op, conv_op, conv_transpose_op
from hetu_bn.ops.nn.cross_entropy import cross_entropy_op
from hetu_bn.ops.nn.dropout import dropout_op
from hetu_bn.ops.nn.losses import (
    binarycrossentropywithlogits_op,
    log_softmax_op,
    one_hot_op,
    softmax_op,
    softmaxcrossentropy_op,
    softmaxcrossentropy_sparse_op,
)
from hetu_bn.ops.nn.pooling import (
    adaptive_avg_pool_op,
    avg_pool2d_op,
    avg_pool_op,
    max_pool2d_op,
    max_pool_op,
)
from hetu_bn.ops.nn.resize import interpolate_op
from hetu_bn.ops.norm.batch_norm.functions import (
    batch_normalization_gradient_of_bias_op,
    batch_normalization_gradient_of_data_op,
    batch_normalization_gradient_of_scale_op,
    batch_normalization_gradient_op,
    batch_normalization_op,
)
from hetu_bn.ops.norm.batch_norm.nodes import (
    BatchNormDoubleGradientOp,
    BatchNormGradientOfBiasOp,
    BatchNormGradientOfDataOp,
    BatchNormGradientOfScaleOp,
    BatchNormGradientOp,
    BatchNormOp,
)
from hetu_bn.ops.norm.group_norm import group_normalization_op
from hetu_bn.ops.norm.normalization import (
    batch_norm_with_stats_op,
    instance_normalization2d_op,
    layer_normalization_op,
)
from hetu_bn.ops.shape.indexing import embedding_lookup_op, gather_op
from hetu_bn.ops.shape.reshaping import array_reshape_op, transpose_op
from hetu_bn.ops.shape.slicing import concat_op, concatenate_op, pad_op, slice_op
from hetu_bn.ops.state.assign import assign_op
from hetu_bn.ops.state.sampling import normal_sample_op, randint_sample_op, uniform_sample_op
from hetu_bn.runtime.dataloader import Dataloader, dataloader_op
from hetu_bn.runtime.executor import Executor

__version__ = "0.3.0"

# Hetu's spellings.
Batch_NormalizationOp = BatchNormOp
Batch_Normalization_GradientOp = BatchNormGradientOp
Batch_Normalization_Gradient_of_DataOp = BatchNormGradientOfDataOp
Batch_Normalization_Gradient_of_ScaleOp = BatchNormGradientOfScaleOp
Batch_Normalization_Gradient_of_BiasOp = BatchNormGradientOfBiasOp

__all__ = [
    "BackendError",
    "BackendWarning",
    "BatchNormDoubleGradientOp",
    "BatchNormGradientOfBiasOp",
    "BatchNormGradientOfDataOp",
    "BatchNormGradientOfScaleOp",
    "BatchNormGradientOp",
    "BatchNormOp",
    "BatchNormWarning",
    "Batch_NormalizationOp",
    "Batch_Normalization_GradientOp",
    "Batch_Normalization_Gradient_of_BiasOp",
    "Batch_Normalization_Gradient_of_DataOp",
    "Batch_Normalization_Gradient_of_ScaleOp",
    "CheckpointError",
    "DataError",
    "Dataloader",
    "DeviceError",
    "DistributedError",
    "DownloadError",
    "Executor",
    "FeedError",
    "GraphError",
    "GraphTypeError",
    "HetuError",
    "LabelError",
    "NDArray",
    "NumericsError",
    "OnnxError",
    "Op",
    "OutOfMemoryError",
    "ShapeError",
    "StateError",
    "UnsupportedError",
    "Variable",
    "abs_op",
    "acos_op",
    "acosh_op",
    "adaptive_avg_pool_op",
    "add_op",
    "addbyconst_op",
    "addmm_op",
    "arange_op",
    "argmax_op",
    "array",
    "array_reshape_op",
    "asin_op",
    "asinh_op",
    "assign_op",
    "atan2_op",
    "atan_op",
    "atanh_op",
    "autocast",
    "avg_pool2d_op",
    "avg_pool_op",
    "baddbmm_op",
    "batch_matmul_op",
    "batch_norm_with_stats_op",
    "batch_normalization_gradient_of_bias_op",
    "batch_normalization_gradient_of_data_op",
    "batch_normalization_gradient_of_scale_op",
    "batch_normalization_gradient_op",
    "batch_normalization_op",
    "binarycrossentropy_op",
    "binarycrossentropywithlogits_op",
    "bool_op",
    "broadcast_shape_op",
    "broadcastto_op",
    "cast_op",
    "clamp_op",
    "compile_report",
    "concat_op",
    "concatenate_op",
    "const_pow_op",
    "context",
    "conv2d_add_bias_op",
    "conv2d_broadcastto_op",
    "conv2d_op",
    "conv2d_reducesum_op",
    "conv_op",
    "conv_transpose_op",
    "cos_op",
    "cpu",
    "cross_entropy_op",
    "crossentropy_op",
    "crossentropy_sparse_op",
    "dataloader_op",
    "div_const_op",
    "div_handle_zero_op",
    "div_op",
    "dropout_op",
    "elu_op",
    "embedding_lookup_op",
    "empty",
    "exp_op",
    "floor_op",
    "from_torch",
    "full_like_op",
    "full_op",
    "gather_op",
    "gelu_op",
    "get_current_context",
    "gpu",
    "gradients",
    "group_normalization_op",
    "hardsigmoid_op",
    "hardswish_op",
    "instance_normalization2d_op",
    "interpolate_op",
    "is_gpu_ctx",
    "layer_normalization_op",
    "leaky_relu_op",
    "linear_op",
    "log_op",
    "log_softmax_op",
    "mask_op",
    "masked_fill_op",
    "matmul_op",
    "max_op",
    "max_pool2d_op",
    "max_pool_op",
    "min_op",
    "minus_byconst_op",
    "minus_op",
    "mish_op",
    "mul_byconst_op",
    "mul_op",
    "name_scope",
    "nll_loss_op",
    "norm_op",
    "normal_sample_op",
    "one_hot_op",
    "oneslike_op",
    "opposite_op",
    "pad_op",
    "placeholder_op",
    "pow_op",
    "power_op",
    "prelu_op",
    "rand_op",
    "randint_sample_op",
    "reduce_mean_op",
    "reduce_min_op",
    "reduce_mul_op",
    "reduce_norm1_op",
    "reduce_norm2_op",
    "reduce_sum_op",
    "reducesumaxiszero_op",
    "relu6_op",
    "relu_op",
    "repeat_op",
    "reshape_to_op",
    "roll_op",
    "rsqrt_op",
    "sigmoid_op",
    "sign_op",
    "silu_op",
    "sin_op",
    "slice_op",
    "softmax_op",
    "softmaxcrossentropy_op",
    "softmaxcrossentropy_sparse_op",
    "softplus_op",
    "split_op",
    "sqrt_op",
    "stop_gradient_op",
    "sum_op",
    "tanh_op",
    "tile_op",
    "transpose_op",
    "uniform_sample_op",
    "where_const_op",
    "where_op",
    "zeroslike_op",
]

_SUBMODULES = {
    *("checkpoint", "data", "debug", "dist", "extend", "init", "layers", "lr", "onnx", "optim"),
    *("random", "testing", "cpu_links", "gpu_links"),
}


def __getattr__(name: str) -> ModuleType:
    """Submodules load on first use, so that `import hetu_bn` needs none of their libraries."""
    if name not in _SUBMODULES:
        raise _missing_attribute(__name__, name)
    return importlib.import_module(name if name.endswith("_links") else f"hetu_bn.{name}")
