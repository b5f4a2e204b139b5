"""In every kernel and pass, a result depends on its own window alone."""

import numpy as np
import pytest
from convolution_checks import assert_within_windows, exact, three_passes
from support import quick_first, run, slots

import hetu_bn as ht
from cpu_links.jit.convolution.direct import gradient
from cpu_links.jit.table import Table

# By kernel: the filter's size, whether it is depthwise, and the executor's options.
KERNELS = {
    "winograd 2-D": ((3, 3), False, {}),
    "winograd 1-D": ((3,), False, {}),
    "winograd 1-D in pieces": ((7,), False, {}),
    "winograd 2-D in pieces": ((5, 5), False, {}),
    "winograd 3-D": ((3, 3, 3), False, {}),
    "winograd dilated": ((3, 3), False, {}),
    "winograd along columns": ((5, 1), False, {}),
    "direct": ((2, 3), False, {}),
    "depthwise": ((3, 3), True, {}),
    "onednn": ((3, 3), False, {"backends": ["onednn"]}),
    "numpy": ((3, 3), False, {"backends": ["numpy"]}),
}
WINOGRAD = [name for name in KERNELS if "winograd" in name]


def problem(kernel, rng):
    size, depthwise, _ = KERNELS[kernel]
    channels, filters = [(16, 16), (20, 35)][rng.integers(2)]
    filters, groups = (channels, channels) if depthwise else (filters, 1)
    dilation = np.array([2, 3] if "dilated" in kernel else [1] * len(size))
    least = {1: [230], 2: [22, 22], 3: [5, 18, 22]}[len(size)]
    image = least * dilation + rng.integers(5, size=len(size)) + 16 * (size[0] == 5)
    reach = (np.array(size) - 1) * dilation + 1
    padding = np.array([rng.integers(0, each, 2) for each in reach])
    outputs = image + padding.sum(1) - reach + 1
    shapes = (3, channels, *image), (filters, channels // groups, *size), (3, filters, *outputs)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    return arrays, {"padding": padding.tolist(), "groups": groups, "dilation": dilation.tolist()}


def pixels(image, share, rng):
    return rng.random((len(image), 1, *image.shape[2:])) < share


def mostly_zeros(x, weight, dy, rng):
    x *= pixels(x, 0.05, rng)
    dy *= pixels(dy, 0.05, rng)


def every_scale(x, weight, dy, rng):
    for image in x, dy:
        image *= 10.0 ** rng.integers(-9, 9, pixels(image, 1, rng).shape)


def special_values(x, weight, dy, rng):
    for image in x, dy:
        image.flat[rng.integers(image.size, size=3)] = np.nan, np.inf, -np.inf


def special_values_at_the_ends(x, weight, dy, rng):
    """Only some taps meet them."""
    x.flat[0], dy.flat[-1] = np.inf, np.nan


def garbage_under_a_mask(x, weight, dy, rng):
    """Without a dilation, no tap pairs the huge end of x with a gradient."""
    x[..., 17:] = -1e9
    dy[..., 18 - weight.shape[-1] :] = 0


def gradients_at_one_edge(x, weight, dy, rng):
    dy[..., 1:] = 0


def a_special_weight(x, weight, dy, rng):
    mostly_zeros(x, weight, dy, rng)
    weight.flat[0] = rng.choice([np.nan, np.inf])


def nearly_overflowing(x, weight, dy, rng):
    x *= 5e37
    weight *= 1e-4
    dy *= 1e-4


def very_small(x, weight, dy, rng):
    mostly_zeros(x, weight, dy, rng)
    x *= 1e-30


SPOILERS = [
    mostly_zeros,
    every_scale,
    special_values,
    special_values_at_the_ends,
    garbage_under_a_mask,
    gradients_at_one_edge,
    a_special_weight,
    nearly_overflowing,
    very_small,
]


def checked_passes(kernel, arrays, settings, threads=2):
    values, steps = three_passes(arrays, settings, num_threads=threads, **KERNELS[kernel][2])
    ran = [step.implementation if step.backend == "numba" else step.backend for step in steps]
    assert ran == [kernel.split()[0]] * 3
    return values


@pytest.mark.parametrize("seed", quick_first(range(4), 1))
@pytest.mark.parametrize("kernel", KERNELS)
def test_each_result_keeps_to_its_window(kernel, seed):
    for index, spoil in enumerate(SPOILERS):
        rng = np.random.default_rng([seed, index])
        arrays, settings = problem(kernel, rng)
        spoil(*arrays, rng)
        values = checked_passes(kernel, arrays, settings, 1 + (seed + index) % 3)
        if "winograd" in kernel:  # it rounds at up to 32 times the size of the window's values
            assert_within_windows(values, arrays, settings, 1e-5, by_pixel=True)
        else:
            assert_within_windows(values, arrays, settings, 2e-6)


@pytest.mark.parametrize("kernel", WINOGRAD)
def test_a_masked_tap_hides_its_pixel(kernel):
    rng = np.random.default_rng(0)
    arrays, settings = problem(kernel, rng)
    arrays[1].reshape(*arrays[1].shape[:2], -1)[..., -1] = 0
    every_scale(*arrays, rng)
    y, dx, _ = checked_passes(kernel, arrays, settings)
    assert_within_windows([y, dx, exact(arrays, settings)[2]], arrays, settings, 2e-6)


@pytest.mark.parametrize("which", [0, 2], ids=["channel", "filter"])
@pytest.mark.parametrize("kernel", [name for name in WINOGRAD if "columns" not in name])
def test_one_channel_that_some_taps_never_meet_has_exact_zeros_there(kernel, which):
    (x, weight, _), settings = problem(kernel, np.random.default_rng(0))
    settings["padding"] = "same"
    arrays = [
        x,
        weight,
        np.random.default_rng(1).standard_normal((3, len(weight), *x.shape[2:]), "f"),
    ]
    arrays[which][:, 5, ..., 1:] = 0
    is_zero = exact(arrays, settings)[2] == 0
    assert is_zero.any() and not checked_passes(kernel, arrays, settings)[2][is_zero].any()


@pytest.mark.parametrize("kernel", WINOGRAD)
def test_ordinary_images_stay_on_the_fast_path(kernel, monkeypatch):
    """Direct sums of small integers would be exact."""
    monkeypatch.setattr(gradient.FilterGradient, "bind", lambda *_: Table([]))
    arrays, settings = problem(kernel, np.random.default_rng(0))
    arrays = [np.round(8 * array) for array in arrays]
    for got, want in zip(
        checked_passes(kernel, arrays, settings), exact(arrays, settings), strict=True
    ):
        assert (got != want).mean() > 0.3


@pytest.mark.parametrize("threads", [1, 3])
def test_redone_results_get_their_epilogue_once(threads):
    """The residual lies where the result is written."""
    rng = np.random.default_rng(0)
    x, weight, bias = (
        rng.standard_normal(s, "f") for s in [(4, 16, 23, 21), (32, 16, 3, 3), (32,)]
    )
    x *= pixels(x, 0.1, rng) * 10.0 ** rng.integers(-3, 1, (4, 1, 23, 21))
    results = []
    for dtype in (np.float64, np.float32):
        (image, w, b), feeds = slots(*(array.astype(dtype) for array in (x, weight, bias)))
        residual = ht.conv_op(image, w[:, :, :1, :1])
        y = ht.conv_op(image, w, b, padding=1) + residual
        (value,), executor = run(
            [ht.conv_op(y, ht.init.ones((1, 32, 1, 1)))], feeds, num_threads=threads
        )
        results.append(value)
    (step,) = (step for step in executor.plan().steps if y in step.nodes)
    assert step.implementation == "winograd"
    np.testing.assert_allclose(results[1], results[0], atol=1e-3)
