"""Batch norms to differentiate."""

import itertools

import numpy as np
from support import slots

import hetu_bn as ht


def problem(shape, data_format="NCHW", dtype=np.float64, masked=False, **keywords):
    rng = np.random.default_rng(0)
    channels = shape[-1 if data_format == "NHWC" else 1]
    wide = np.float64 if dtype == np.float64 else np.float32
    vectors = rng.uniform(0.5, 2, (4, channels)).astype(wide)
    inputs, feeds = slots((rng.standard_normal(shape) * 2 - 3).astype(dtype), *vectors[:2])
    if masked:
        keywords["mask"] = ht.Variable("mask", np.arange(np.prod(shape)).reshape(shape) % 5)
    y = ht.batch_normalization_op(
        inputs[0] * 2,
        *inputs[1:],
        data_format=data_format,
        running_mean=ht.Variable("mean", -vectors[2], dtype=wide),
        running_var=ht.Variable("var", vectors[3], dtype=wide),
        **keywords,
    )
    return y, inputs, feeds


def subsets(count):
    return [s for size in (1, 2, 3) for s in itertools.combinations(range(count), size)]
