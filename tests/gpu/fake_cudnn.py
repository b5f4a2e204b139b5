"""A stand-in for libcudnn, written from cuDNN's contract. Calls reach it through ctypes.

It computes in float32 unless the data are float64, and rounds to TF32 wherever cuDNN may.
"""

import ctypes
import itertools
import math
import traceback
from types import SimpleNamespace

import fake_cupy
import ml_dtypes
import numpy as np
from fake_cublas import as_tf32
from numpy.lib.stride_tricks import sliding_window_view

from gpu_links.cudnn.api import PARAMETERS, RESULTS, AlgoPerf, Constant

DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 9: ml_dtypes.bfloat16}
WORKSPACE = 4096
GOOD_ALGORITHM = 1
# Fastest first: one that failed, one that rounds to float16, one that is too large, then two
# good ones. (algo, status, mathType)
FOUND = [(4, 3000, 0), (5, 0, 2), (6, 0, 0), (7, 0, 1), (GOOD_ALGORITHM, 0, 0)]
_numbers = itertools.count(16, 16)


def _scalar(address, dtype):
    return (ctypes.c_double if dtype == np.float64 else ctypes.c_float).from_address(address).value


def _windows(image, size, padding, stride, gap=None, fill=0):
    """The padded image, and its windows as (n, c, *position, *place in the window)."""
    gap = gap or [1] * len(size)
    padded = np.pad(image, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    reach = [(k - 1) * g + 1 for k, g in zip(size, gap, strict=True)]
    view = sliding_window_view(padded, reach, range(2, image.ndim), writeable=True)
    return padded, view[..., *(slice(None, None, step) for step in (*stride, *gap))]


def _scatter(parts, shape, size, padding, stride, gap=None):
    padded, windows = _windows(np.zeros(shape, parts.dtype), size, padding, stride, gap)
    for place in np.ndindex(*size):
        windows[..., *place] += parts[..., *place]
    return padded[..., *(slice(p, p + n) for p, n in zip(padding, shape[2:], strict=True))]


def _einsum(formula, rank, *operands):
    """In the formula, P stands for the position's axes and T for the window's."""
    formula = formula.replace("P", "xyz"[: rank - 2]).replace("T", "rst"[: rank - 2])
    return np.einsum(formula, *operands, optimize=True)


def _sums(image):
    """For each channel, in the image's own type and as a tree, the way a block of threads adds."""
    terms = np.moveaxis(image, 1, 0).reshape(image.shape[1], -1)
    while terms.shape[1] > 1:
        terms = np.pad(terms, [(0, 0), (0, terms.shape[1] % 2)])
        terms = terms[:, ::2] + terms[:, 1::2]
    return terms.reshape(1, -1, 1, 1)


def _packed_strides(shape, layout):
    rank = len(shape)
    order = list(range(rank)) if layout == Constant.TENSOR_NCHW else [0, *range(2, rank), 1]
    return [math.prod(shape[i] for i in order[order.index(axis) + 1 :]) for axis in range(rank)]


def _settings(given):
    """A Set call's arguments, with copies of its arrays. A tensor's strides tell its formats."""
    found = dict(vars(given))
    count = found.get("nbDims") or found.get("arrayLength")
    for key in (key for key in found if key.endswith("A")):
        found[key] = list((ctypes.c_int * count).from_address(found[key]))
    if "filterDimA" in found:
        found.update(dimA=found["filterDimA"], formats={found["format"]})
    elif "dimA" in found:
        layouts = Constant.TENSOR_NCHW, Constant.TENSOR_NHWC
        shape, strides = found["dimA"], found["strideA"]
        found["formats"] = {f for f in layouts if _packed_strides(shape, f) == strides}
    return found


class Library:
    def __init__(self, computes=True):
        self.computes, self.rounds_to_tf32 = computes, True
        self.objects = {}
        self.calls = []  # (function, arguments) of each call that takes a handle
        self.statuses = {}  # by function, a failure to return
        self.found = FOUND
        self.error = b""
        for name, parameters in PARAMETERS.items():
            prototype = ctypes.CFUNCTYPE(RESULTS[name], *parameters.values())
            if name != "GetErrorString":
                setattr(self, f"cudnn{name}", prototype(self._entry(name)))
        self.cudnnGetErrorString = lambda status: b"status %d" % status

    def _entry(self, name):
        def enter(*values):
            given = SimpleNamespace(**dict(zip(PARAMETERS[name], values, strict=True)))
            try:
                return self.statuses.get(name) or self._run(name, given) or 0
            except Exception:
                self.error = traceback.format_exc()[-1000:].encode()
                return 5000

        return enter

    def _run(self, name, given):
        first, *_ = vars(given).values()
        if name == "GetLastErrorString":
            ctypes.memmove(first, self.error, len(self.error))
        elif name.startswith("Create"):
            number = ctypes.c_void_p.from_address(first).value = next(_numbers)
            self.objects[number] = SimpleNamespace(device=fake_cupy.state.current)
        elif name.startswith("Destroy"):
            del self.objects[first]
        elif name.startswith("Set"):
            vars(self.objects[first]).update(_settings(given))
        else:
            handle, state = self.objects[first], fake_cupy.state
            assert handle.device == state.current
            assert (handle.streamId or 0) == state.streams[-1].ptr
            for key, value in vars(given).items():
                if key.endswith("Desc"):
                    setattr(given, key, self.objects[value])
            self.calls.append((name, given))
            kind = "search" if "Find" in name else "size" if "Workspace" in name else name
            if self.computes or kind != name:
                return getattr(self, f"_{kind}")(given)

    def _array(self, desc, address):
        assert address and address % 16 == 0
        shape = desc.dimA
        assert len(shape) in (4, 5) and desc.formats
        dtype = np.dtype(DTYPES[desc.dataType])
        assert dtype != ml_dtypes.bfloat16 or int(fake_cupy.state.compute_capability) >= 80
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        flat = np.frombuffer(memory, dtype)
        if Constant.TENSOR_NCHW in desc.formats:
            return flat.reshape(shape)
        return np.moveaxis(flat.reshape(shape[0], *shape[2:], shape[1]), -1, 1)

    def _read(self, desc, *addresses):
        wide = np.float64 if desc.dataType == Constant.DATA_DOUBLE else np.float32
        return [self._array(desc, address).astype(wide) for address in addresses]

    def _factors(self, a, *names):
        """A convolution's operands, as its multipliers see them."""
        descs = [getattr(a, f"{name}Desc") for name in names]
        arrays = [self._read(d, getattr(a, name))[0] for d, name in zip(descs, names, strict=True)]
        may_round = descs[0].dataType == Constant.DATA_FLOAT and self.rounds_to_tf32
        rounds = may_round and a.convDesc.mathType != Constant.FMA_MATH
        return map(as_tf32, arrays) if rounds else arrays

    def _write(self, desc, address, value, alpha, beta):
        out = self._array(desc, address)
        assert (_scalar(alpha, out.dtype), _scalar(beta, out.dtype)) == (1, 0)
        assert out.shape == value.shape
        out[...] = value

    def _search(self, a):
        fake_cupy.state.wait()
        results = (AlgoPerf * a.requestedAlgoCount).from_address(a.perfResults)
        for result, found in zip(results, self.found, strict=False):
            result.algo, result.status, result.mathType = found
        ctypes.c_int.from_address(a.returnedAlgoCount).value = len(self.found)

    def _size(self, a):
        ctypes.c_size_t.from_address(a.sizeInBytes).value = 2**40 if a.algo == 6 else WORKSPACE

    def _convolution(self, a, *descs):
        """Size, padding, stride and dilation, and a function that splits channels into groups."""
        conv, weight = a.convDesc, descs[1]
        assert len({desc.dataType for desc in descs}) == 1
        assert set.intersection(*(desc.formats for desc in descs))
        assert {len(desc.dimA) for desc in descs} == {conv.arrayLength + 2}
        assert conv.mode == Constant.CROSS_CORRELATION
        assert conv.computeType == (weight.dataType == Constant.DATA_DOUBLE)
        assert a.workSpaceSizeInBytes >= WORKSPACE and a.workSpace % 16 == 0
        ctypes.memset(a.workSpace, 0xFF, WORKSPACE)
        window = conv.padA, conv.filterStrideA, conv.dilationA

        def grouped(array, axis):
            shape = array.shape
            return array.reshape(*shape[:axis], conv.groupCount, -1, *shape[axis + 1 :])

        return (weight.dimA[2:], *window), grouped

    def _ConvolutionForward(self, a):
        window, grouped = self._convolution(a, a.xDesc, a.wDesc, a.yDesc)
        x, w = self._factors(a, "x", "w")
        operands = grouped(_windows(x, *window)[1], 1), grouped(w, 0)
        y = _einsum("ngcPT,gkcT->ngkP", w.ndim, *operands)
        self._write(a.yDesc, a.y, y.reshape(len(y), -1, *y.shape[3:]), a.alpha, a.beta)

    def _ConvolutionBackwardData(self, a):
        window, grouped = self._convolution(a, a.dxDesc, a.wDesc, a.dyDesc)
        dy, w = self._factors(a, "dy", "w")
        parts = _einsum("ngkP,gkcT->ngcPT", w.ndim, grouped(dy, 1), grouped(w, 0))
        shape = self._array(a.dxDesc, a.dx).shape
        dx = _scatter(parts.reshape(*shape[:2], *parts.shape[3:]), shape, *window)
        self._write(a.dxDesc, a.dx, dx, a.alpha, a.beta)

    def _ConvolutionBackwardFilter(self, a):
        window, grouped = self._convolution(a, a.xDesc, a.dwDesc, a.dyDesc)
        x, dy = self._factors(a, "x", "dy")
        operands = grouped(_windows(x, *window)[1], 1), grouped(dy, 1)
        dw = _einsum("ngcPT,ngkP->gkcT", x.ndim, *operands)
        self._write(a.dwDesc, a.dw, dw.reshape(-1, *dw.shape[2:]), a.alpha, a.beta)

    def _pooling(self, a):
        """The window's settings, each window's elements on one axis, and a mean's divisors."""
        p = a.poolingDesc
        assert a.xDesc.formats & a.yDesc.formats and p.mode in (1, 2, 3)
        assert all(pad < size for pad, size in zip(p.paddingA, p.windowDimA, strict=True))
        assert a.xDesc.dimA[0] <= 65535
        window = p.windowDimA, p.paddingA, p.strideA

        def windows(image, fill):
            found = _windows(image, *window, fill=fill)[1]
            return found.reshape(*found.shape[: image.ndim], -1)

        (x,) = self._read(a.xDesc, a.x)
        if p.mode == Constant.POOLING_MAX_DETERMINISTIC:
            return window, windows(x, -np.inf), None
        counted = p.mode == Constant.POOLING_AVERAGE_COUNT_INCLUDE_PADDING
        return window, windows(x, 0), windows(np.ones_like(x), counted).sum(-1)

    def _PoolingForward(self, a):
        _, windows, divisors = self._pooling(a)
        y = windows.max(-1) if divisors is None else windows.sum(-1) / divisors
        self._write(a.yDesc, a.y, y, a.alpha, a.beta)

    def _PoolingBackward(self, a):
        window, windows, divisors = self._pooling(a)
        (y,), (dy,) = self._read(a.yDesc, a.y), self._read(a.dyDesc, a.dy)
        if divisors is None:
            hits = windows == y[..., None]
            parts = np.where(hits & (hits.cumsum(-1) == 1), dy[..., None], 0)
        else:
            parts = np.broadcast_to((dy / divisors)[..., None], windows.shape)
        dx = _scatter(parts.reshape(*dy.shape, *window[0]), a.xDesc.dimA, *window)
        self._write(a.dxDesc, a.dx, dx, a.alpha, a.beta)

    def _normalized(self, a, vector):
        assert a.mode == Constant.BATCHNORM_SPATIAL and a.xDesc.dimA[0] <= 65535
        assert vector.dataType == (a.xDesc.dataType == Constant.DATA_DOUBLE)
        (x,) = self._read(a.xDesc, a.x)
        assert self._array(vector, a.bnScale).shape == (1, x.shape[1], 1, 1)
        return x, x.size // x.shape[1], *self._read(vector, a.bnScale)

    def _BatchNormalizationForwardTraining(self, a):
        vector, factor = a.bnScaleBiasMeanVarDesc, a.exponentialAverageFactor
        x, n, scale = self._normalized(a, vector)
        assert a.x != a.y and n > 1
        mean = _sums(x) / n
        var = _sums((x - mean) ** 2) / n
        inverse = 1 / np.sqrt(var + a.epsilon)
        y = (x - mean) * inverse * scale + self._read(vector, a.bnBias)[0]
        self._write(a.yDesc, a.y, y, a.alpha, a.beta)
        blends = (a.resultRunningMean, mean), (a.resultRunningVariance, var * n / (n - 1))
        for address, batch in blends:
            running = self._array(vector, address)
            running[...] = running * (1 - factor) + batch * factor
        self._array(vector, a.resultSaveMean)[...] = mean
        self._array(vector, a.resultSaveInvVariance)[...] = inverse

    def _BatchNormalizationForwardInference(self, a):
        vector = a.bnScaleBiasMeanVarDesc
        x, _, scale = self._normalized(a, vector)
        bias, mean, var = self._read(vector, a.bnBias, a.estimatedMean, a.estimatedVariance)
        y = (x - mean) / np.sqrt(var + a.epsilon) * scale + bias
        self._write(a.yDesc, a.y, y, a.alpha, a.beta)

    def _BatchNormalizationBackward(self, a):
        vector = a.dBnScaleBiasDesc
        x, n, scale = self._normalized(a, vector)
        (dy,) = self._read(a.dyDesc, a.dy)
        mean, inverse = self._read(vector, a.savedMean, a.savedInvVariance)
        xhat = (x - mean) * inverse
        dbias, dscale = _sums(dy), _sums(dy * xhat)
        dx = scale * inverse * (dy - (dbias + xhat * dscale) / n)
        self._write(a.dxDesc, a.dx, dx, a.alphaDataDiff, a.betaDataDiff)
        for address, value in [(a.dBnScaleResult, dscale), (a.dBnBiasResult, dbias)]:
            self._write(vector, address, value, a.alphaParamDiff, a.betaParamDiff)
