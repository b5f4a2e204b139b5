"""Winograd convolution against float64, on shapes with ragged tiles and blocks."""

import numpy as np
import pytest
from convolution_checks import assert_within_windows, three_passes
from support import error, quick_first, run, slots

import hetu_bn as ht
from cpu_links.jit.convolution.winograd import blocks


def convolutions(executor):
    return [step for step in executor.plan().steps if step.op_type.startswith("Conv2d")]


@pytest.mark.parametrize(
    ("shape", "filters", "padding", "threads"),
    [
        ((9, 16, 13, 14), 32, 1, 2),
        ((40, 48, 8, 7), 16, 1, 3),
        ((3, 16, 21, 30), 16, 0, 1),
        ((5, 32, 14, 18), 80, (2, 1), 2),
        ((1, 272, 24, 23), 96, 1, 1),
        ((9, 48, 13, 14), 12, 1, 2),
    ],
)
def test_three_passes_with_bias_residual_and_relu(shape, filters, padding, threads):
    rng = np.random.default_rng(0)
    size = np.array(shape[2:]) + 2 * np.array(padding) - 2
    shapes = shape, (filters, shape[1], 3, 3), (filters,), *[(shape[0], filters, *size)] * 2
    arrays = [rng.standard_normal(each, np.float32) for each in shapes]
    results = []
    for dtype in (np.float64, np.float32):
        (x, weight, bias, residual, dy), feeds = slots(*(array.astype(dtype) for array in arrays))
        fused = ht.relu_op(ht.conv2d_add_bias_op(x, weight, bias, padding) + residual)
        grads = ht.gradients(ht.conv2d_op(x, weight, padding), [x, weight], dy)
        values, executor = run([fused, *grads], feeds, num_threads=threads)
        results.append(values)
    assert [step.implementation[:8] for step in convolutions(executor)] == ["winograd"] * 3
    assert fused in convolutions(executor)[0].nodes
    for want, got in zip(*results, strict=True):
        assert error(got, want) < 1e-5


@pytest.mark.parametrize(
    ("shape", "filters", "kernel", "padding"),
    [((3, 16, 101), 32, 3, (1, 1)), ((5, 40, 70), 12, 5, (4, 0)), ((2, 16, 203), 32, 7, (2, 6))],
)
def test_three_passes_in_one_dimension(shape, filters, kernel, padding):
    rng, length = np.random.default_rng(0), shape[2] + sum(padding) - kernel + 1
    shapes = shape, (filters, shape[1], kernel), (shape[0], filters, length)
    arrays = [rng.standard_normal(each, np.float32) for each in shapes]
    results = []
    for dtype in (np.float64, np.float32):
        (x, weight, dy), feeds = slots(*(array.astype(dtype) for array in arrays))
        y = ht.conv_op(x, weight, padding=[padding])
        values, executor = run([y, *ht.gradients(y, [x, weight], dy)], feeds, num_threads=2)
        results.append(values)
    assert [step.implementation for step in convolutions(executor)] == ["winograd"] * 3
    for want, got in zip(*results, strict=True):
        assert error(got, want) < 2e-6
    # NaN reaches only the results that read it.
    feeds[x][0, 0, 50] = np.nan
    reached = np.isnan(executor.run(feed_dict=feeds)[0].asnumpy()).any(axis=(0, 1)).nonzero()[0]
    readers = np.arange(50 + padding[0] - kernel + 1, 51 + padding[0])
    assert set(reached) == set(readers)


@pytest.mark.parametrize(("batch", "implementation"), [(8, "direct"), (16, "winograd")])
def test_the_gradient_of_a_wide_filter_needs_more_tiles(batch, implementation):
    x, dy = (ht.placeholder_op(name, shape=(batch, 512, 8, 8)) for name in ("x", "dy"))
    weight = ht.placeholder_op("weight", shape=(512, 512, 3, 3))
    grads = ht.gradients(ht.conv2d_op(x, weight, 1), [weight], dy)
    (step,) = convolutions(ht.Executor(grads, num_threads=1))
    assert step.implementation == implementation


@pytest.mark.parametrize("options", [{"optimize": False}, {"backends": ["onednn"]}])
def test_direct_convolution_on_request(options):
    (x,), feeds = slots(np.ones((16, 16, 16, 16), np.float32))
    (y,), executor = run([ht.conv2d_op(x, ht.init.ones((16, 16, 3, 3)))], feeds, **options)
    (step,) = convolutions(executor)
    assert step.backend == "onednn" and "winograd" not in step.implementation
    assert (y == 144).all()


@pytest.mark.parametrize("seed", quick_first(range(40), 6))
def test_any_filter_size_dilation_and_rank(seed, monkeypatch):
    monkeypatch.setattr(blocks, "_least_tiles", lambda problem: 1)
    monkeypatch.setattr(blocks, "_GAINS", (0, 0))
    kernels = [(3, 3, 3), (5, 4), (1, 7), (7, 1), (8,), (2, 3, 5), (1, 3, 3), (3, 1, 1), (3, 3, 1)]
    rng, kernel = np.random.default_rng(seed), np.array(kernels[seed % len(kernels)])
    dilation = rng.choice([1, 1, 2, 3], len(kernel))
    dilation[:-2] = 1
    reach = (kernel - 1) * dilation + 1
    padding = np.array([rng.integers(0, each, 2) for each in reach])
    size = reach + dilation + rng.integers(0, 9, len(kernel))
    shapes = (2, 17, *size), (9, 17, *kernel), (2, 9, *(size + padding.sum(1) - reach + 1))
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    settings = {"padding": padding.tolist(), "dilation": dilation.tolist()}
    for _ in range(2):
        values, steps = three_passes(arrays, settings, num_threads=1 + seed % 3)
        assert [step.implementation for step in steps] == ["winograd"] * 3
        assert_within_windows(values, arrays, settings, 1e-5, by_pixel=True)
        for image in arrays[::2]:
            image *= rng.random((2, 1, *image.shape[2:])) < 0.1
            image.flat[rng.integers(image.size)] = rng.choice([np.nan, np.inf, 1e9])
