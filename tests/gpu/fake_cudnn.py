"""A stand-in for libcudnn, written from cuDNN's contract. Calls reach it through ctypes."""

import ctypes
import itertools
import math
import traceback
from types import SimpleNamespace

import fake_cupy
import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpu_links.cudnn.api import PARAMETERS, RESULTS, AlgoPerf, Constant

DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 9: ml_dtypes.bfloat16}
WORKSPACE = 4096
GOOD_ALGORITHM = 1
# Fastest first: one that failed, one that rounds to float16, one that is too large, then two
# good ones. (algo, status, mathType)
FOUND = [(4, 3000, 0), (5, 0, 2), (6, 0, 0), (7, 0, 1), (GOOD_ALGORITHM, 0, 0)]
_numbers = itertools.count(16, 16)
_OTHERS = (0, 2, 3)


def _scalar(address, dtype):
    return (ctypes.c_double if dtype == np.float64 else ctypes.c_float).from_address(address).value


def _windows(image, size, padding, stride, gap=(1, 1), fill=0):
    """The padded image, and its windows as (n, c, row, column, i, j)."""
    padded = np.pad(image, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    reach = [(k - 1) * g + 1 for k, g in zip(size, gap, strict=True)]
    view = sliding_window_view(padded, reach, (2, 3), writeable=True)
    return padded, view[:, :, :: stride[0], :: stride[1], :: gap[0], :: gap[1]]


def _scatter(parts, shape, size, padding, stride, gap=(1, 1)):
    padded, windows = _windows(np.zeros(shape), size, padding, stride, gap)
    for i, j in np.ndindex(*size):
        windows[..., i, j] += parts[..., i, j]
    return padded[:, :, padding[0] : padding[0] + shape[2], padding[1] : padding[1] + shape[3]]


class Library:
    def __init__(self):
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
            vars(self.objects[first]).update(vars(given))
        else:
            handle, state = self.objects[first], fake_cupy.state
            assert handle.device == state.current
            assert (handle.streamId or 0) == state.streams[-1].ptr
            for key, value in vars(given).items():
                if key.endswith("Desc"):
                    setattr(given, key, self.objects[value])
            self.calls.append((name, given))
            kind = "search" if "Find" in name else "size" if "Workspace" in name else name
            return getattr(self, f"_{kind}")(given)

    def _array(self, desc, address):
        assert address and address % 16 == 0
        shape = (desc.k if hasattr(desc, "k") else desc.n, desc.c, desc.h, desc.w)
        dtype = np.dtype(DTYPES[desc.dataType])
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        flat = np.frombuffer(memory, dtype)
        if desc.format == Constant.TENSOR_NCHW:
            return flat.reshape(shape)
        return flat.reshape(shape[0], *shape[2:], shape[1]).transpose(0, 3, 1, 2)

    def _read(self, desc, *addresses):
        return [self._array(desc, address).astype(np.float64) for address in addresses]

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
        assert len({(desc.format, desc.dataType) for desc in descs}) == 1
        assert conv.mode == Constant.CROSS_CORRELATION
        assert conv.computeType == (weight.dataType == Constant.DATA_DOUBLE)
        assert a.workSpaceSizeInBytes >= WORKSPACE and a.workSpace % 16 == 0
        ctypes.memset(a.workSpace, 0xFF, WORKSPACE)
        window = (conv.pad_h, conv.pad_w), (conv.u, conv.v), (conv.dilation_h, conv.dilation_w)

        def grouped(array, axis):
            shape = array.shape
            return array.reshape(*shape[:axis], conv.groupCount, -1, *shape[axis + 1 :])

        return ((weight.h, weight.w), *window), grouped

    def _ConvolutionForward(self, a):
        window, grouped = self._convolution(a, a.xDesc, a.wDesc, a.yDesc)
        (x,), (w,) = self._read(a.xDesc, a.x), self._read(a.wDesc, a.w)
        operands = grouped(_windows(x, *window)[1], 1), grouped(w, 0)
        y = np.einsum("ngchwij,gkcij->ngkhw", *operands, optimize=True)
        self._write(a.yDesc, a.y, y.reshape(len(y), -1, *y.shape[3:]), a.alpha, a.beta)

    def _ConvolutionBackwardData(self, a):
        window, grouped = self._convolution(a, a.dxDesc, a.wDesc, a.dyDesc)
        (dy,), (w,) = self._read(a.dyDesc, a.dy), self._read(a.wDesc, a.w)
        parts = np.einsum("ngkhw,gkcij->ngchwij", grouped(dy, 1), grouped(w, 0), optimize=True)
        shape = self._array(a.dxDesc, a.dx).shape
        dx = _scatter(parts.reshape(*shape[:2], *parts.shape[3:]), shape, *window)
        self._write(a.dxDesc, a.dx, dx, a.alpha, a.beta)

    def _ConvolutionBackwardFilter(self, a):
        window, grouped = self._convolution(a, a.xDesc, a.dwDesc, a.dyDesc)
        (x,), (dy,) = self._read(a.xDesc, a.x), self._read(a.dyDesc, a.dy)
        operands = grouped(_windows(x, *window)[1], 1), grouped(dy, 1)
        dw = np.einsum("ngchwij,ngkhw->gkcij", *operands, optimize=True)
        self._write(a.dwDesc, a.dw, dw.reshape(-1, *dw.shape[2:]), a.alpha, a.beta)

    def _pooling(self, a):
        p = a.poolingDesc
        assert a.xDesc.format == a.yDesc.format and p.mode in (1, 3)
        window = (p.windowHeight, p.windowWidth), (p.verticalPadding, p.horizontalPadding)
        window += ((p.verticalStride, p.horizontalStride),)
        (x,), maximum = self._read(a.xDesc, a.x), p.mode == Constant.POOLING_MAX_DETERMINISTIC
        return window, _windows(x, *window, fill=-np.inf if maximum else 0)[1], maximum

    def _PoolingForward(self, a):
        _, windows, maximum = self._pooling(a)
        y = windows.max((4, 5)) if maximum else windows.mean((4, 5))
        self._write(a.yDesc, a.y, y, a.alpha, a.beta)

    def _PoolingBackward(self, a):
        window, windows, maximum = self._pooling(a)
        (y,), (dy,) = self._read(a.yDesc, a.y), self._read(a.dyDesc, a.dy)
        shares = np.full(windows.shape, 1 / math.prod(window[0]))
        if maximum:
            hits = (windows == y[..., None, None]).reshape(*y.shape, -1)
            shares = (hits & (hits.cumsum(-1) == 1)).reshape(windows.shape)
        dx = _scatter(shares * dy[..., None, None], self._array(a.xDesc, a.x).shape, *window)
        self._write(a.dxDesc, a.dx, dx, a.alpha, a.beta)

    def _normalized(self, a, vector):
        assert a.mode == Constant.BATCHNORM_SPATIAL and a.xDesc.n <= 65535
        assert vector.dataType == (a.xDesc.dataType == Constant.DATA_DOUBLE)
        assert a.xDesc.dataType != Constant.DATA_BFLOAT16
        (x,) = self._read(a.xDesc, a.x)
        assert self._array(vector, a.bnScale).shape == (1, x.shape[1], 1, 1)
        return x, x.size // x.shape[1], *self._read(vector, a.bnScale)

    def _BatchNormalizationForwardTraining(self, a):
        vector, factor = a.bnScaleBiasMeanVarDesc, a.exponentialAverageFactor
        x, n, scale = self._normalized(a, vector)
        assert a.x != a.y and n > 1
        mean, var = x.mean(_OTHERS, keepdims=True), x.var(_OTHERS, keepdims=True)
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
        dbias, dscale = dy.sum(_OTHERS, keepdims=True), (dy * xhat).sum(_OTHERS, keepdims=True)
        dx = scale * inverse * (dy - (dbias + xhat * dscale) / n)
        self._write(a.dxDesc, a.dx, dx, a.alphaDataDiff, a.betaDataDiff)
        for address, value in [(a.dBnScaleResult, dscale), (a.dBnBiasResult, dbias)]:
            self._write(vector, address, value, a.alphaParamDiff, a.betaParamDiff)
