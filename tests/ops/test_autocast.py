"""`autocast`: types, values against PyTorch's, and the kernels that run."""

import ml_dtypes
import numpy as np
import pytest
from support import backends_of, error, has_amx, run, slots

import hetu_bn as ht
from hetu_bn import autocast
from hetu_bn.core.dtypes import bfloat16

RNG = np.random.default_rng(0)
ULP = 2.0**-7  # of bfloat16, relative to the start of a binade


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def products(executor):
    return [s for s in executor.plan().steps if s.op_type.startswith(("Conv", "MatMul"))]


@pytest.fixture(params=[False, True], ids=["float32 kernels", "bfloat16 kernels"])
def native(request, monkeypatch):
    """Whether oneDNN is to multiply in bfloat16, which it can emulate on any AVX-512."""
    from cpu_links.onednn import library, memory

    if request.param and library.load().dnnl_get_effective_cpu_isa() & 0x27 != 0x27:
        pytest.skip("needs AVX-512")
    monkeypatch.setattr(memory, "has_bfloat16", lambda: request.param)
    return request.param


def test_types_inside_and_outside():
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels", dtype=np.int64)
    w, wide = ht.init.ones((3, 3)), ht.init.ones((3, 3), dtype=np.float64)
    with autocast("bfloat16"):
        y = x @ w
        assert y.dtype == ht.relu_op(y).dtype == bfloat16()
        assert ht.softmaxcrossentropy_sparse_op(y, labels).dtype == np.float32
        assert ht.softmax_op(y).dtype == ht.reduce_sum_op(y, None).dtype == np.float32
        assert (x @ wide).dtype == np.float64
        assert (labels @ labels).dtype == np.int64
        with autocast("float32"):
            assert (y @ w).dtype == np.float32
        assert ht.gradients(y, [w])[0].dtype == np.float32
    assert (x @ w).dtype == np.float32
    with pytest.raises(ht.GraphError, match="bfloat16"), autocast("int8"):
        pass


def test_it_leaves_gradients_and_plans_of_other_nodes_alone():
    (x, w), feeds = slots(normal(4, 5), normal(5, 3))
    y = x @ w
    expected, _ = run([y, *ht.gradients(y, [w])], feeds)
    with autocast():
        got, _ = run([y, *ht.gradients(y, [w])], feeds)
    assert all(map(np.array_equal, got, expected))


LAYERS = {
    "conv": ((2, 16, 9, 9), (32, 16, 3, 3), 32, {"padding": 1}),
    "pointwise": ((2, 16, 9, 9), (32, 16, 1, 1), 32, {}),
    "depthwise": ((2, 16, 9, 9), (16, 1, 3, 3), 16, {"padding": 1, "groups": 16, "stride": 2}),
    "conv_transpose": ((2, 16, 5, 5), (16, 32, 2, 2), 32, {"stride": 2}),
    "linear": ((5, 24), (24, 7), 7, {}),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_rounds_its_operands_and_results(kind, native):
    torch = pytest.importorskip("torch")
    *shapes, channels, options = LAYERS[kind]
    arrays = [*map(normal, *zip(*shapes, strict=True)), normal(channels)]
    ours, theirs = {
        "conv_transpose": (ht.conv_transpose_op, torch.conv_transpose2d),
        "linear": (ht.linear_op, lambda x, w, b: torch.addmm(b, x, w)),
    }.get(kind, (ht.conv_op, torch.conv2d))
    # Not under its autocast: without AVX-512, that rounds a gradient's partial sums too.
    tensors = [torch.tensor(array).bfloat16().double().requires_grad_() for array in arrays]
    result = theirs(*tensors, **options)
    dy = normal(*result.shape)
    grads = torch.autograd.grad(result, tensors, torch.tensor(dy).bfloat16().double())
    expected = [value.bfloat16() for value in (result, *grads)]

    (*nodes, grad), feeds = slots(*arrays, dy)
    with autocast():
        y = ours(*nodes, **options)
    got, executor = run([y, *ht.gradients(y, nodes, grad)], feeds)
    for value, exact in zip(got, expected, strict=True):
        assert error(value, exact.detach().float()) <= ULP
    # Unrounded operands would change about half of the results.
    same = got[0] == expected[0].detach().float().numpy()
    assert same.mean() > 0.99
    steps = products(executor)
    assert len(steps) == 3 and all(step.backend != "numpy" for step in steps)
    narrow = native and {"conv": has_amx(), "conv_transpose": False}.get(kind, True)
    assert {step.inputs[0].dtype for step in steps} == {bfloat16() if narrow else np.dtype("f4")}


@pytest.mark.parametrize("size, stride", [(3, 2), (5, 1)])
def test_a_depthwise_layer_in_bfloat16_gets_no_general_kernel(size, stride, native):
    x, w = ht.placeholder_op("x", shape=(2, 32, 12, 12)), ht.init.ones((32, 1, size, size))
    with autocast():
        y = ht.conv_op(x, w, stride=stride, padding=size // 2, groups=32)
    steps = products(ht.Executor(ht.gradients(y * y, [x, w])))
    assert len(steps) == 3 and "numpy" not in {step.backend for step in steps}
    narrow = [s for s in steps if s.backend == "onednn" and s.inputs[0].dtype == bfloat16()]
    assert all("_dw" in step.implementation for step in narrow)


@pytest.mark.parametrize("backend", ["numba", "numpy"])
def test_a_fused_chain_rounds_wherever_a_value_can_change(backend):
    values = np.append(8 * normal(61), [np.nan, np.inf, -0.0]).astype(bfloat16())
    (x,), feeds = slots(values)
    y = ht.relu6_op(ht.relu_op(x)) * ht.leaky_relu_op(x, 0.3) * ht.clamp_op(x, min=-1.001, max=7)
    (fused,), executor = run([y], feeds, backends=[backend])
    (apart,), _ = run([y], feeds, backends=["numpy"], optimize=False)
    assert [step.backend for step in executor.plan().steps] == [backend]
    np.testing.assert_array_equal(np.float32(fused), np.float32(apart))


def network(x):
    y = ht.conv_op(x, ht.init.he_normal((16, 16, 3, 3), "w1"), padding=1)
    y = ht.relu_op(ht.layers.BatchNorm(16)(y))
    y = ht.relu_op(ht.conv_op(y, ht.init.he_normal((16, 16, 1, 1), "w2")))
    y = ht.reduce_mean_op(ht.max_pool_op(y, 2), [2, 3])
    return ht.matmul_op(y, ht.init.he_normal((16, 4), "w3"))


def test_training_keeps_float32_state_and_follows_float32(native):
    (x, labels), feeds = slots(normal(8, 16, 6, 6), np.arange(8) % 4)
    losses = {}
    for dtype in ("float32", "bfloat16"):
        with autocast(dtype):
            loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(network(x), labels), None)
        executor = ht.Executor([loss, ht.optim.SGDOptimizer(0.02).minimize(loss)], seed=0)
        losses[dtype] = [float(executor.run(feed_dict=feeds)[0]) for _ in range(5)]
    assert 0 < error(*losses.values()) < 2 * ULP and losses[dtype][-1] < losses[dtype][0]
    assert {array.dtype.name for array in executor.state_dict().values()} == {"float32"}
    heavy = [s for s in executor.plan().steps if s.op_type.startswith(("Conv", "Mat", "MaxPool"))]
    assert heavy and all(step.backend != "numpy" for step in heavy)
    (norm,) = [step for step in executor.plan().steps if step.op_type == "BatchNormOp"]
    # It rounds the 3x3 convolution's result, where that is float32.
    assert ("CastOp" in [part.op_type for part in norm.parts]) != (native and has_amx())


def test_inference_casts_each_weight_once(native):
    (x,), feeds = slots(normal(2, 16, 6, 6))
    with autocast():
        y = network(x)
    (first,), executor = run([y], feeds, seed=0)
    names = {
        v.node.name for s in executor.plan().steps for v in s.inputs if v.storage == "variable"
    }
    assert names.isdisjoint(["w1", "w2", "w3"])
    executor.load_dict({"w3": 2 * executor.state_dict()["w3"]}, strict=False)
    assert np.array_equal(executor.run(feed_dict=feeds)[0].asnumpy(), 2 * first)


@pytest.mark.parametrize(
    ("shapes", "settings"),
    [
        ([(5, 17, 13, 43), (32, 17, 7, 7), (5, 32, 7, 37)], {"padding": 3, "dilation": 2}),
        ([(2, 16, 4, 4, 4), (16, 16, 5, 2, 2), (2, 16, 4, 3, 3)], {"padding": (2, 0, 0)}),
        ([(2, 16, 3), (16, 16, 6), (2, 16, 2)], {"padding": 5, "stride": 4}),
    ],
    ids=["dilated on long rows", "deeper than the volume", "rows shorter than the stride"],
)
def test_the_gradient_of_an_awkward_bfloat16_filter(shapes, settings):
    rng = np.random.default_rng(0)
    (x, w, dy), feeds = slots(*(rng.normal(size=s).astype(ml_dtypes.bfloat16) for s in shapes))
    nodes = ht.gradients(ht.conv_op(x, w, **settings), [w], dy)
    (got,), executor = run(nodes, feeds, num_threads=16)
    assert "numpy" not in backends_of(executor, "Conv2dGradientOfFilterOp")
    assert error(got, run(nodes, feeds, backends=["numpy"])[0][0]) < 0.01
