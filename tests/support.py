"""What the tests share."""

import itertools

import numpy as np
import pytest

import hetu_bn as ht
from cpu_links.onednn import library

CPU_BACKENDS = ["numba", "onednn", "numpy"]


def error(got, exact):
    """max |got - exact| / max |exact|."""
    got, exact = np.asarray(got, np.float64), np.asarray(exact, np.float64)
    assert got.shape == exact.shape
    return np.abs(got - exact).max(initial=0) / (np.abs(exact).max(initial=0) or 1)


def slots(*arrays):
    """A feed slot for each array, and the feed_dict."""
    nodes = [ht.placeholder_op(f"in{i}", dtype=array.dtype) for i, array in enumerate(arrays)]
    return nodes, dict(zip(nodes, arrays, strict=True))


def run(nodes, feeds=None, inference=None, **options):
    """The values, and the executor that computed them."""
    executor = ht.Executor(nodes, **options)
    return executor.run(
        feed_dict=feeds, convert_to_numpy_ret_vals=True, inference=inference
    ), executor


def large_numpy_steps(executor, name, size):
    """The steps of a group's latest plan that NumPy runs on this many values or more."""
    steps = [step for step in executor.plan(name).steps if step.backend == "numpy"]
    return [step for step in steps if any(v.size >= size for v in step.inputs + step.results)]


def backends_of(executor, op_type, name="default"):
    return {step.backend for step in executor.plan(name).steps if step.op_type == op_type}


def built(case, dtype):
    arrays = case.arrays(dtype)
    inputs, feeds = slots(*arrays)
    wrt = inputs if case.wrt is None else [inputs[index] for index in case.wrt]
    expected = case.expected(*(array.astype(np.float64) for array in arrays))
    return case.build(*inputs), feeds, wrt, expected


def quick_first(values, count):
    """Parameters of a test, of which all but the first few are marked slow."""
    marked = ([pytest.mark.slow] * (index >= count) for index in itertools.count())
    return [pytest.param(value, marks=marks) for value, marks in zip(values, marked, strict=False)]


def has_amx():
    """Whether oneDNN multiplies bfloat16 on AMX tiles here."""
    return library.load().dnnl_get_effective_cpu_isa() & 0xFE7 == 0xFE7
