"""The op case table on a GPU."""

import ml_dtypes
import numpy as np
import pytest
from support import backends_of, error, run, slots
from test_ops import built, each_case

import hetu_bn as ht

GPU = ht.gpu(0)


def on_cudnn(case):
    return case.name.endswith("_pool") or case.name.startswith("conv")


def assert_stays_on_the_gpu(executor):
    steps = executor.plan().steps
    assert {step.device for step in steps} == {GPU}
    assert "TransferOp" not in {step.op_type for step in steps}


@each_case
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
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


@each_case
@pytest.mark.parametrize("backends", [None, ["cupy"]], ids=["default", "without_cudnn"])
def test_first_and_second_derivatives_match_the_cpu(gpu, case, backends):
    if backends and not on_cudnn(case):
        backends = ["cudnn"]  # batch norm then goes to cuDNN
    results = []
    for dtype, options in [(np.float64, {}), (np.float32, {"ctx": GPU, "backends": backends})]:
        node, feeds, _, expected = built(case, dtype)
        weights = np.random.default_rng(1).standard_normal(expected.shape)
        first = ht.gradients(node**3 * weights, list(feeds))
        second = ht.gradients([grad * grad for grad in first], list(feeds))
        options = options or {"backends": ["numpy"]}
        values, executor = run([node, *first, *second], feeds, inference=False, **options)
        results.append(values)
    assert_stays_on_the_gpu(executor)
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


OPTIMIZERS = {
    "sgd": lambda: ht.optim.SGDOptimizer(0.1, l2reg=0.01),
    "momentum": lambda: ht.optim.MomentumOptimizer(0.1),
    "nesterov": lambda: ht.optim.MomentumOptimizer(0.1, nesterov=True),
    "adagrad": lambda: ht.optim.AdaGradOptimizer(0.1, 0.5),
    "adam": lambda: ht.optim.AdamOptimizer(0.1),
    "amsgrad": lambda: ht.optim.AdamOptimizer(0.3, beta2=0.5, amsgrad=True),
    "adamw": lambda: ht.optim.AdamWOptimizer(0.1, weight_decay=0.2),
}


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("dtype", "limit"),
    [(np.float32, 1e-5), (np.float64, 1e-12), (np.float16, 4e-3), (ml_dtypes.bfloat16, 3e-2)],
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fused_optimizer(gpu, name, dtype, limit, optimize):
    sizes = [3, 0, 5000, 2048, 1]
    weights = [ht.init.random_uniform((size,), 1, 2, dtype=dtype) for size in sizes]
    loss = ht.sum_op([ht.reduce_sum_op(w * w, None) for w in weights])
    update, states = OPTIMIZERS[name]().minimize(loss), []
    for options in ({"backends": ["numpy"]}, {"ctx": GPU, "optimize": optimize}):
        executor = ht.Executor([update], seed=0, **options)
        for _ in range(3):
            executor.run()
        states.append(executor.state_dict())
    (step,) = [step for step in executor.plan().steps if step.op_type == "UpdateOp"]
    assert step.backend == "cupy" and step.implementation
    assert step.phase == ("commit" if optimize else "run")
    assert list(states[0]) == list(states[1])
    for key, want in states[0].items():
        assert error(states[1][key], want) < limit, key
