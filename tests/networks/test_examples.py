"""The training examples reach what they promise."""

import gradient_penalty
import pytest
import train_resnet


@pytest.mark.slow
def test_digits_reach_97_percent():
    accuracy, executor = train_resnet.train(
        train_resnet.digits(), **train_resnet.SETTINGS["digits"]
    )
    assert accuracy >= 0.97
    assert {"numba"} == {step.backend for step in executor.plan("train").steps}


@pytest.mark.slow
def test_training_with_a_gradient_penalty_learns():
    assert gradient_penalty.main(steps=150) < 0.5
