"""Convolution and pooling in 1 to 3 axes on cuDNN, against PyTorch on the CPU."""

import numpy as np
import pytest
from support import error, run, slots

import hetu_bn as ht

torch = pytest.importorskip("torch")

import window_cases as cases  # noqa: E402

each_kind = pytest.mark.parametrize("kind", cases.KINDS)


def assert_on_cudnn(executor):
    for step in cases.window_steps(executor):
        dilated = (
            "MaxPool" in step.op_type
            and step.fallback_reason
            and "dilation" in step.fallback_reason
        )
        irregular = step.op_type.startswith("Adaptive")
        assert step.backend == ("cupy" if dilated or irregular else "cudnn"), step.fallback_reason
        assert step.implementation != "reference"


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("seed", range(24))
def test_to_second_order(gpu, kind, seed):
    nodes, feeds, expected = cases.to_second_order(kind(seed), np.float64)
    values, executor = run(nodes, feeds, ctx=ht.gpu(0))
    assert_on_cudnn(executor)
    for got, want in zip(values, expected, strict=True):
        assert error(got, want) < 1e-11


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("seed", range(12))
def test_half_precision_with_channels_last(gpu, kind, seed):
    problem = kind(seed)
    image, *others = cases.arrays_for(problem, np.float16)
    tensors = [torch.tensor(np.float64(array), requires_grad=True) for array in (image, *others)]
    want = problem.theirs(*tensors)
    wanted = [want, *torch.autograd.grad(want.sum(), tensors)]
    (turned, *parameters), feeds = slots(np.moveaxis(image, 1, -1).copy(), *others)
    x = ht.transpose_op(turned, (0, image.ndim - 1, *range(1, image.ndim - 1)))
    y = problem.ours(x, *parameters)
    values, executor = run([y, *ht.gradients(y, [x, *parameters])], feeds, ctx=ht.gpu(0))
    assert_on_cudnn(executor)
    for got, exact in zip(values, wanted, strict=True):
        assert error(got, exact.detach()) < 2 * np.finfo(np.float16).eps
