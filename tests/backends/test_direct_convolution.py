"""Our direct convolution against the float64 reference, over seeded random geometry."""

import numpy as np
import pytest
from convolution_checks import assert_within_windows, exact, three_passes
from support import error, quick_first, run, slots

import hetu_bn as ht
from cpu_links.jit import epilogue, records, target
from cpu_links.jit.convolution.direct import gradient
from hetu_bn.backends.numba import convolution

WIDTHS = [1, 3, 12, 16, 24, 40, 64, 72, 200]


def problem(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1
    kernel, stride, dilation = (
        rng.choice(c, rank) for c in ([1, 2, 4, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = rng.integers(0, 4, (rank, 2))
    least = np.maximum((kernel - 1) * dilation + 1 - padding.sum(1), 1)
    size = least + rng.integers(0, [600, 20, 5][rank - 1], rank)
    channels, filters = rng.choice(WIDTHS, 2).tolist()
    groups = 1
    if seed % 4 == 0:
        groups = channels = filters = max(channels, 3)
    shapes = (rng.choice([1, 2, 3]), channels, *size), (filters, channels // groups, *kernel)
    settings = {"stride": stride.tolist(), "dilation": dilation.tolist(), "groups": groups}
    settings["padding"] = padding.tolist()
    outputs = (size + padding.sum(1) - (kernel - 1) * dilation - 1) // stride + 1
    shapes += ((shapes[0][0], filters, *outputs),)
    return [rng.standard_normal(shape, np.float32) for shape in shapes], settings


@pytest.fixture(autouse=True)
def no_winograd(monkeypatch):
    monkeypatch.setattr(convolution, "pays", lambda problem: False)


def check_three_passes(seed):
    (arrays, settings), rng = problem(seed), np.random.default_rng(seed)
    for _ in range(2):
        values, steps = three_passes(arrays, settings, num_threads=1 + seed // 4 % 3)
        name = "depthwise" if settings["groups"] > 1 else "direct"
        assert [step.implementation for step in steps] == [name] * 3
        assert_within_windows(values, arrays, settings, 2e-6)
        for got, want in zip(values, exact(arrays, settings), strict=True):
            finite = np.isfinite(want)
            assert error(got[finite], want[finite]) < 2e-6
        for array in arrays:  # padding is skipped, not multiplied
            array.flat[rng.integers(array.size)] = rng.choice([np.nan, np.inf, -np.inf])


@pytest.mark.parametrize("seed", quick_first(range(48), 12))
def test_three_passes_with_and_without_special_values(seed):
    check_three_passes(seed)


@pytest.mark.parametrize("seed", quick_first([seed for seed in range(48) if seed % 4], 3))
def test_a_filter_gradient_from_a_packed_source(seed, monkeypatch):
    bind, variants = records.bind, []
    monkeypatch.setattr(gradient, "_PACKED_PANELS", 1)
    monkeypatch.setattr(gradient, "_PACKED_ROWS", 1)
    monkeypatch.setattr(records, "bind", lambda *a, **k: variants.append(a[1]) or bind(*a, **k))
    check_three_passes(seed)
    assert any(isinstance(each, gradient.Variant) and each.packs for each in variants)


@pytest.mark.parametrize(("filters", "groups"), [(64, 1), (24, 1), (32, 32)])
def test_an_epilogue_that_may_write_over_its_residual(filters, groups):
    rng = np.random.default_rng(0)
    shapes = (3, 32, 9, 7), (filters, 32 // groups, 2, 2), (filters,)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    results = []
    for dtype in (np.float64, np.float32):
        (x, weight, bias), feeds = slots(*(array.astype(dtype) for array in arrays))
        residual = ht.conv_op(x, weight, groups=groups, padding=[(0, 1), (0, 1)])
        h = ht.conv_op(x, weight, bias, groups=groups, padding=[(1, 0), (1, 0)])
        y = ht.relu_op(h + residual * residual)
        (value,), executor = run([y], feeds, num_threads=2)
        results.append(value)
    (step,) = (step for step in executor.plan().steps if y in step.nodes)
    assert step.op_type == "Conv2dOp" and step.backend == "numba"
    assert error(results[1], results[0]) < 2e-6


def test_a_filter_whose_axes_lie_in_another_order():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(2, 12, 6, 7), (2, 16, 4, 12)]]
    (x, turned), feeds = slots(*arrays)
    y = ht.conv_op(x, ht.transpose_op(turned, (1, 3, 2, 0)))
    (want,), _ = run([y], feeds, backends=["numpy"])
    (got,), executor = run([y], feeds)
    assert "direct" in {step.implementation for step in executor.plan().steps}
    assert error(got, want) < 2e-6


def test_a_result_that_is_written_past_the_cache(monkeypatch):
    rng, answers = np.random.default_rng(0), []
    streams = epilogue.Epilogue.streams
    monkeypatch.setattr(epilogue, "_STREAM_BYTES", 0)
    monkeypatch.setattr(target, "current", target.AVX512)
    monkeypatch.setattr(
        epilogue.Epilogue, "streams", lambda *args: answers.append(streams(*args)) or answers[-1]
    )
    for filters in (64, 24):  # only whole cache lines can be
        arrays = [rng.standard_normal(s, np.float32) for s in [(2, 3, 9, 7), (filters, 3, 2, 2)]]
        inputs, feeds = slots(*arrays)
        (want,), _ = run([ht.conv_op(*inputs)], feeds, backends=["numpy"])
        (got,), _ = run([ht.conv_op(*inputs)], feeds, num_threads=2)
        assert error(got, want) < 2e-6
    assert answers == [True, False]


@pytest.mark.parametrize("activation", [ht.relu_op, ht.silu_op], ids=["short", "long"])
@pytest.mark.parametrize(("filters", "groups"), [(5, 1), (40, 1), (80, 1), (72, 72)])
def test_epilogues_of_any_length_over_whole_and_partial_vectors(activation, filters, groups):
    rng = np.random.default_rng(0)
    shapes = (
        (2, 72, 5, 7),
        (filters, 72 // groups, 1, 1),
        (filters,),
        (2, 5, 7, filters),
        (2, 1, 5, 7),
    )
    arrays, results = [rng.standard_normal(shape, np.float32) for shape in shapes], []
    for dtype in (np.float64, np.float32):
        (x, weight, bias, residual, gain), feeds = slots(*(a.astype(dtype) for a in arrays))
        h = ht.conv_op(x, weight, bias, groups=groups)
        y = activation(h * gain + ht.transpose_op(residual, (0, 3, 1, 2)))
        (value,), executor = run([y], feeds)
        results.append(value)
    (step,) = (step for step in executor.plan().steps if y in step.nodes)
    assert step.implementation == ("direct" if groups == 1 else "depthwise")
    assert error(results[1], results[0]) < 2e-6
