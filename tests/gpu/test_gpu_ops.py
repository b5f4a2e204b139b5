"""The op case table on a GPU."""

import ml_dtypes
import numpy as np
import pytest
from known_answers import CASES
from support import backends_of, built, error, run, slots

import hetu_bn as ht

GPU = ht.gpu(0)
OTHER_TYPES = [np.float64, np.float16, ml_dtypes.bfloat16]
# The random key is a single number.
WITHOUT_KERNELS = {"AdvanceKeyOp"}
pytestmark = pytest.mark.slow


def on_cudnn(case):
    return case.name.endswith("_pool") or case.name.startswith("conv")


def assert_stays_on_the_gpu(executor):
    steps = executor.plan().steps
    assert {step.device for step in steps} == {GPU}
    assert "TransferOp" not in {step.op_type for step in steps}


def cases_and_types():
    """Each kernel of ours takes time to compile, so they take turns with the other types."""
    for index, case in enumerate(CASES):
        in_a_library = on_cudnn(case) or "matmul" in case.name
        for dtype in (np.float32, *(OTHER_TYPES if in_a_library else [OTHER_TYPES[index % 3]])):
            yield pytest.param(case, dtype, id=f"{case.name}-{dtype.__name__}")


def cases_and_backends():
    """The default, and the other back end where there are two."""
    for case in CASES:
        yield pytest.param(case, None, id=case.name)
        if on_cudnn(case) or case.name.startswith("batch_norm"):
            other = "cupy" if on_cudnn(case) else "cudnn"
            yield pytest.param(case, [other], id=f"{case.name}-{other}")


@pytest.mark.parametrize(("case", "dtype"), list(cases_and_types()))
def test_value_and_back_end(gpu, case, dtype):
    node, feeds, _, expected = built(case, dtype)
    (value,), executor = run([node], feeds, inference=False, ctx=GPU)
    assert value.dtype == node.dtype
    limit = 2e-6 if dtype == np.float32 else max(2 * float(ml_dtypes.finfo(dtype).eps), 1e-14)
    if on_cudnn(case):  # the search may pick Winograd or an FFT, which round more often
        limit = max(limit, 1e-5 if dtype == np.float32 else 1e-13)
    assert error(value, expected) < limit
    assert_stays_on_the_gpu(executor)
    step = [step for step in executor.plan().steps if node in step.nodes][-1]
    assert step.backend == ("cudnn" if on_cudnn(case) else "cupy"), step.fallback_reason


@pytest.mark.parametrize(("case", "backends"), list(cases_and_backends()))
def test_first_and_second_derivatives_match_the_cpu(gpu, case, backends):
    results = []
    on_cpu, on_gpu = {"backends": ["numpy"]}, {"ctx": GPU, "backends": backends}
    for dtype, options in [(np.float64, on_cpu), (np.float32, on_gpu)]:
        node, feeds, _, expected = built(case, dtype)
        weights = np.random.default_rng(1).standard_normal(expected.shape)
        first = ht.gradients(node**3 * weights, list(feeds))
        second = ht.gradients([grad * grad for grad in first], list(feeds))
        values, executor = run([node, *first, *second], feeds, inference=False, **options)
        results.append(values)
    assert_stays_on_the_gpu(executor)
    if not backends:
        steps = executor.plan().steps
        assert {s.op_type for s in steps if s.implementation == "reference"} <= WITHOUT_KERNELS
    for exact, got in zip(*results, strict=True):
        assert error(got, exact) < 1e-4


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_max_pooling_sends_a_tie_to_its_first_maximum(gpu, allow_tf32):
    (x,), feeds = slots(np.ones((2, 3, 6, 6), np.float32))
    # With TF32 the convolution makes the pooling channels-last.
    image = ht.conv2d_op(x, ht.Variable("w", np.eye(3).reshape(3, 3, 1, 1)))
    grads = ht.gradients(ht.max_pool2d_op(image, 3, 3, 1, 2), [x])
    (got,), executor = run(grads, feeds, ctx=GPU, allow_tf32=allow_tf32)
    assert backends_of(executor, "MaxPool2dGradientOp") == {"cudnn"}
    assert error(got, run(grads, feeds, backends=["numpy"])[0][0]) < 1e-5


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("axes", [None, [0, 2, 3], [0, 1, 2]])
def test_long_sums(gpu, axes, dtype):
    array = (3 + np.random.default_rng(0).standard_normal((9, 5, 40, 6))).astype(dtype)
    (x,), feeds = slots(array)
    (mean,), executor = run([ht.reduce_mean_op(x, axes)], feeds, ctx=GPU)
    assert [step.implementation for step in executor.plan().steps] in (["planes"], ["columns"])
    exact = array.astype(np.float64).mean(axes and tuple(axes))
    assert error(mean, exact.reshape(-1)) <= np.finfo(dtype).eps


def test_dropout(gpu):
    (x,), feeds = slots(np.ones((300, 301), np.float32))
    y = ht.dropout_op(x, 0.75)
    masks = []
    for _ in range(2):
        executor = ht.Executor([y, *ht.gradients(y, [x])], ctx=GPU, seed=3)
        masks += [executor.run("default", None, feeds, True) for _ in range(2)]
    assert_stays_on_the_gpu(executor)
    (first, grad), (second, _), (again, _), _ = masks
    assert set(first.ravel()) == {0, np.float32(1 / 0.75)}
    assert (first == grad).all() and (first == again).all()
    assert abs((first != 0).mean() - 0.75) < 0.01
    for a, b in [(first, second), (first[:, 1:], first[:, :-1]), (first[:, 1:], second[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02
