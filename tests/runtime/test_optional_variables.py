"""Variables that a checkpoint may lack, such as the float32 copy of a half-precision weight."""

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn.graph.variables import VariableOp


def model(kind="slot", with_copy=True):
    weight, other = ht.Variable("w", [1.0, 1.0]), ht.Variable("other", [1.0])
    details = {"element_type": np.dtype(np.float32), "declared_shape": (2,), "kind": kind}
    copy = VariableOp(name="copy", owner=weight, optional=True, sample=lambda *_: -1.0, **details)
    executor = ht.Executor([weight, other, *[copy] * with_copy])
    executor.load_dict({"w": [2, 2], "w/copy": [2, 2]}, strict=False)
    return executor, weight


def copy_in(executor):
    return executor.state_dict()["w/copy"].tolist()


def test_it_starts_again_when_its_owner_is_loaded_without_it():
    executor, _ = model()
    executor.load_dict({"other": [3]}, strict=False)
    assert copy_in(executor) == [2, 2]
    executor.load_dict({"w": [3, 3], "other": [3]})
    assert copy_in(executor) == [-1, -1]
    executor, _ = model()
    executor.load_dict({"w": [3, 3]}, strict=False)
    assert copy_in(executor) == [-1, -1]
    executor, weight = model()
    ht.Executor([weight], executor.config).load_dict({"w": [3, 3]})
    assert copy_in(executor) == [-1, -1]


def test_a_load_that_fails_leaves_it_alone():
    executor, _ = model()
    with pytest.raises(ht.StateError, match="'other' is missing"):
        executor.load_dict({"w": [3, 3]})
    assert copy_in(executor) == [2, 2]


@pytest.mark.parametrize("kind", ["slot", "weight"])
def test_checkpoints_load_with_it_and_without(kind, tmp_path):
    executor, bare = model(kind)[0], model(with_copy=False)[0]
    executor.save(tmp_path, "with"), bare.save(tmp_path, "without")
    executor.load(tmp_path, "without")
    assert copy_in(executor) == [-1, -1]
    executor.load(tmp_path, "with")
    assert copy_in(executor) == [2, 2]
    bare.load_dict({"w": [5, 5]}, strict=False)
    bare.load(tmp_path, "with")
    assert bare.state_dict()["w"].tolist() == [2, 2]
