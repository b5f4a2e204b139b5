"""Batch norm on a GPU: the accuracy table, second derivatives, and the fusions."""

import os

import batch_norm_cases as cases
import ml_dtypes
import numpy as np
import pytest
from batch_norm_cases import F32, TABLE, Layer, Target, both_layouts, normal, rounding
from batch_norm_problems import problem, subsets
from support import backends_of, error, run, slots

import hetu_bn as ht
from hetu_bn.ops.base.structure import SecondOutputOp
from hetu_bn.ops.norm.batch_norm.settings import Settings

GPU = ht.gpu(0)
OWN = Target({"ctx": GPU}, {"cupy"})
CUDNN = Target({"ctx": GPU, "backends": ["cudnn"]}, {"cudnn"}, 2e-3, fallbacks={"cupy"})
# Shapes for each tiling: columns and planes, each with and without packs, in several blocks.
SHAPES = [(700, 12), (9, 5, 7), (5, 3, 44, 44), (7, 2, 1501), (3, 140, 2, 1, 2)]


def assert_own_kernels(executor, *op_types):
    steps = [step for step in executor.plan().steps if step.op_type in op_types]
    assert {step.op_type for step in steps} == set(op_types)
    assert {step.implementation for step in steps} <= {"planes", "columns"}
    assert {step.backend for step in steps} == {"cupy"}


@pytest.mark.slow
@pytest.mark.parametrize("check", TABLE, ids=lambda check: check.__name__)
def test_table(gpu, check):
    if check is cases.long_sums and not gpu.real and not os.environ.get("LONG_SIMULATION"):
        pytest.skip("slow on a simulated GPU: CI runs it, with LONG_SIMULATION=1")
    check(OWN)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_random_problems(gpu, seed):
    cases.random_problem(OWN, seed)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, np.float64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_tiling_and_type(gpu, shape, dtype):
    layer = Layer(OWN, (normal(*shape) * 2 - 3).astype(dtype))
    layer.check({F32: None, np.float64: 1e-12}.get(dtype, 2 * rounding(dtype)))
    assert_own_kernels(layer.executor, "BatchNormOp", "BatchNormGradientOp")


@pytest.mark.slow
def test_outliers_and_extreme_magnitudes(gpu):
    outlier, x = normal(64, 3, 32, 32), normal(8, 3, 9, 9)
    outlier[0, :, 0, 0] = 1e6  # the value that the sums are taken about
    for array in (outlier, 1e18 * x, 1e-15 * x):
        for data_format, (image,) in both_layouts(array):
            Layer(OWN, image, data_format=data_format).check()
    Layer(OWN, x, 1e3 + normal(*x.shape, seed=1)).check()


def test_nan_survives_a_fused_relu(gpu):
    x = ht.placeholder_op("x")
    y = ht.relu_op(ht.batch_normalization_op(x, None, None))
    (value,) = OWN.run(OWN.executor([y]), {x: F32([[np.nan], [-np.inf], [2]])}, True)
    np.testing.assert_allclose(value, [[np.nan], [0], [2]], rtol=1e-5)


def test_plain_average_of_batches(gpu):
    layer = Layer(OWN, F32([[0], [2]]), momentum=None)
    layer.run()
    layer.run(F32([[2], [8]]))
    np.testing.assert_allclose(layer.running(), [[3], [10]], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["training", "frozen", "masked"])
@pytest.mark.parametrize("incoming", subsets(3), ids=str)
def test_second_order_takes_and_gives_any_subset(gpu, incoming, mode):
    shape = (5, 3, 130) if len(incoming) == 2 else (5, 3, 14)
    y, (x, scale, bias), feeds = problem(shape, masked=mode == "masked", training=mode != "frozen")
    dy = ht.placeholder_op("dy", dtype=np.float64)
    feeds[dy] = normal(*shape)
    first = ht.gradients(y, [x, scale, bias], dy)
    second = ht.gradients([first[index] ** 2 for index in incoming], [x, scale, dy])
    want, _ = run(second, feeds, backends=["numpy"])
    for wanted in [(0,), (1,), (2,), (0, 1, 2)]:
        got, executor = run([second[index] for index in wanted], feeds, ctx=GPU)
        assert_own_kernels(executor, "BatchNormDoubleGradientOp")
        for value, index in zip(got, wanted, strict=True):
            np.testing.assert_allclose(value, want[index], rtol=1e-9, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_second_order_accuracy_under_a_large_mean(gpu, dtype, data_format):
    shape, offset = (16, 12, 21, 20), 1e4 if dtype == F32 else 10
    arrays = [(normal(*shape, seed=i) + (i == 0) * offset).astype(dtype) for i in range(3)]

    def second_order(element, **options):
        (x, dy, u), feeds = slots(*(array.astype(element) for array in arrays))
        y = ht.batch_normalization_op(x, None, None, data_format=data_format)
        return run(ht.gradients(ht.gradients(y, [x], dy)[0], [x, dy], u), feeds, **options)

    values, executor = second_order(dtype, ctx=GPU)
    assert_own_kernels(executor, "BatchNormDoubleGradientOp")
    for got, want in zip(values, second_order(np.float64, backends=["numpy"])[0], strict=True):
        assert error(got, want) < max(1e-6, 2 * rounding(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6, 4, 3), (3, 2, 132)], ids=str)
def test_kernels_take_the_statistics_and_sums_of_all_ranks(gpu, shape):
    rng, channels = np.random.default_rng(0), shape[1]
    full = {name: rng.standard_normal(shape) for name in ("x", "dy", "ddx")}
    stats = rng.uniform(1, 2, (3, channels)) * [[1], [1], [1000]]
    sums, settings = rng.standard_normal((5, channels)), Settings("NCHW", 0.1, True)
    first = {"x": full["x"], "dy": full["dy"], "stats": stats, "sums": sums[:2]}
    layer = {"layer": ht.placeholder_op("layer"), "inplace": False}
    for kind, given, attributes in [
        (ht.BatchNormOp, {"x": full["x"], "stats": stats}, layer),
        (ht.BatchNormGradientOp, first, {"bias_dtype": stats.dtype}),
        (ht.BatchNormDoubleGradientOp, {**full, "stats": stats, "sums": sums}, {}),
    ]:
        inputs, feeds = slots(*given.values())
        node = kind(dict(zip(given, inputs, strict=True)), settings=settings, **attributes)
        if kind is ht.BatchNormOp:
            node.__dict__["updates"] = lambda: None  # it has no running statistics
        nodes = [node, SecondOutputOp(node)]
        plan = ht.testing.compare_backends(nodes, feeds, ctx=GPU, tolerance=1e-12)
        assert [(step.op_type, step.backend) for step in plan.steps[:1]] == [
            (kind.__name__, "cupy")
        ]


@pytest.mark.slow
@pytest.mark.parametrize("training", [None, False])
@pytest.mark.parametrize("slope", [0, 0.2])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_add_and_relu_fuse_both_ways(gpu, data_format, slope, training):
    (x, dy), feeds = slots(normal(9, 12, 11, 12), normal(9, 12, 11, 12, seed=1))
    weights = [ht.init.random_normal((12,)) for _ in range(6)]

    def block(node, index, skip=None):
        y = ht.batch_normalization_op(
            node, *weights[index::3], data_format=data_format, training=training
        )
        return ht.leaky_relu_op(y if skip is None else y + skip, slope)

    first = block(x, 0)
    out = block(block(first, 1), 2, first)
    nodes = [out, *ht.gradients(out, [x, *weights], dy)]
    got, executor = run(nodes, feeds, ctx=GPU, seed=0)
    assert_own_kernels(executor, "BatchNormOp", "BatchNormGradientOp")
    assert not {"AddOp", "LeakyReluOp", "ReluGradientOp"} & {
        s.op_type for s in executor.plan().steps
    }
    want, _ = run(nodes, feeds, backends=["numpy"], seed=0, optimize=False)
    for a, b in zip(got, want, strict=True):
        assert error(a, b) < 1e-5


def test_in_place_overwrites_and_recovers_x(gpu):
    (x, dy), feeds = slots(normal(8, 3, 16, 16), normal(8, 3, 16, 16, seed=1))
    weights = ht.Variable("s", [-1, 0.5, 2]), ht.Variable("b", [0.3, -0.2, 0.1])
    # An elementwise input would be fused into batch norm, and have no memory to overwrite.
    stored = ht.conv2d_op(x, ht.Variable("w", normal(3, 3, 1, 1, seed=2)))
    y = ht.batch_normalization_op(stored, *weights, inplace=True)
    grads = ht.gradients(ht.leaky_relu_op(y, 0.1), [x, *weights], dy)
    got, executor = run(grads, feeds, ctx=GPU)
    steps = {step.op_type: step for step in executor.plan().steps}
    assert steps["BatchNormGradientOp"].op.inverted
    old, new = steps["Conv2dOp"].results[0], steps["BatchNormOp"].results[0]
    assert (old.storage, old.shape, old.offset) == (new.storage, new.shape, new.offset)
    for a, b in zip(got, run(grads, feeds, backends=["numpy"], optimize=False)[0], strict=True):
        assert error(a, b) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", [F32, np.float64, np.float16])
@pytest.mark.parametrize("shape", [(6, 5, 4), (4, 5, 3, 5), (2, 5, 2, 3, 5)], ids=len)
def test_cudnn_keeps_our_conventions(gpu, shape, dtype, data_format):
    """Few values and a large eps tell biased from unbiased, and a variance from its inverse."""
    x, layers = (normal(*shape) * 2 - 3).astype(dtype), []
    limit = {F32: 1e-5, np.float64: 1e-12, np.float16: 2e-3}[dtype]
    for target in (Target(CUDNN.options, {"cudnn"}), Target({"backends": ["numpy"]}, {"numpy"})):
        layer = Layer(target, x, data_format=data_format, eps=0.5, momentum=0.3)
        values = [*layer.run(), *layer.run(), *layer.running()]
        frozen = ht.Executor([layer.y], layer.executor.config, **target.options)
        layers.append([*values, *target.run(frozen, layer.feeds, inference=True)])
    for got, want in zip(*layers, strict=True):
        assert error(got, want) < limit


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [cases.large_mean, cases.half_precision_with_large_variance, cases.non_finite_batch],
    ids=lambda check: check.__name__,
)
def test_cudnn_on_hard_rows(gpu, check):
    check(CUDNN)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "keywords", "reason"),
    [
        ((8, 3), {}, "rank 2"),
        ((70000, 2, 2), {}, "larger than 65535"),
        ((0, 2, 3), {}, "empty"),
        ((4, 2, 3), {"training": False}, "frozen"),
        ((4, 2, 3), {"mask": np.ones((4, 1, 3), F32)}, "mask"),
    ],
)
def test_our_kernels_take_what_cudnn_cannot(gpu, shape, keywords, reason):
    unfused = Target({**CUDNN.options, "optimize": False}, {"cudnn", "cupy"})
    layer = Layer(unfused, normal(*shape), **keywords)
    want = Layer(Target({"backends": ["numpy"]}, {"numpy"}), normal(*shape), **keywords).run()
    for a, b in zip(layer.run()[:4], want, strict=False):
        assert error(a, b) < 1e-5
    assert backends_of(layer.executor, "BatchNormGradientOp") == {"cupy"}
    assert any(reason in (step.fallback_reason or "") for step in layer.executor.plan().steps)


@pytest.mark.real_gpu
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_more_than_2_to_the_31_elements(real, data_format):
    """Channel c is c + 1 in the last sample and 0 in the other 1,025."""
    shape = (1026, 2, 2**20) if data_format == "NCHW" else (1026, 2**20, 2)
    if real.cupy.cuda.runtime.memGetInfo()[0] < 12e9:
        pytest.skip("needs 12 GB of free GPU memory")
    array = real.cupy.zeros(shape, np.float16)
    last = array[-1] if data_format == "NCHW" else array[-1].T
    last[0], last[1] = 1, 2
    x = ht.placeholder_op("x", dtype=np.float16)
    y = ht.batch_normalization_op(x, None, None, eps=0, data_format=data_format)
    nodes = [y.save_mean, ht.slice_op(y, (1025, 0, 0), (1, 2, 2))]
    (mean, corner), _ = run(nodes, {x: array}, inference=False, ctx=GPU)
    np.testing.assert_allclose(mean, F32([1, 2]) / 1026, rtol=1e-6)
    np.testing.assert_allclose(corner, 1025**0.5, rtol=1e-3)
