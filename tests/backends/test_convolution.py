"""oneDNN's direct convolution against NumPy's, on shapes that reach its many kernels."""

import numpy as np
import pytest
from convolution_checks import assert_within_windows
from support import backends_of, error, run, slots

import hetu_bn as ht


def check_three_passes(x_shape, filter_shape, threads, **window):
    rng = np.random.default_rng(0)
    inputs, feeds = slots(*(rng.standard_normal(s, np.float32) for s in (x_shape, filter_shape)))
    y = ht.conv2d_op(*inputs, **window)
    nodes = [y, *ht.gradients(y, inputs, y)]
    wanted, _ = run(nodes, feeds, backends=["numpy"])
    executor = ht.Executor(nodes, backends=["onednn"], num_threads=threads)
    for _ in range(5):  # a kernel that leaves its scratch races with the other threads
        for got, want in zip(executor.run(feed_dict=feeds), wanted, strict=True):
            assert error(got, want) < 1e-5
    y, *gradients = (value.asnumpy() for value in executor.run(feed_dict=feeds))
    assert_within_windows([y, *gradients], [*feeds.values(), y], window, 1e-5)
    for kind in ("Conv2dOp", "Conv2dGradientOfDataOp", "Conv2dGradientOfFilterOp"):
        assert backends_of(executor, kind) == {"onednn"}


@pytest.mark.parametrize("channels", [1, 3, 7, 8, 15, 16])
@pytest.mark.parametrize("stride", [2, (1, 2)])
def test_strided_pointwise_filter_over_few_channels(channels, stride):
    check_three_passes((32, channels, 16, 16), (40, channels, 1, 1), 2, stride=stride)


@pytest.mark.parametrize("seed", range(60))
def test_random_windows(seed):
    rng = np.random.default_rng(seed)

    def pick(*sizes):
        return int(rng.choice(sizes))

    groups, dilation, size = pick(1, 1, 1, 3, 8), pick(1, 1, 2), pick(1, 1, 2, 3, 5)
    channels, filters = pick(1, 3, 8, 9, 16, 33), groups * pick(1, 2, 8, 17)
    image = [pick(1, 4, 7, 16) + (size - 1) * dilation for _ in range(2)]
    window = {"stride": (pick(1, 2), pick(1, 2, 3)), "padding": pick(0, 0, 1, 2)}
    shapes = (pick(1, 6), groups * channels, *image), (filters, channels, size, size)
    check_three_passes(*shapes, pick(1, 2, 3), dilation=dilation, groups=groups, **window)
