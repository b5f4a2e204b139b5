"""The memory track of a profile's trace."""

import json

import numpy as np

import hetu_bn as ht


def test_memory_rises_with_the_activations_and_falls_with_the_gradients(tmp_path):
    x = y = ht.placeholder_op("x")
    for _ in range(8):
        y = ht.matmul_op(y, ht.init.ones((16, 16)))
    executor = ht.Executor([ht.optim.SGDOptimizer().minimize(ht.reduce_mean_op(y, None))])
    feeds = {x: np.zeros((1024, 16), np.float32)}
    profile = ht.debug.profile(executor, feed_dict=feeds, runs=2)
    profile.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    track = [event for event in events if event["ph"] == "C"]
    assert [e["ts"] for e in track] == [e["ts"] for e in events if e["ph"] == "X"]
    assert {event["name"] for event in track} == {"memory on cpu:0"}
    used = [event["args"]["bytes"] for event in track[: len(profile.steps)]]
    tensor = feeds[x].nbytes
    assert used[0] < 2 * tensor and used[-1] < tensor
    assert 7 * tensor <= max(used) <= executor.plan(feed_shapes={x: (1024, 16)}).peak_bytes
