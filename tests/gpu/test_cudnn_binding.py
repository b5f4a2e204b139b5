"""The binding against cuDNN's own headers and library, neither of which needs a GPU."""

import ctypes
import functools
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpu_links.cudnn import library
from gpu_links.cudnn.api import PARAMETERS, RESULTS, AlgoPerf, Constant
from gpu_links.cudnn.convolution import Request
from gpu_links.cudnn.pooling import MAX, Pooling
from hetu_bn.kernels.convolution import Axis, Convolution

INCLUDE = Path(next(library._locations())).parent.parent / "include"
pytestmark = pytest.mark.skipif(
    not (INCLUDE / "cudnn.h").exists(), reason="needs the wheel nvidia-cudnn-cu13 or -cu12"
)


@functools.cache
def headers():
    text = "".join((INCLUDE / f"cudnn_{part}.h").read_text() for part in ("graph", "ops", "cnn"))
    return re.sub(r"/\*.*?\*/|//[^\n]*|CUDNN_DEPRECATED\w*|\bconst\b", "", text, flags=re.DOTALL)


def as_ctype(declared):
    name = declared.strip()
    if "*" in name or re.search(rf"typedef struct \w+ \*{name}\b", headers()):
        return ctypes.c_void_p
    if re.search(rf"typedef enum \{{[^}}]*\}} {name}\b", headers()):
        return ctypes.c_int
    simple = {"int": ctypes.c_int, "float": ctypes.c_float, "double": ctypes.c_double}
    others = {"size_t": ctypes.c_size_t, "cudaStream_t": ctypes.c_void_p, "void": None}
    return {**simple, **others}[name]


def declarations(texts):
    texts = (
        re.sub(r"(\w+)\[\]", r"*\1", text) for text in texts
    )  # as parameters, both are pointers
    found = (re.fullmatch(r"\s*(.*?)(\w+)(?:\[(\d+)\])?\s*", text, re.DOTALL) for text in texts)
    return [(m[2], as_ctype(m[1]) * int(m[3]) if m[3] else as_ctype(m[1])) for m in found]


@pytest.mark.parametrize("name", PARAMETERS)
def test_signature(name):
    ((result, listed),) = re.findall(rf"([\w *]+)CUDNNWINAPI\s+cudnn{name}\(([^)]*)\)", headers())
    declared = [] if listed == "void" else declarations(listed.split(","))
    assert list(PARAMETERS[name].items()) == declared
    assert RESULTS[name] is (ctypes.c_char_p if "char" in result else as_ctype(result))
    assert getattr(library.load(), f"cudnn{name}").argtypes == tuple(kind for _, kind in declared)


def test_constants():
    for name, value in Constant.__members__.items():
        assert re.findall(rf"\bCUDNN_{name}\s*=\s*(\d+)", headers()) == [str(int(value))], name


@pytest.mark.parametrize("kind", ["Fwd", "BwdData", "BwdFilter"])
def test_search_results(kind):
    (body,) = re.findall(rf"struct cudnnConvolution{kind}AlgoPerfStruct \{{([^}}]*)\}}", headers())
    assert list(AlgoPerf._fields_) == declarations(body.split(";")[:-1])


def ints_from(function, *descriptors, count):
    values = [ctypes.c_int() for _ in range(count)]
    assert getattr(library.load(), function)(*descriptors, *map(ctypes.byref, values)) == 0
    return [value.value for value in values]


def forward(shapes, padding, stride, dilation):
    (batch, channels, *sizes), (filters, _, *kernel), _ = shapes
    axes = tuple(map(Axis, sizes, kernel, stride, dilation, padding, padding))
    return Convolution("forward", batch, channels, filters, 2, axes)


@pytest.mark.parametrize("element", library.DATA_TYPES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_descriptors_say_what_we_mean(element, channels_last):
    shapes = (2, 6, 17, 13), (4, 3, 3, 2), (2, 4, 8, 5)
    problem = Request(forward(shapes, (1, 2), (2, 3), (2, 4)), element, channels_last)
    d = SimpleNamespace(**problem.descriptors(problem.math))
    data_type = library.DATA_TYPES[element]
    strides = [1326, 1, 78, 6] if channels_last else [1326, 221, 13, 1]
    described = ints_from("cudnnGetTensor4dDescriptor", d.xDesc, count=9)
    assert described == [data_type, *shapes[0], *strides]
    described = ints_from("cudnnGetFilter4dDescriptor", d.wDesc, count=6)
    assert described == [data_type, channels_last, *shapes[1]]
    output = ints_from(
        "cudnnGetConvolution2dForwardOutputDim", d.convDesc, d.xDesc, d.wDesc, count=4
    )
    assert tuple(output) == shapes[2]
    math = ints_from("cudnnGetConvolutionMathType", d.convDesc, count=1)
    assert (math == [Constant.FMA_MATH]) == (element == "float32")


def array_from(function, *descriptors, count):
    values = (ctypes.c_int * count)()
    assert getattr(library.load(), function)(*descriptors, count, values) == 0
    return tuple(values)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shapes", "window", "output"),
    [
        (((2, 6, 13), (4, 3, 2), (2, 4, 5)), ((2,), (3,), (4,)), (2, 4, 1, 5)),
        (
            ((2, 6, 9, 17, 13), (4, 3, 4, 3, 2), (2, 4, 6, 8, 5)),
            ((0, 1, 2), (1, 2, 3), (1, 2, 4)),
            (2, 4, 6, 8, 5),
        ),
    ],
)
def test_convolution_descriptors_of_other_ranks(shapes, window, output, channels_last):
    problem = Request(forward(shapes, *window), "float16", channels_last)
    d = problem.descriptors(problem.math)
    descriptors = d["convDesc"], d["xDesc"], d["wDesc"]
    found = array_from("cudnnGetConvolutionNdForwardOutputDim", *descriptors, count=len(output))
    assert found == output


@pytest.mark.parametrize("element", library.DATA_TYPES)
@pytest.mark.parametrize(
    ("shapes", "window", "output"),
    [
        (((2, 3, 9), (2, 3, 4)), ((4,), (2,), (3,)), (2, 3, 1, 4)),
        (((2, 3, 11, 9), (2, 3, 6, 4)), ((3, 4), (1, 2), (2, 3)), (2, 3, 6, 4)),
        (((2, 3, 6, 11, 9), (2, 3, 5, 6, 4)), ((2, 3, 4), (0, 1, 2), (1, 2, 3)), (2, 3, 5, 6, 4)),
    ],
)
def test_pooling_descriptor(shapes, window, output, element):
    rows = zip(shapes[0][2:], *window, strict=True)
    axes = [Axis(size, kernel, stride, 1, pad, pad) for size, kernel, pad, stride in rows]
    pooling = Pooling(MAX, *shapes[0][:2], axes, element, False)
    descriptors = pooling._shared["poolingDesc"], pooling._pieces[0]["x"][0]
    found = array_from("cudnnGetPoolingNdForwardOutputDim", *descriptors, count=len(output))
    assert found == output


def test_refusals_carry_the_librarys_words():
    with pytest.raises(library.Unsupported, match="SetTensorNdDescriptor: CUDNN_STATUS_BAD_PARAM"):
        library.tensor((-1, -1, 1, 1), "float32", False)
    for shape in [(0, 1, 1, 1), (2**16, 2**15, 1, 1), (2**32 + 1, 1, 1, 1)]:
        with pytest.raises(library.Unsupported, match="elements"):
            library.tensor(shape, "float32", False)


X, W, Y = "[2,6,17,13]", "[4,3,3,2]", "[2,4,8,5]"
IMAGE, POOLED, DATA, VECTOR = "[2,3,11,9]", "[2,3,6,4]", "[2,3,5,1]", "[1,3,1,1]"
RUN = "algo=1 workSpace=0x6000 workSpaceSizeInBytes=77 alpha=1.000000 beta=0.000000"
NORM = f"mode=1 xDesc={DATA} xData=0x1000 bnScaleData=row0 epsilon=0.125"
FORWARD = f"{NORM} alpha=1.000000 beta=0.000000 yData=0x3000 bnBiasData=row1"
# What log_cudnn_calls.py passes, under the log's names. Rows are batch norm's vectors in scratch.
LOGGED = {
    "ConvolutionForward": f"{RUN} xDesc={X} xData=0x1000 wData=0x2000 yDesc={Y} yData=0x3000",
    "ConvolutionBackwardData": f"{RUN} dxDesc={X} dxData=0x1000 wData=0x2000 dyData=0x3000",
    "ConvolutionBackwardFilter": f"{RUN} dwDesc={W} xData=0x1000 dwData=0x2000 dyData=0x3000",
    "FindConvolutionForwardAlgorithm": f"srcDesc={X} filterDesc={W} destDesc={Y}",
    "FindConvolutionBackwardDataAlgorithm": f"gradDesc={X} filterDesc={W} diffDesc={Y}",
    "FindConvolutionBackwardFilterAlgorithm": f"srcDesc={X} gradDesc={W} diffDesc={Y}",
    "GetConvolutionForwardWorkspaceSize": f"xDesc={X} wDesc={W} yDesc={Y} algo=1",
    "GetConvolutionBackwardDataWorkspaceSize": f"dxDesc={X} wDesc={W} dyDesc={Y} algo=1",
    "GetConvolutionBackwardFilterWorkspaceSize": f"xDesc={X} dwDesc={W} dyDesc={Y} algo=1",
    "PoolingForward": f"srcDesc={IMAGE} srcData=0x1000 destDesc={POOLED} destData=0x3000",
    "PoolingBackward": f"""srcDesc={POOLED} srcData=0x3000 srcDiffData=0x5000
        destDesc={IMAGE} destData=0x1000 destDiffData=0x4000 alpha=1.000000 beta=0.000000""",
    "BatchNormalizationForwardTraining": f"""{FORWARD} exponentialAverageFactor=1
        resultRunningMeanData=row2 resultRunningVarianceData=row3
        saveMean=row4 saveInvVariance=row5""",
    "BatchNormalizationForwardInference": f"{FORWARD} estimatedMean=row2 estimatedInvVariance=row3",
    "BatchNormalizationBackward": f"""{NORM} dyData=0x5000 dxData=0x4000 dBnScaleBiasDesc={VECTOR}
        alphaDataDiff=1.000000 betaDataDiff=0.000000 alphaParamDiff=1.000000 betaParamDiff=0.000000
        savedMean=row1 savedInvVariance=row2 dBnScaleData=row3 dBnBiasData=row4""",
}


def test_the_library_logs_each_argument_under_its_name():
    """With no handle a call fails, or crashes, but only after it has logged its arguments."""
    if library.load().cudnnGetVersion() // 100 != 919:
        pytest.skip("the log's format is undocumented, and known for cuDNN 9.19")
    settings = {"CUDNN_LOGLEVEL_DBG": "3", "CUDNN_LOGDEST_DBG": "stdout"}
    environment = {**os.environ, **settings, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, Path(__file__).with_name("log_cudnn_calls.py")]
    log = subprocess.check_output(command, env=environment, text=True, errors="replace")
    scratch = int(re.search(r"scratch at (\w+)", log)[1], 16)
    for row in range(6):
        log = log.replace(hex(scratch + 64 * row), f"row{row}")
    assert {n for n, given in PARAMETERS.items() if {"handle"} < set(given)} == {
        *LOGGED,
        "SetStream",
    }
    for name, expected in LOGGED.items():
        entry = re.search(rf"function cudnn{name}\(\) called:\n(.*?)i! Time", log, re.DOTALL)[1]
        # A value, an enum's number, or a descriptor's sizes.
        value = (
            r"(?:[^\n]*(?:addr|val)=(?:\w+ \()?|[^\n]*:\n(?:i! {9}[^\n]*\n)*?i! +dimA[^\n]*val=)"
        )
        found = {"=".join(pair) for pair in re.findall(rf"i! {{5}}(\w+): {value}([^;)]+)", entry)}
        assert set(expected.split()) <= found, (name, found)
