"""Batch norm, with our conventions outside and cuDNN's inside.

Ours: `stats` is float64 rows of mean, biased variance and count, and a vector may be absent or of
any float type. cuDNN's: one type for all vectors, an unbiased running variance, and a saved
1/sqrt(variance + eps). No output may be the memory of an input.
"""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpu_links.cuda import Call
from gpu_links.cudnn import library
from gpu_links.cudnn.api import Constant
from gpu_links.cudnn.library import Unsupported
from hetu_bn.kernels.native import chain

_MOST_SAMPLES = 65535  # the lower of the limits in training and in inference
_VECTORS = 6


def _assign(target: Any, value: Any) -> Call:
    return functools.partial(operator.setitem, target, Ellipsis, value)


class BatchNorm:
    """For a dense tensor of `samples` by `channels` by `positions`, or with channels last."""

    def __init__(
        self, samples: int, channels: int, positions: int, element: str, channels_last: bool
    ) -> None:
        self.channels, self.count = channels, samples * positions
        if samples > _MOST_SAMPLES:
            raise Unsupported(f"the batch is larger than {_MOST_SAMPLES}")
        if self.count < 2:
            raise Unsupported("there are fewer than two values for each channel")
        self._dtype = np.dtype(np.float64 if element == "float64" else np.float32)
        self._data = library.tensor((samples, channels, positions, 1), element, channels_last)
        self._vector = library.tensor((1, channels, 1, 1), self._dtype.name, False)
        self._one, self._zero = library.factors(element)
        self._pitch = -(-channels // 16) * 16  # keeps each vector aligned
        self.scratch_bytes = _VECTORS * self._pitch * self._dtype.itemsize

    def _vectors(self, scratch: Any) -> list[Any]:
        rows = scratch[: self.scratch_bytes].view(self._dtype).reshape(_VECTORS, self._pitch)
        return [rows[i, : self.channels] for i in range(_VECTORS)]

    def _forward(
        self, function: str, arrays: Mapping[str, Any], scratch: Any, eps: float, **others: Any
    ) -> list[Call]:
        scale, bias, *_ = self._vectors(scratch)
        normalize = library.bind(
            function,
            mode=Constant.BATCHNORM_SPATIAL,
            alpha=self._one,
            beta=self._zero,
            xDesc=self._data,
            x=arrays["x"],
            yDesc=self._data,
            y=arrays["y"],
            bnScaleBiasMeanVarDesc=self._vector,
            bnScale=scale,
            bnBias=bias,
            epsilon=eps,
            **others,
        )
        return [_fill(scale, arrays, "scale", 1), _fill(bias, arrays, "bias", 0), normalize]

    def training(self, arrays: Mapping[str, Any], scratch: Any, eps: float) -> Call:
        """From x, scale and bias to y and stats."""
        _, _, running_mean, running_var, mean, inverse = self._vectors(scratch)
        # With a factor of 1 the running variance is the batch's. Taking eps back out of the saved
        # inverse instead would lose a variance that is small beside it.
        calls = self._forward(
            "BatchNormalizationForwardTraining",
            arrays,
            scratch,
            eps,
            exponentialAverageFactor=1.0,
            resultRunningMean=running_mean,
            resultRunningVariance=running_var,
            resultSaveMean=mean,
            resultSaveInvVariance=inverse,
        )
        cleared = [_assign(running_mean, 0), _assign(running_var, 0)]  # 0 * NaN is NaN
        unbiased_to_biased = (self.count - 1) / self.count
        saved = _save(arrays.get("stats"), mean, running_var, unbiased_to_biased, self.count)
        return chain([*cleared, *calls, *saved])

    def inference(self, arrays: Mapping[str, Any], scratch: Any, eps: float) -> Call:
        """From x, scale, bias, mean and var to y and stats."""
        _, _, mean, var, *_ = self._vectors(scratch)
        estimates = {"estimatedMean": mean, "estimatedVariance": var}
        calls = self._forward(
            "BatchNormalizationForwardInference", arrays, scratch, eps, **estimates
        )
        given = [arrays[name].reshape(-1) for name in ("mean", "var")]
        saved = _save(arrays.get("stats"), given[0], given[1], 1.0, 0)
        return chain([_assign(mean, given[0]), _assign(var, given[1]), *calls, *saved])

    def backward(self, arrays: Mapping[str, Any], scratch: Any, eps: float) -> Call:
        """From x, dy, scale and the batch's own stats to dx, dscale and dbias."""
        scale, mean, inverse, dscale, dbias, _ = self._vectors(scratch)
        stats = arrays["stats"]

        def invert() -> None:
            inverse[...] = 1 / np.sqrt(stats[1] + eps)

        differentiate = library.bind(
            "BatchNormalizationBackward",
            mode=Constant.BATCHNORM_SPATIAL,
            **dict.fromkeys(("alphaDataDiff", "alphaParamDiff"), self._one),
            **dict.fromkeys(("betaDataDiff", "betaParamDiff"), self._zero),
            **dict.fromkeys(("xDesc", "dyDesc", "dxDesc"), self._data),
            **{name: arrays[name] for name in ("x", "dy", "dx")},
            dBnScaleBiasDesc=self._vector,
            bnScale=scale,
            dBnScaleResult=dscale,
            dBnBiasResult=dbias,
            epsilon=eps,
            savedMean=mean,
            savedInvVariance=inverse,
        )
        calls = [_fill(scale, arrays, "scale", 1), _assign(mean, stats[0]), invert, differentiate]
        results = (arrays.get("dscale"), dscale), (arrays.get("dbias"), dbias)
        return chain(calls + [_assign(out, found) for out, found in results if out is not None])


def _fill(vector: Any, arrays: Mapping[str, Any], name: str, default: float) -> Call:
    given = arrays.get(name)
    return _assign(vector, default if given is None else given.reshape(-1))


def _save(stats: Any, mean: Any, var: Any, correction: float, count: int) -> list[Call]:
    if stats is None:
        return []
    correct = functools.partial(np.multiply, var, np.float64(correction), out=stats[1])
    return [_assign(stats[0], mean), correct, _assign(stats[2], count)]
