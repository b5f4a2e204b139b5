"""What a step costs to plan and to hold grows no faster than its job."""

import tracemalloc

import numpy as np
import pytest
from support import run, slots

import hetu_bn as ht
from cpu_links.jit.convolution import patches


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


def test_cutting_a_long_filter_into_patches_looks_at_each_tap_a_few_times():
    looks = []

    class Tap(tuple):
        def __iter__(self):
            looks.append(1)
            return super().__iter__()

    count, size = 1001, 3000
    spans = [(max(500 - tap, 0), min(size + 500 - tap, size)) for tap in range(count)]
    taps = [
        Tap((t, range(a + t - 500, b + t - 500), range(a, b))) for t, (a, b) in enumerate(spans)
    ]
    segments = list(patches._segments(patches.Axis(size, size, count, tuple(taps))))
    assert sum(pixels.size * met.size for pixels, met in segments) == sum(b - a for a, b in spans)
    assert len(looks) < 5 * count


def test_a_sample_of_two_gibibytes_is_not_copied_element_by_element():
    x = ht.placeholder_op("x", shape=(1, 16, 5800, 5800))
    plan = ht.Executor([ht.conv_op(x, ht.init.ones((16, 16, 1, 1)))]).plan()
    assert {step.backend for step in plan.steps if step.op_type == "ReorderOp"} == {"numba"}
