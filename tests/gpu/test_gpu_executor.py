"""Whole graphs on a GPU: training, transfers, feeds, streams, and what goes wrong."""

import functools
import weakref

import numpy as np
import pytest
from batch_norm_cases import F32, normal
from gpu_models import Square, Training
from image_graphs import random_graph
from random_graphs import agrees_with_the_plain_graph
from support import backends_of, error, run, slots

import hetu_bn as ht

GPU = ht.gpu(0)
TF32_EPSILON = 2**-10
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, 1e-3),
        slow({"backends": ["cudnn"]}, 1e-3),
        slow({"backends": ["cupy"]}, 1e-3),
        slow({"optimize": False, "check_numerics": True}, 1e-3),
        slow({"allow_tf32": True}, 5 * 6 * TF32_EPSILON),  # five steps, through six convolutions
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_resnet_trains_as_on_the_cpu(gpu, options, limit):
    on_cpu, on_gpu = Training(backends=["numpy"]), Training(ctx=GPU, **options)
    want, got = ([float(model.step()) for _ in range(5)] for model in (on_cpu, on_gpu))
    assert got[-1] < 0.95 * got[0]
    assert error(got, want) < limit
    assert error(on_gpu.predict(), on_cpu.predict()) < limit
    named = options.get("backends")
    assert backends_of(on_gpu.executor, "Conv2dOp", "train") == set(named or ["cudnn"])
    assert backends_of(on_gpu.executor, "BatchNormGradientOp", "train") == set(named or ["cupy"])
    # The same checkpoints, both ways.
    on_cpu.executor.load_dict(on_gpu.executor.state_dict())
    assert error(on_gpu.predict(), on_cpu.predict()) < limit / 10
    on_cpu.step()
    on_gpu.executor.load_dict(on_cpu.executor.state_dict())
    assert error(on_gpu.predict(), on_cpu.predict()) < limit / 10


@pytest.mark.parametrize("allow_tf32", [False, slow(True)])
def test_the_plan_of_a_resnet_is_fused(gpu, allow_tf32):
    model = Training(ctx=GPU, allow_tf32=allow_tf32)
    model.step(), model.predict()
    steps = model.executor.plan("train").steps
    assert {step.device for step in steps} == {GPU}
    assert not {"ReluOp", "ReluGradientOp", "AddOp", "TransferOp"} & {s.op_type for s in steps}
    copied = [s.inputs[0] for s in steps if s.op_type == "ReorderOp" and s.phase == "run"]
    assert [value.node for value in copied if value.shape[-1] > 3] == [model.x] * allow_tf32
    assert not backends_of(model.executor, "BatchNormOp", "test")  # folded into the convolutions


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_random_graphs_agree_with_the_cpu(gpu, seed):
    rng = np.random.default_rng(seed)
    dtype, limit = (np.float64, 1e-9) if seed % 2 else (F32, 1e-3)
    x, groups = random_graph(rng, dtype)
    feeds, results = {x: rng.standard_normal((4, 12, 12, 12))}, []
    if not gpu.real:  # so that allowing TF32 changes only the layouts
        gpu.cudnn.rounds_to_tf32 = gpu.state.cublas.rounds_to_tf32 = False
    on_gpu = {"ctx": GPU, "allow_tf32": not gpu.real, "backends": ["cudnn"] if seed > 11 else None}
    for options in (on_gpu, {"backends": ["numpy"], "optimize": False}):
        executor = ht.Executor(groups, seed=seed, **options)
        runs = [executor.run(name, None, feeds, True) for name in ["test", "train"] * 2]
        results.append([value for values in runs for value in values if value is not None])
    for got, want in zip(*results, strict=True):
        assert error(got, want) < limit


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_over_all_ops(gpu, seed):
    assert agrees_with_the_plain_graph(seed, largest=20_000, ctx=GPU) <= {"cupy", "cudnn"}


@pytest.mark.slow
def test_the_debugging_tools_watch_each_step(gpu):
    model = Training(ctx=GPU)
    before = model.executor.state_dict()
    profile = ht.debug.profile(model.executor, "train", model.feeds, runs=1)
    assert "cudnn" in {step.backend for step in profile.steps}
    assert all((value == before[key]).all() for key, value in model.executor.state_dict().items())
    grads = ht.gradients(model.logits**2, [model.x])
    plan = ht.testing.compare_backends(grads, {model.x: model.feeds[model.x]}, ctx=GPU)
    assert {step.backend for step in plan.steps} == {"cupy", "cudnn"}


def test_a_step_does_not_wait_for_the_device(simulated):
    model = Training(ctx=GPU)
    # Planning waits, to time cuDNN's algorithms, and so does each new block of pinned memory.
    float(model.step())
    on_device = {node: simulated.cupy.asarray(array) for node, array in model.feeds.items()}
    pin = simulated.cupy.cuda.alloc_pinned_memory
    pool = [pin(size) for size in list(simulated.state.pinned) for _ in range(16)]
    del pool
    waits = simulated.state.waits
    losses = [model.step() for _ in range(2)]
    model.feeds[model.x] = on_device[model.x]
    losses.append(model.step())
    assert simulated.state.waits == waits
    assert float(losses[0]) > float(losses[-1])
    assert simulated.state.waits == waits + 2
    model.feeds = on_device  # labels that only the device has are checked before the commit
    model.step()
    assert simulated.state.waits == waits + 3


@pytest.mark.real_gpu
def test_a_step_returns_while_the_device_is_busy(real):
    spin = """extern "C" __global__ void spin(long long cycles) {
        for (long long start = clock64(); clock64() - start < cycles;) {} }"""
    model = Training(ctx=GPU)
    for _ in range(4):
        model.step()
    float(model.step())
    real.cupy.RawKernel(spin, "spin")((1,), (1,), (np.int64(4e9),))
    busy = real.cupy.cuda.get_current_stream().record()
    loss = model.step()
    assert not busy.done
    assert np.isfinite(float(loss)) and busy.done


def test_a_step_runs_on_the_current_stream(gpu):
    want = float(Training(ctx=GPU).step())
    with gpu.cupy.cuda.Stream() as stream:
        start = 0 if gpu.real else len(gpu.state.launches)
        assert float(Training(ctx=GPU).step()) == pytest.approx(want, rel=1e-5)
    if not gpu.real:  # the simulated cuDNN checks its own stream
        assert {used for _, used in gpu.state.launches[start:]} == {stream.ptr}


def transfers(executor):
    return [step.implementation for step in executor.plan().steps if step.op_type == "TransferOp"]


@pytest.mark.parametrize("size", [3, 9000])
def test_a_users_op_runs_on_the_host_between_transfers(gpu, size):
    (x,), feeds = slots(normal(2, size))
    y = Square(Square(ht.transpose_op(x + 1))) * 3
    executor = ht.Executor([y, *ht.gradients(y, [x])], ctx=GPU)
    value, grad = executor.run(feed_dict=feeds)
    assert value.ctx == grad.ctx == GPU
    assert error(value, 3 * (feeds[x].T + 1) ** 4) < 1e-6
    assert error(grad, 12 * (feeds[x] + 1) ** 3) < 1e-6
    assert transfers(executor) == ["gpu:0 to cpu:0", "cpu:0 to gpu:0", "cpu:0 to gpu:0"]
    first, second = (step for step in executor.plan().steps if step.op_type == "Square")
    assert first.backend == second.backend == "numpy" and "gpu:0" in first.fallback_reason


def test_the_printed_plan_shows_transfers(simulated):
    executor = ht.Executor([Square(ht.init.ones((2,)) + 1)], ctx=GPU, backends=["numpy"])
    executor.run()
    assert "gpu:0 to cpu:0" in str(executor.plan())


@pytest.mark.slow
@pytest.mark.parametrize(("graph", "weights"), [(GPU, ht.cpu()), (ht.cpu(), GPU)], ids=str)
def test_parameters_train_on_another_device_than_their_graph(gpu, graph, weights):
    states = []
    for ctx, elsewhere in [(ht.cpu(), ht.cpu()), (graph, weights)]:
        (x,), feeds = slots(normal(6, 4))
        w, scale = (ht.init.random_normal(shape, ctx=elsewhere) for shape in [(4, 3), (3,)])
        mean = ht.init.zeros((3,), trainable=False, ctx=elsewhere)
        y = ht.batch_normalization_op(x @ w, scale, ht.init.ones((3,)), running_mean=mean)
        update = ht.optim.AdamOptimizer(0.1).minimize(ht.tanh_op(y))
        executor = ht.Executor([update], ctx=ctx, seed=0, backends=["numpy"])
        for _ in range(3):
            executor.run(feed_dict=feeds)
        states.append(executor.state_dict())
    assert set(transfers(executor)) == {"cpu:0 to gpu:0", "gpu:0 to cpu:0"}
    for key, want in states[0].items():
        assert error(states[1][key], want) < 1e-4, key


def test_a_graph_spans_two_gpus(gpu):
    if gpu.cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    (x,), feeds = slots(normal(4, 3, 6, 6))
    with ht.context("gpu:1"):
        y = ht.relu_op(ht.conv2d_op(x, ht.oneslike_op(x), 1))
    nodes = [y, ht.reduce_mean_op(y, [0])]
    executor = ht.Executor(nodes, ctx=GPU)
    values = executor.run(feed_dict=feeds)
    assert [value.ctx for value in values] == [ht.gpu(1), GPU]
    assert transfers(executor) == ["gpu:0 to gpu:1", "gpu:1 to gpu:0"]
    assert error(values[1], values[0].asnumpy().mean(0)) < 1e-6
    assert error(values[0].copyto(GPU), values[0]) == 0
    assert gpu.cupy.cuda.runtime.getDevice() == 0


@pytest.mark.slow
def test_training_on_a_gpu_that_is_not_current(gpu):
    if gpu.cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    models = Training(ctx=GPU), Training(ctx=ht.gpu(1), check_numerics=True), Training(ctx="gpu:1")
    for _ in range(2):
        first, *others = (float(model.step()) for model in models)
        assert others == pytest.approx([first] * 2, rel=1e-3)
    models[2].executor.load_dict(models[0].executor.state_dict())
    assert error(models[2].predict(), models[0].predict()) < 1e-4


class DLPackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("ctx", [GPU, ht.cpu()], ids=str)
def test_feeds_of_every_kind(gpu, ctx):
    array = normal(64, 4, 32)
    x, on_gpu = ht.placeholder_op("x"), gpu.cupy.asarray(array)
    y = ht.batch_normalization_op(x, None, None)
    executor = ht.Executor([y], ctx=ctx, backends=["numpy"])
    (want,) = executor.run("default", None, {x: array}, True, False)
    misaligned = gpu.cupy.asarray(np.append(F32(0), array))[1:].reshape(array.shape)
    for feed in (
        *(on_gpu, DLPackOnly(on_gpu), DLPackOnly(array), misaligned),
        *(ht.array(array, GPU), ht.array(array, ht.cpu()), array.tolist()),
        on_gpu.astype(np.float64),
        gpu.cupy.asarray(array.T.copy()).transpose(2, 1, 0),
    ):
        assert (executor.run("default", None, {x: feed}, True, False)[0] == want).all()
    assert (on_gpu.get() == array).all()
    with pytest.raises(ht.FeedError, match="real numbers"):
        executor.run(feed_dict={x: gpu.cupy.asarray(array.astype(np.complex64))})


@pytest.mark.real_gpu
def test_pytorch_tensors_go_in_and_come_out(real):
    torch = pytest.importorskip("torch")
    x, tensor = ht.placeholder_op("x"), torch.randn(100, 100, device="cuda")
    (value,) = ht.Executor([x * 2], ctx=GPU).run(feed_dict={x: tensor})
    assert torch.equal(torch.from_dlpack(value), tensor * 2)


@pytest.mark.parametrize("size", [3, 9000])
def test_later_runs_change_no_result(gpu, size):
    x = ht.placeholder_op("x")
    executor, feed = ht.Executor([x, x + 1], ctx=GPU), ht.array(np.zeros(size), GPU)
    first = executor.run(feed_dict={x: feed})
    feed[:] = 5
    executor.run(feed_dict={x: feed})
    assert [set(value.asnumpy()) for value in first] == [{0}, {1}]


def test_ndarray(gpu):
    array = ht.array([[1, 2], [3, 4]], GPU)
    copy = array.copyto(GPU)
    array[0] = [5, 6]
    assert (array.ctx, array.shape, array.dtype) == (GPU, (2, 2), F32)
    assert np.asarray(array).tolist() == [[5, 6], [3, 4]]
    assert copy.copyto(ht.empty((2, 2))).asnumpy().tolist() == [[1, 2], [3, 4]]
    assert gpu.cupy.from_dlpack(copy).get().tolist() == [[1, 2], [3, 4]]
    assert ht.empty((0, 2), GPU).asnumpy().shape == (0, 2)


def test_a_bad_label_from_the_host_fails_its_run_and_changes_nothing(gpu_at_any_pace):
    model = Training(ctx=GPU)
    before = model.executor.state_dict()
    model.feeds[model.labels][3] = 10
    with pytest.raises(ht.LabelError, match="0 to 9, got 10"):
        model.step()
    assert all((value == before[key]).all() for key, value in model.executor.state_dict().items())


@pytest.mark.parametrize("computed", [False, True], ids=["fed", "computed"])
def test_a_bad_label_on_the_device_fails_its_run_and_changes_nothing(gpu_at_any_pace, computed):
    labels, logits = ht.placeholder_op("labels"), ht.Variable("logits", np.eye(3))
    loss = ht.cross_entropy_op(logits, ht.relu_op(labels) if computed else labels)
    executor = ht.Executor([ht.optim.SGDOptimizer(1).minimize(loss)], ctx=GPU)
    with pytest.raises(ht.LabelError, match=r"got 2\.5"):
        executor.run(feed_dict={labels: ht.array([0, 1, 2.5], GPU)})
    assert (executor.state_dict()["logits"] == np.eye(3)).all()
    executor.run(feed_dict={labels: ht.array([0, 1, 2], GPU)})
    assert (executor.state_dict()["logits"].diagonal() > 1).all()


@pytest.mark.parametrize("dtype", [F32, np.float64])
@pytest.mark.parametrize("size", [3, 9000])
@pytest.mark.parametrize("use", ["feed", "load"])
def test_another_librarys_array_is_held_until_the_device_has_read_it(simulated, use, size, dtype):
    x, w = ht.placeholder_op("x"), ht.init.zeros((size,), name="w")
    executor = ht.Executor([x + w], ctx=GPU)
    zeros, lent = ht.array(np.zeros(size), GPU), simulated.cupy.asarray(np.ones(size, dtype))
    executor.run(feed_dict={x: zeros})
    memory = weakref.ref(lent._array)
    if use == "load":
        executor.load_dict({"w": DLPackOnly(lent)})
    (value,) = executor.run(feed_dict={x: DLPackOnly(lent) if use == "feed" else zeros})
    del lent
    assert memory() is not None
    assert (value.asnumpy() == 1).all()
    assert memory() is None


def test_values_in_the_arena_are_aligned_to_256_bytes(gpu):
    model = Training(ctx=GPU)
    model.step()
    values = [v for s in model.executor.plan("train").steps for v in (*s.results, s.scratch) if v]
    offsets = {value.offset for value in values}
    assert len(offsets) > 10 and not any(offset % 256 for offset in offsets)


def test_the_simulator_poisons_freed_memory(simulated):
    array = simulated.cupy.asarray(np.ones(4, F32))
    stale = np.ctypeslib.as_array(
        (np.ctypeslib.as_ctypes_type(F32) * 4).from_address(array.data.ptr)
    )
    assert (stale == 1).all()
    del array
    assert np.isnan(stale).all()


def test_out_of_memory(gpu):
    total = gpu.cupy.cuda.runtime.memGetInfo()[1]
    with pytest.raises(ht.OutOfMemoryError, match="gpu:0 is out of memory"):
        ht.empty((total,), GPU)
    x = ht.placeholder_op("x")
    with pytest.raises(ht.OutOfMemoryError, match="gpu:0 has"):
        ht.Executor([x + 1], ctx=GPU).plan(feed_shapes={x: (total,)})


def test_running_out_of_memory_later_loses_nothing(simulated):
    model = Training(ctx=GPU)
    simulated.state.largest_allocation = 2**15
    with pytest.raises(ht.OutOfMemoryError, match="32,768 of .* are free"):
        model.step()
    simulated.state.largest_allocation = 2**30
    simulated.cudnn.statuses["ConvolutionBackwardFilter"] = 4004
    with pytest.raises(ht.OutOfMemoryError, match="Conv2dGradientOfFilterOp.*out of memory"):
        model.step()
    simulated.cudnn.statuses.clear()
    assert float(model.step()) == float(Training(ctx=GPU).step())


@pytest.mark.slow
def test_true_float32_unless_tf32_is_allowed(gpu):
    images, filters = (32, 64, 16, 16), (64, 64, 3, 3)
    (x, w, dy), feeds = slots(normal(*images), normal(*filters, seed=1), normal(*images, seed=2))
    rows = ht.array_reshape_op(x, (512, -1))
    nodes = [ht.conv2d_op(x, w, 1), ht.matmul_op(rows, rows, trans_B=True)]
    nodes += ht.gradients(nodes[0], [x, w], dy)
    want, _ = run(nodes, feeds, backends=["numpy"])
    exact, rounded = (run(nodes, feeds, ctx=GPU, allow_tf32=flag)[0] for flag in (False, True))
    assert max(map(error, exact, want)) < 4e-5
    # Rounding both operands moves a product by at most one epsilon.
    assert max(map(error, rounded, want)) < TF32_EPSILON
    assert error(rounded[1], want[1]) > 4 * error(exact[1], want[1])
    if not gpu.real:  # a real search may find an algorithm without TF32 to be the fastest
        assert min(error(rounded[i], want[i]) for i in (0, 2, 3)) > 4e-5
        calls = [(a.convDesc.mathType, a.algo) for n, a in gpu.cudnn.calls if n.startswith("Conv")]
        assert calls == [(3, 1)] * 3 + [(1, 7)] * 3  # FMA_MATH, then the fastest with tensor cores
