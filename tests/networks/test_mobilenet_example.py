"""examples/train_mobilenet.py learns, and resumes after being killed."""

import os
import subprocess
import sys

import numpy as np
import pytest
import train_mobilenet


def train(folder):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=320)
    stripes = np.sin(np.arange(28)[:, None] * (1 + labels[:, None, None]) / 2)
    images = stripes + rng.normal(0, 0.3, (320, 28, 28))
    data = images[64:], labels[64:], images[:64], labels[:64]
    return train_mobilenet.train(data, folder, 6, 16, blocks=[(16, 1), (24, 2)], save_every=7)


KILLED_AT_STEP_25 = """
import os, sys, hetu_bn as ht
from test_mobilenet_example import train
step = ht.lr.CosineScheduler.step
ht.lr.CosineScheduler.step = lambda s: step(s) if s.steps < 25 else os.kill(os.getpid(), 9)
train(sys.argv[1])
"""


@pytest.mark.slow
def test_it_learns_and_a_killed_run_ends_with_the_same_weights(tmp_path, capsys):
    last, _, unbroken = train(tmp_path / "unbroken")
    assert last > 0.9
    assert "numpy" not in {step.backend for step in unbroken.plan("train").steps}

    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", KILLED_AT_STEP_25, tmp_path / "killed"]
    killed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert abs(killed.returncode) == 9, killed.stderr
    *_, resumed = train(tmp_path / "killed")
    assert "Resuming after step 21" in capsys.readouterr().out
    np.testing.assert_equal(resumed.state_dict(), unbroken.state_dict())


def test_augmentation_moves_and_mirrors_whole_images():
    images = np.zeros((200, 1, 28, 28), np.float32)
    images[:, 0, 10, 5] = 1
    moved = train_mobilenet.shift_and_mirror(images, np.random.default_rng(0))
    samples, _, rows, columns = moved.nonzero()
    assert samples.tolist() == list(range(200)) and moved.shape == images.shape
    assert set(rows) == {*range(8, 13)} and set(columns) == {*range(3, 8), *range(20, 25)}
