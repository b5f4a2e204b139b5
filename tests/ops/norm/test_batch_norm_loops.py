"""The shapes and placements that select each form of the compiled loops."""

import numpy as np
import pytest
from batch_norm_cases import Layer, Target, normal
from support import backends_of, error, run, slots

import cpu_links
import hetu_bn as ht
from cpu_links.jit import launch
from cpu_links.jit.target import IS_X86

NUMBA = Target({"num_threads": 2}, {"numba"}, 1e-6)


@pytest.fixture
def streamed(monkeypatch):
    """Makes every result count as large, and lists those that go past the cache."""
    found, streams = [], launch.Launch._streams

    def recorded(self, job, operand, addresses):
        if self._program.reductions and streams(self, job, operand, addresses):
            found.append(operand)
        return streams(self, job, operand, addresses)

    monkeypatch.setattr(launch, "STREAM_BYTES", 4096)
    monkeypatch.setattr(launch.Launch, "_streams", recorded)
    return found


@pytest.mark.parametrize(
    "shape",
    [
        *[(9, 4, plane) for plane in (15, 16, 19, 28, 31)],  # around the widths 16, 4 and 1
        *[(259, width) for width in (135, 1024)],  # a last tile that is short
        (2, 46, 16400),  # several chunks for each thread
    ],
)
def test_ragged_edges(shape):
    Layer(NUMBA, 3 + normal(*shape)).check()


@pytest.mark.skipif(not IS_X86, reason="needs x86")
@pytest.mark.parametrize(
    ("shape", "streams"),
    [
        ((40, 6, 160), True),
        ((999, 48), True),
        ((65, 1024), True),
        ((40, 6, 164), False),
        ((999, 132), False),
    ],
)
def test_only_whole_cache_lines_go_past_the_cache(shape, streams, streamed):
    Layer(NUMBA, normal(*shape)).check()
    assert len(streamed) == (2 if streams else 0)  # y and dx


@pytest.mark.parametrize("offset", [0, 4])
def test_a_result_in_place_or_out_of_line_stays_in_the_cache(offset, streamed):
    x, buffer = normal(64, 16), np.empty(64 * 16 + 32, np.float32)
    y = buffer[-buffer.ctypes.data % 64 // 4 + offset :][: x.size].reshape(x.shape)
    y[...] = x
    cpu_links.batch_norm(x if offset else y, None, None, y, *np.ones((4, 16)), eps=0)
    assert error(y, (x - x.mean(0, np.float64)) / x.std(0, np.float64)) < 1e-6
    assert not streamed


def test_long_vectors_may_be_feeds():
    channels = 5000  # too many for the arena, so that each run binds them anew
    (x, scale), feeds = slots(normal(8, channels), normal(channels))
    y = ht.batch_normalization_op(x, scale, None)
    nodes = [y, *ht.gradients(y, [x, scale], x * x)]
    executor = ht.Executor(nodes)
    for seed in (1, 2):
        feeds = {node: normal(*array.shape, seed=seed) for node, array in feeds.items()}
        wanted, _ = run(nodes, feeds, inference=False, backends=["numpy"])
        for got, want in zip(executor.run(feed_dict=feeds, inference=False), wanted, strict=True):
            assert error(got, want) < 1e-5
    assert backends_of(executor, "BatchNormGradientOp") == {"numba"}
