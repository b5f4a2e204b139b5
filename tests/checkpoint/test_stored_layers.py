"""Checkpoints of layers whose names repeat, from two earlier commits. Never write them again."""

from pathlib import Path

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn import layers

FOLDER = Path(__file__).parents[1] / "fixtures"
IMAGES = np.sin(np.arange(4 * 2 * 3 * 3.0)).reshape(4, 2, 3, 3)


def trainer():
    """Each file holds this executor after two runs."""
    model = layers.Sequence(
        layers.Conv2d(2, 2, 1, bias=False),
        layers.BatchNorm(2),
        layers.Conv2d(2, 2, 3, activation="relu"),
        layers.BatchNorm(2),
        layers.Reshape((-1, 2)),
        layers.DropOut(0.25),
        layers.Linear(2, 3),
        layers.Linear(3, 2),
    )
    shift, gain = ht.Variable(None, [1.0, 2.0]), ht.Variable(None, [3.0, 4.0])
    y = gain * model(ht.dataloader_op([ht.Dataloader(IMAGES, 4)])) + shift
    loss = ht.reduce_mean_op(y * y, [0, 1])
    update = ht.optim.MomentumOptimizer(0.01).minimize(loss)
    return ht.Executor([loss, update], seed=0, backends=["numpy"])


@pytest.mark.parametrize("commit", ["d3a984e", "b48e2d3"])
def test_it_loads_whole_and_gives_the_loss_that_it_gave_then(commit):
    executor, path = trainer(), FOLDER / f"layers_{commit}.safetensors"
    executor.load(path)
    state, stored = executor.state_dict(), ht.checkpoint.read(path)
    # The walk that numbers repeats meets the gain first.
    shift, gain = sorted(name for name in stored if name.startswith("Variable") and "/" not in name)
    renamed = {
        name.replace(gain, "VariableOp").replace(shift, "VariableOp:1"): value
        for name, value in stored.items()
        if name != "dropout_key"
    }
    assert "linear_weight:1" in state and state.keys() == renamed.keys()
    assert all(state[name].tobytes() == value.tobytes() for name, value in renamed.items())
    assert float(executor.run(inference=True)[0]) == pytest.approx(0.657893, 1e-5)
