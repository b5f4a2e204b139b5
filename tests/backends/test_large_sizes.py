"""What a step costs to plan and to hold grows no faster than its job."""

import tracemalloc
from cProfile import Profile

import numpy as np
import pytest
from support import run, slots

import hetu_bn as ht
from cpu_links.jit import compiler, launch
from cpu_links.jit.convolution.direct import patches
from hetu_bn.kernels.convolution import Axis


@pytest.mark.parametrize(("shape", "axis"), [((4, 3, 256, 256), None), ((1_000_003, 1), 0)])
def test_argmax_keeps_no_table_as_long_as_its_axis(shape, axis):
    x = ht.placeholder_op("x")
    executor = ht.Executor([x.argmax(axis)])
    tracemalloc.start()
    plan = executor.plan(feed_shapes={x: shape})
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert plan.steps[-1].backend == "numba" and held < np.prod(shape)


@pytest.mark.parametrize("shape", [(2, 8209, 3), (3, 2, 12_301), (20_011, 1, 2)])
def test_argmax_over_an_axis_that_is_cut_into_blocks(shape):
    axis, rng = int(np.argmax(shape)), np.random.default_rng(0)
    for place in [0, 4095, 4104, shape[axis] - 2, shape[axis] - 1]:
        values = rng.random(shape, np.float32)
        values.swapaxes(0, axis)[place:] = 2
        (x,), feeds = slots(values)
        (found,), executor = run([x.argmax(axis)], feeds, num_threads=2)
        assert [step.backend for step in executor.plan().steps] == ["numba"]
        assert (found == place).all()


def test_cutting_a_long_filter_into_patches_takes_a_few_calls_for_each_tap():
    axis, profile = Axis(size=3000, kernel=1001, stride=1, dilation=1, low=500, high=500), Profile()
    segments = profile.runcall(list, patches._segments(axis, transposed=False))
    products = sum(outputs.stop - outputs.start for _, outputs, _ in axis.taps())
    assert sum(pixels.size * taps.size for pixels, taps in segments) == products
    assert sum(entry.callcount for entry in profile.getstats()) < 50 * axis.kernel


def test_a_sample_of_two_gibibytes_is_not_copied_element_by_element():
    x = ht.placeholder_op("x", shape=(1, 16, 5800, 5800))
    plan = ht.Executor([ht.conv_op(x, ht.init.ones((16, 16, 1, 1)))]).plan()
    assert {step.backend for step in plan.steps if step.op_type == "ReorderOp"} == {"numba"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_long_chain_writes_each_function_out_once(dtype, monkeypatch):
    sources, compile_function = [], compiler.compile_function
    monkeypatch.setattr(launch, "_functions", {})
    monkeypatch.setattr(
        compiler,
        "compile_function",
        lambda key, write: sources.append(write()) or compile_function(key, write),
    )
    (x,), feeds = slots(np.array([*np.linspace(-3, 3, 35), np.nan, np.inf], dtype))
    y = x
    for _ in range(10):
        y = ht.gelu_op(ht.tanh_op(y) * 2)
    (want,), _ = run([y], feeds, backends=["numpy"])
    (got,), executor = run([y], feeds)
    assert {step.backend for step in executor.plan().steps} == {"numba"}
    np.testing.assert_allclose(got, want, rtol=100 * np.finfo(dtype).eps)
    (source,) = sources
    assert source.count("define internal") == 2 * 3  # for each width of vector
