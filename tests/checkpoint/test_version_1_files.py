"""Checkpoints that release 0.1 wrote. Never write the files again: they stand for users' own."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import hetu_bn as ht

FOLDER, NAME = Path(__file__).parents[1] / "fixtures", "checkpoint_v1_half.safetensors"


def trainer(backend="numpy", **settings):
    """The file holds this executor after three runs, which had no float32 copies to save."""
    types = {"h": np.float16, "b": ml_dtypes.bfloat16, "f": np.float32, "v": np.float16}
    weights = [ht.Variable(name, [1.0, -2.0], dtype=dtype) for name, dtype in types.items()]
    loss = ht.sum_op([ht.cast_op(weight, np.float32) for weight in weights])
    updates = [
        ht.optim.AdamOptimizer(2**-4).minimize(loss, weights[:3], **settings),
        ht.optim.MomentumOptimizer(2**-4, 0.5).minimize(loss, weights[3:], **settings),
    ]
    return ht.Executor(updates, backends=[backend])


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize("settings", [{}, {"accumulate": 2, "clip_norm": 100}], ids=str)
def test_half_precision_weights_load_whole_and_go_on(settings, backend):
    executor, stored = trainer(backend, **settings), ht.checkpoint.read(FOLDER / NAME)
    assert not any("float32" in name for name in stored)
    for _ in range(5):  # leaves float32 copies, and a sum of gradients, which the load outdates
        executor.run()
    executor.load(FOLDER, NAME)
    state = executor.state_dict()
    for name, array in stored.items():
        assert (state[name].dtype, state[name].tobytes()) == (array.dtype, array.tobytes())

    for _ in range(settings.get("accumulate", 1)):
        executor.run()
    state = executor.state_dict()
    # With a constant gradient, each of Adam's four steps is the learning rate.
    for name in ("h", "b", "f", "h/float32", "b/float32"):
        assert state[name].astype(float) == pytest.approx([0.75, -2.25], abs=1e-6)
    moved = (1 + 1.5 + 1.75 + 1.875) * 2**-4
    assert state["v/float32"].tolist() == [1 - moved, -2 - moved]
