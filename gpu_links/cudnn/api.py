"""The part of cuDNN's headers that we use. A test holds all of it against them."""

import ctypes
from ctypes import c_char_p, c_double, c_float, c_int, c_size_t, c_void_p
from enum import IntEnum
from typing import Any


class Constant(IntEnum):
    """Each is CUDNN_<name> in the headers."""

    STATUS_SUCCESS = 0
    STATUS_BAD_PARAM = 2000
    STATUS_NOT_SUPPORTED = 3000
    STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004
    DATA_FLOAT = 0
    DATA_DOUBLE = 1
    DATA_HALF = 2
    DATA_BFLOAT16 = 9
    TENSOR_NCHW = 0
    TENSOR_NHWC = 1
    DEFAULT_MATH = 0
    TENSOR_OP_MATH = 1
    TENSOR_OP_MATH_ALLOW_CONVERSION = 2
    FMA_MATH = 3
    CROSS_CORRELATION = 1
    BATCHNORM_SPATIAL = 1
    POOLING_AVERAGE_COUNT_INCLUDE_PADDING = 1
    POOLING_AVERAGE_COUNT_EXCLUDE_PADDING = 2
    POOLING_MAX_DETERMINISTIC = 3
    PROPAGATE_NAN = 1


class AlgoPerf(ctypes.Structure):
    """cudnnConvolution{Fwd,BwdData,BwdFilter}AlgoPerf_t."""

    _fields_ = (
        ("algo", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("mathType", c_int),
        ("reserved", c_int * 3),
    )


# By function, without its "cudnn": the parameters' names. They are pointers, unless marked.
_PARAMETERS = {
    "GetVersion": "",
    "GetErrorString": "status:int",
    "GetLastErrorString": "message max_size:size",
    "Create": "handle",
    "Destroy": "handle",
    "SetStream": "handle streamId",
    "CreateTensorDescriptor": "tensorDesc",
    "DestroyTensorDescriptor": "tensorDesc",
    "SetTensorNdDescriptor": "tensorDesc dataType:int nbDims:int dimA strideA",
    "CreateFilterDescriptor": "filterDesc",
    "DestroyFilterDescriptor": "filterDesc",
    "SetFilterNdDescriptor": "filterDesc dataType:int format:int nbDims:int filterDimA",
    "CreateConvolutionDescriptor": "convDesc",
    "DestroyConvolutionDescriptor": "convDesc",
    "SetConvolutionNdDescriptor": """convDesc arrayLength:int padA filterStrideA dilationA
        mode:int computeType:int""",
    "SetConvolutionGroupCount": "convDesc groupCount:int",
    "SetConvolutionMathType": "convDesc mathType:int",
    "FindConvolutionForwardAlgorithm": """handle xDesc wDesc convDesc yDesc
        requestedAlgoCount:int returnedAlgoCount perfResults""",
    "FindConvolutionBackwardDataAlgorithm": """handle wDesc dyDesc convDesc dxDesc
        requestedAlgoCount:int returnedAlgoCount perfResults""",
    "FindConvolutionBackwardFilterAlgorithm": """handle xDesc dyDesc convDesc dwDesc
        requestedAlgoCount:int returnedAlgoCount perfResults""",
    "GetConvolutionForwardWorkspaceSize": "handle xDesc wDesc convDesc yDesc algo:int sizeInBytes",
    "GetConvolutionBackwardDataWorkspaceSize": """handle wDesc dyDesc convDesc dxDesc
        algo:int sizeInBytes""",
    "GetConvolutionBackwardFilterWorkspaceSize": """handle xDesc dyDesc convDesc gradDesc
        algo:int sizeInBytes""",
    "ConvolutionForward": """handle alpha xDesc x wDesc w convDesc
        algo:int workSpace workSpaceSizeInBytes:size beta yDesc y""",
    "ConvolutionBackwardData": """handle alpha wDesc w dyDesc dy convDesc
        algo:int workSpace workSpaceSizeInBytes:size beta dxDesc dx""",
    "ConvolutionBackwardFilter": """handle alpha xDesc x dyDesc dy convDesc
        algo:int workSpace workSpaceSizeInBytes:size beta dwDesc dw""",
    "CreatePoolingDescriptor": "poolingDesc",
    "DestroyPoolingDescriptor": "poolingDesc",
    "SetPoolingNdDescriptor": """poolingDesc mode:int maxpoolingNanOpt:int nbDims:int
        windowDimA paddingA strideA""",
    "PoolingForward": "handle poolingDesc alpha xDesc x beta yDesc y",
    "PoolingBackward": "handle poolingDesc alpha yDesc y dyDesc dy xDesc x beta dxDesc dx",
    "BatchNormalizationForwardTraining": """handle mode:int alpha beta xDesc x yDesc y
        bnScaleBiasMeanVarDesc bnScale bnBias exponentialAverageFactor:double resultRunningMean
        resultRunningVariance epsilon:double resultSaveMean resultSaveInvVariance""",
    "BatchNormalizationForwardInference": """handle mode:int alpha beta xDesc x yDesc y
        bnScaleBiasMeanVarDesc bnScale bnBias estimatedMean estimatedVariance epsilon:double""",
    "BatchNormalizationBackward": """handle mode:int alphaDataDiff betaDataDiff alphaParamDiff
        betaParamDiff xDesc x dyDesc dy dxDesc dx dBnScaleBiasDesc bnScale dBnScaleResult
        dBnBiasResult epsilon:double savedMean savedInvVariance""",
}
_TYPES = {"": c_void_p, "int": c_int, "size": c_size_t, "double": c_double}
_RESULTS = {"GetVersion": c_size_t, "GetErrorString": c_char_p, "GetLastErrorString": None}

PARAMETERS: dict[str, dict[str, Any]] = {
    function: {name: _TYPES[kind] for name, _, kind in (p.partition(":") for p in text.split())}
    for function, text in _PARAMETERS.items()
}
RESULTS: dict[str, Any] = {function: _RESULTS.get(function, c_int) for function in PARAMETERS}
