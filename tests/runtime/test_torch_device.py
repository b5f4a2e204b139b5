"""The example of a device from another package."""

import numpy as np
import pytest
from support import error

import hetu_bn as ht

pytest.importorskip("torch")
import torch_device  # noqa: E402


@pytest.mark.slow
def test_it_passes_the_case_table():
    report = ht.testing.check_backend("pytorch", ctx="torch:0", effort=0.1)
    assert {"conv", "batch_norm", "relu"} <= set(report)


def test_it_trains_a_resnet_as_the_cpu_does():
    (executor, got), (on_cpu, want) = torch_device.train(steps=5), torch_device.train("cpu", 5)
    assert got[-1] < 0.95 * got[0] and error(got, want) < 1e-4
    state = executor.state_dict()
    assert max(error(state[name], value) for name, value in on_cpu.state_dict().items()) < 1e-3
    steps = executor.plan().steps
    layers = [step for step in steps if step.op_type.startswith(("Conv", "BatchNorm", "MatMul"))]
    assert {step.backend for step in layers} == {"pytorch"}
    assert {step.outputs[0].layout for step in steps if step.op_type == "Conv2dOp"} == {
        (0, 2, 3, 1)
    }
    kinds = [{node.op_type for node in s.nodes} for s in steps if s.implementation == "fused"]
    assert any({"BatchNormOp", "AddOp", "ReluOp"} <= each for each in kinds)
    (update,) = (step for step in steps if step.op_type == "UpdateOp")
    assert update.device == ht.cpu() and "torch:0" in update.fallback_reason


@pytest.mark.parametrize("dtype", ["bfloat16", np.float16, np.int64, np.bool])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 1, 3)])
def test_it_holds_any_type_and_shape(dtype, shape):
    array = ht.array(np.ones(shape), "torch:0", dtype)
    assert (array.asnumpy().dtype, array.asnumpy().shape) == (array.dtype, shape)
    assert (array.asnumpy() == 1).all()
