"""Runs on every rank: `mpiexec -n 3 python checks.py DIRECTORY [check ...]`.

Each check compares this rank with one process that works on the joined batch. One that fails ends
the job; one that passes leaves a file, which tests/dist/test_distributed.py looks for.
"""

import os
import sys
import warnings
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from ranks import gpu_doubles
from resnet import resnet
from support import CPU_BACKENDS, backends_of, error, run, slots

import hetu_bn as ht

CHECKS = {}
TOGETHER = {"comm_mode": "AllReduce"}


def check(*variants):
    def register(function):
        for variant in variants or [None]:
            name = function.__name__ + (f"[{variant}]" if variant else "")
            CHECKS[name] = function, [variant] if variant else []
        return function

    return register


def everyones(value):
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(value)


def rows(sizes):
    """This rank's rows of the joined batch."""
    ends = np.cumsum([0, *sizes[: ht.dist.nrank()]])
    return slice(ends[ht.dist.rank()], ends[ht.dist.rank() + 1]), ends[-1]


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def op_counts(executor, name="default"):
    return Counter(step.op_type for step in executor.plan(name).steps)


def assert_same_state(executor, alone, tolerance):
    got, exact = executor.state_dict(), alone.state_dict()
    assert got.keys() == exact.keys()
    for name in exact:
        assert error(got[name], exact[name]) < tolerance, name
    assert len({b"".join(v.tobytes() for v in state.values()) for state in everyones(got)}) == 1


def train_resnet(sizes, steps=4, **options):
    mine, total = rows(sizes)
    x, labels, weight = (ht.placeholder_op(name) for name in ("x", "labels", "weight"))
    logits = resnet(x, blocks=1, widths=(8, 16, 96), sync=True)
    loss = ht.reduce_sum_op(ht.softmaxcrossentropy_sparse_op(logits, labels), None) * weight
    nodes = [
        ht.dist.all_reduce_op(loss, mean=True),
        ht.optim.MomentumOptimizer(0.02).minimize(loss),
    ]
    executor = ht.Executor(nodes, seed=ht.dist.rank(), **TOGETHER, **options)
    alone = ht.Executor(nodes, seed=0, **options)
    for step in range(steps):
        images, classes = normal(total, 3, 8, 8, seed=step), (np.arange(total) + step) % 10
        feeds = {x: images[mine], labels: classes[mine], weight: [ht.dist.nrank() / total]}
        got = executor.run(feed_dict=feeds)[0]
        exact = alone.run(feed_dict={x: images, labels: classes, weight: [1 / total]})[0]
        assert error(got, exact) < 1e-4
    assert_same_state(executor, alone, 1e-4)
    return executor, alone


@check()
def resnet_matches_one_process_and_keeps_its_fused_kernels():
    executor, alone = train_resnet([4, 4, 4])
    ours, theirs = op_counts(executor), op_counts(alone)
    layers = theirs["BatchNormOp"]
    assert ours["AllGatherStatisticsOp"] == layers == 9
    assert ours["AllReduceOp"] == layers + 1  # and the loss
    for fused_away in ("ReluOp", "ReluGradientOp", "AddOp"):
        assert ours[fused_away] == theirs[fused_away]
    assert not ours["ReluOp"]
    for op_type in ("BatchNormOp", "BatchNormGradientOp"):
        assert backends_of(executor, op_type) == {"numba"}
    order = [step.op_type for step in executor.plan().steps]
    assert ours["AllReduceStartOp"] == ours["AllReduceWaitOp"] > 1
    in_flight = order[order.index("AllReduceStartOp") : order.index("AllReduceWaitOp")]
    assert "Conv2dGradientOfFilterOp" in in_flight
    assert "MPI" in str(executor.plan())


@check(*CPU_BACKENDS, "unoptimized", "guarded")
def resnet_with_an_empty_shard_matches_one_process(variant):
    options = {"unoptimized": {"optimize": False}, "guarded": {"check_numerics": True}}
    executor, _ = train_resnet([7, 0, 1], 3, **options.get(variant, {"backends": [variant]}))
    if variant in CPU_BACKENDS and executor.rank == 0:
        assert backends_of(executor, "BatchNormGradientOp") == {variant}


@check(*CPU_BACKENDS)
def shards_of_one_three_and_no_values(backend):
    joined = np.float32([[0], [2], [4], [6]])
    mine, _ = rows([1, 3, 0])
    results = []
    for part, options in [(mine, TOGETHER), (slice(None), {})]:
        (x, dy), feeds = slots(joined[part], normal(4, 1, dtype=np.float32)[part])
        y = ht.batch_normalization_op(x, None, None, sync=True)
        nodes = [y.save_mean, y.save_var, y, *ht.gradients(y, [x], dy)]
        results.append(run(nodes, feeds, inference=False, backends=[backend], **options))
    ((mean, var, y, dx), executor), ((_, _, exact_y, exact_dx), _) = results
    assert (float(mean), float(var)) == (3, 5)
    assert error(y, exact_y[mine]) < 1e-6 and error(dx, exact_dx[mine]) < 1e-6
    running = executor.state_dict()
    assert running["batchnorm_running_mean"] == pytest.approx(0.3)
    assert running["batchnorm_running_var"] == pytest.approx(0.9 + 0.1 * 5 * 4 / 3)


@check()
def large_means_constants_and_no_data_at_all():
    mine, total = rows([5, 1, 9])
    data = 1e4 + normal(total, 2, 8, 8, dtype=np.float32)
    data[:, 1] = 100.1
    (x,), feeds = slots(data[mine])
    y = ht.batch_normalization_op(x, None, None, sync=True, training=True)
    (got, var), executor = run([y, y.save_var], feeds, **TOGETHER)
    first = data[:, 0].astype(np.float64)
    assert error(got[:, 0], ((first - first.mean()) / np.sqrt(first.var() + 1e-5))[mine]) < 1e-6
    assert var[1] == 0 and not got[:, 1].any()
    before = executor.state_dict()
    executor.run(feed_dict={x: data[:0]})
    assert all((executor.state_dict()[name] == before[name]).all() for name in before)


@check("numba", "numpy", "masked")
def three_orders_match_primitive_ops_on_the_joined_batch(variant, backend=None, ctx=None):
    sizes = [3, 1, 0] if variant == "numpy" else [2, 4, 3]
    (mine, count), rank, ranks = rows(sizes), ht.dist.rank(), ht.dist.nrank()
    data, weights = normal(count, 3, 4) - 2, normal(count, 3, 4, seed=1)
    kept = (normal(count, 1, 4, seed=2) > -0.5) | (variant != "masked")
    start = normal(2, 3, 1, seed=3)

    def orders(loss, wrt):
        found = []
        for _ in range(3):
            found.append(ht.gradients(loss, wrt))
            loss = ht.sum_op([ht.reduce_sum_op(ht.tanh_op(g / 9 + 0.3), None) for g in found[-1]])
        return [grad for grads in found for grad in grads]

    def parameters():
        return [ht.Variable("p", value, dtype=np.float64) for value in start]

    (x, mask), feeds = slots(data[mine], kept[mine].astype(np.float64))
    scale, bias = parameters()
    mask = mask if variant == "masked" else None
    y = ht.batch_normalization_op(x, scale, bias, sync=True, mask=mask)
    (weight,), more = slots(weights[mine])
    loss = ht.reduce_sum_op(ht.tanh_op(y) * weight, None)
    nodes = orders(loss, [x, scale, bias])
    backend = backend or ("numpy" if variant == "numpy" else "numba")
    got, _ = run(nodes, feeds | more, backends=[backend], ctx=ctx, **TOGETHER)
    _, second = run(nodes[3:6], feeds | more, backends=[backend], ctx=ctx, **TOGETHER)
    assert backends_of(second, "BatchNormDoubleGradientOp") == {backend}
    assert op_counts(second)["AllReduceSecondOrderOp"] == 1

    # One process, with a copy of the parameters for each shard.
    (x,), feeds = slots(data)
    centered = x - ht.reduce_sum_op(x * kept, [0, 2], True) / kept.sum()
    var = ht.reduce_sum_op(centered * centered * kept, [0, 2], True) / kept.sum()
    copies, owner = [parameters() for _ in range(ranks)], np.repeat(range(ranks), sizes[:ranks])
    y = ht.sum_op(
        [
            (centered * ht.rsqrt_op(var + 1e-5) * s + b) * (owner == r).reshape(-1, 1, 1)
            for r, (s, b) in enumerate(copies)
        ]
    )
    loss = ht.reduce_sum_op(ht.tanh_op(y) * weights, None)
    exact, _ = run(orders(loss, [x, *sum(copies, [])]), feeds)
    for order in range(3):
        dx, *others = exact[order * (1 + 2 * ranks) :][: 1 + 2 * ranks]
        for ours, theirs in zip(
            got[3 * order :], [dx[mine], *others[2 * rank :][:2]], strict=False
        ):
            assert error(ours, theirs) < 1e-9, order + 1


@check()
def gradients_through_the_saved_statistics():
    mine, total = rows([2, 3, 0])
    results = []
    for part, options, copies in [(mine, TOGETHER, 1), (slice(None), {}, ht.dist.nrank())]:
        (x,), feeds = slots(normal(total, 3)[part])
        y = ht.batch_normalization_op(x, None, None, sync=True, training=True)
        loss = y.save_mean * y.save_var * copies
        results.append(run(ht.gradients(loss, [x]), feeds, **options)[0][0])
    assert error(results[0], results[1][mine]) < 1e-12


@check("float16", "bfloat16", "inplace", "inplace_at_zero_scale", "computed_scale")
def leaky_channels_last_layer_trains(variant):
    dtype = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}.get(variant, np.float32)
    mine, total = rows([5, 0, 2])
    x, weight = ht.placeholder_op("x", dtype=dtype), ht.placeholder_op("weight")
    scale = ht.Variable("scale", [-1, 2 * (variant == "inplace"), 0.5])
    shift, bias = ht.init.ones((4, 3), name="shift"), ht.Variable("bias", [0.1, 0.2, -0.3])
    hidden = x * ht.cast_op(shift, dtype)
    scale = scale * 2 if variant == "computed_scale" else scale
    layer = {"data_format": "NLC", "sync": True, "inplace": dtype == np.float32}
    y = ht.leaky_relu_op(ht.batch_normalization_op(hidden, scale, bias, **layer), 0.2)
    loss = ht.reduce_sum_op(ht.cast_op(y, np.float32) ** 2, None) * weight
    nodes = [ht.optim.SGDOptimizer(0.001).minimize(loss)]
    executor, alone = ht.Executor(nodes, **TOGETHER), ht.Executor(nodes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*too close to 0")
        for step in range(3):
            data = normal(total, 4, 3, seed=step)
            executor.run(feed_dict={x: data[mine], weight: [ht.dist.nrank()]})
            alone.run(feed_dict={x: data, weight: [1]})
    assert_same_state(executor, alone, 1e-5 if dtype == np.float32 else ml_dtypes.finfo(dtype).eps)
    inverted = [s for s in executor.plan().steps if getattr(s.op, "inverted", False)]
    assert bool(inverted) == (variant == "inplace")


@check()
def unsynchronised_and_frozen_layers_stay_local():
    (x,), feeds = slots(normal(4, 2, seed=ht.dist.rank()))
    local = ht.batch_normalization_op(x, None, None, training=True)
    frozen = ht.batch_normalization_op(x, None, None, sync=True, training=False)
    nodes = [local.save_mean, *ht.gradients(frozen, [x])]
    (mean, _), executor = run(nodes, feeds, **TOGETHER)
    assert error(mean, feeds[x].mean(0)) < 1e-12
    assert "MPI" not in str(executor.plan())


@check()
def all_reduce_sums_averages_and_is_differentiable():
    rank, ranks = ht.dist.rank(), ht.dist.nrank()
    every = normal(ranks, 2, 3)
    (x, count, half), feeds = slots(every[rank], np.int64([2**60 + rank]), np.float16([60000]))
    total = ht.dist.all_reduce_op(ht.transpose_op(x))
    (grad,) = ht.gradients(total * total * ht.transpose_op(x), [x])
    nodes = [total, grad, ht.dist.all_reduce_op(count), ht.dist.all_reduce_op(half, mean=True)]
    (total, grad, count, half), _ = run(nodes, feeds, **TOGETHER)
    assert error(total, every.sum(0).T) < 1e-14 and error(grad, 3 * every.sum(0) ** 2) < 1e-14
    assert count.item() == ranks * 2**60 + sum(range(ranks))
    (short,), feeds = slots(np.int16([rank]))
    assert run([ht.dist.all_reduce_op(short)], feeds, **TOGETHER)[0][0] == sum(range(ranks))
    assert half.dtype == np.float16 and half.item() == 60000


@check()
def first_values_come_from_rank_0():
    rank = ht.dist.rank()
    given, drawn = ht.Variable("given", [rank + 7.0]), ht.init.random_normal((3,), name="drawn")
    executor = ht.Executor([given, drawn], dist_strategy=ht.dist.DataParallel("allreduce"))
    values = [value.asnumpy().tolist() for value in executor.run()]
    assert values[0] == [7] and everyones(values) == [values] * ht.dist.nrank()
    assert (executor.rank, executor.local_rank) == (rank, rank)
    assert executor.config.nrank == len(everyones(None))
    # Variables that come later, through another executor or a run's own list.
    late, later = (ht.Variable(name, [rank + 1.0]) for name in ("late", "later"))
    sharing = ht.Executor([ht.optim.SGDOptimizer(1).minimize(late * late)], executor.config)
    sharing.run()
    executor.run(eval_node_list=[ht.optim.SGDOptimizer(1).minimize(later * later)])
    assert sharing.state_dict()["late"] == executor.state_dict()["later"] == -1
    if rank == 0:  # evaluating needs no other rank
        assert float(ht.Executor([given * 2], executor.config).run()[0]) == 14


@check()
def gradients_of_several_types_and_optimizers_are_averaged():
    (x,), feeds = slots(np.float64([ht.dist.rank()]))
    types = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.float32]
    weights = [ht.init.zeros((2,), name=f"w{i}", dtype=dtype) for i, dtype in enumerate(types)]
    loss = ht.sum_op([w * x for w in weights])
    lists = weights[:4], weights[4:]
    _, executor = run(
        [ht.optim.SGDOptimizer(1).minimize(loss, v) for v in lists], feeds, **TOGETHER
    )
    for value in executor.state_dict().values():
        assert value.tolist() == [-(ht.dist.nrank() - 1) / 2] * 2


@check()
def loaders_share_the_data_out_evenly():
    loader = ht.dataloader_op([ht.Dataloader(np.arange(25), 4, shuffle=True, drop_last=False)])
    executor = ht.Executor([loader], **TOGETHER)
    batches = [executor.run()[0].asnumpy().tolist() for _ in range(executor.get_batch_num())]
    assert len(set(everyones(tuple(map(len, batches))))) == 1
    seen = sum(everyones(sum(batches, [])), [])
    assert len(seen) == len(set(seen)) == 24


@check()
def loaders_of_tuples_share_out_and_resume_with_metadata():
    pairs = [([float(i)], i) for i in range(12)]
    nodes = ht.dataloader_op([ht.Dataloader(pairs, 1, shuffle=True, prefetch=1)])
    executor = ht.Executor(nodes, **TOGETHER)
    executor.save("pairs", metadata=ht.dist.rank())
    epoch = [[int(part) for part in executor.run()] for _ in range(executor.get_batch_num())]
    assert sorted(sum(everyones(epoch), [])) == [[i, i] for i in range(12)]
    assert executor.load("pairs") == 0
    assert [int(part) for part in executor.run()] == epoch[0]


@check()
def each_rank_draws_its_own_dropout_masks(ctx=None):
    (x,), feeds = slots(np.ones(64, np.float32))
    y = ht.dropout_op(x, 0.5)
    (mask, grad), executor = run([y, *ht.gradients(y, [x])], feeds, ctx=ctx, **TOGETHER)
    again = executor.run(feed_dict=feeds)[0].asnumpy()
    assert (mask == grad).all()
    (noise,), _ = run([ht.normal_sample_op(x, 0, 1)], feeds, ctx=ctx, **TOGETHER)
    draws = sum(everyones([mask.tobytes(), again.tobytes(), noise.tobytes()]), [])
    assert len(set(draws)) == 3 * ht.dist.nrank()


@check()
def ranks_divide_the_cores():
    nodes = [ht.init.ones((1,))]
    cores = ht.Executor(nodes).plan().options.threads
    assert ht.Executor(nodes, **TOGETHER).plan().options.threads == max(cores // ht.dist.nrank(), 1)
    assert ht.Executor(nodes, num_threads=2, **TOGETHER).plan().options.threads == 2


@check()
def a_checkpoint_goes_on_at_another_number_of_ranks():
    rank, ranks = ht.dist.rank(), ht.dist.nrank()

    def trainer(batch, steps, **options):
        x = ht.dataloader_op([ht.Dataloader(normal(30, 3), batch, shuffle=True)])
        y = ht.batch_normalization_op(x, ht.init.ones((3,), name="w"), None, sync=True)
        loss = ht.reduce_mean_op(ht.tanh_op(y + x * ht.init.random_normal((3,), name="v")), None)
        executor = ht.Executor([ht.optim.MomentumOptimizer(0.1).minimize(loss)], **options)
        for _ in range(steps):
            executor.run()
        return executor

    together, alone = trainer(6 // ranks, 2, seed=1, **TOGETHER), trainer(6, 0)
    together.save(".", f"saved by {rank}")
    together.load(".", "saved by 0")
    assert [path.name for path in Path().glob("saved by *")] == ["saved by 0"]
    alone.load(".", "saved by 0")
    for _ in range(2):
        alone.run()
    alone.save(".", f"alone {rank}")
    resumed = trainer(6 // ranks, 0, **TOGETHER)
    resumed.load(".", "alone 0")
    for _ in range(3):
        resumed.run()
    assert_same_state(resumed, trainer(6, 7, seed=1), 1e-5)
    with pytest.raises(ht.DistributedError, match="checksum"):
        resumed.load(".", "alone 0" if rank else "saved by 0")


def recipe(batch, steps, accumulate=3, **options):
    """Two groups of parameters, one of them clipped, and a moving average."""
    x = ht.dataloader_op([ht.Dataloader(normal(30, 3), batch, shuffle=True, prefetch=1)])
    w, b = ht.init.random_normal((3,), name="w"), ht.Variable("b", 0.5)
    loss = ht.reduce_mean_op((x * w + b) ** 2, None)
    nodes = [
        ht.optim.SGDOptimizer(1, momentum=0.5).minimize(
            loss, [w], clip_norm=0.01, accumulate=accumulate
        ),
        ht.optim.SGDOptimizer(0.1).minimize(loss, [b], accumulate=accumulate),
        ht.optim.MovingAverage([w, b], 0.5).update,
    ]
    executor = ht.Executor(nodes, seed=1, **options)
    for _ in range(steps):
        executor.run()
    return executor


@check("numba", "numpy")
def clipping_sees_the_average_and_accumulation_communicates_once(backend):
    batch, options = 6 // ht.dist.nrank(), {"backends": [backend], **TOGETHER}
    assert_same_state(recipe(batch, 2, 1, **options), recipe(6, 2, 1), 1e-5)
    executor, communicated = recipe(batch, 0, **options), []
    for _ in range(6):
        executor.run()
        communicated.append(any(step.implementation == "MPI" for step in executor.plan().steps))
    assert communicated == [False, False, True] * 2
    assert_same_state(executor, recipe(6, 6), 1e-5)


@check()
def one_ranks_infinite_gradient_skips_the_update_on_all():
    w, (x,), feeds = ht.Variable("w", [1.0]), *slots(np.float32([np.inf if ht.dist.rank() else 1]))
    with pytest.warns(RuntimeWarning, match="update is skipped"):
        _, executor = run([ht.optim.SGDOptimizer().minimize(w * x, clip_norm=1)], feeds, **TOGETHER)
    assert executor.state_dict()["w"] == 1


@check()
def a_checkpoint_holds_every_ranks_accumulated_gradients():
    batch = 6 // ht.dist.nrank()
    unbroken, resumed, alone = (
        recipe(batch, 5, **TOGETHER),
        recipe(batch, 0, **TOGETHER),
        recipe(6, 0),
    )
    unbroken.save(".", "accumulating")
    resumed.load(".", "accumulating"), alone.load(".", "accumulating")
    np.testing.assert_equal(resumed.state_dict(), unbroken.state_dict())
    for executor in (unbroken, resumed, alone):
        executor.run()
    np.testing.assert_equal(resumed.state_dict(), unbroken.state_dict())
    assert_same_state(resumed, alone, 1e-5)
    if ht.dist.rank() == 0:  # right after an update, it needs no other rank
        unbroken.save(".", "updated")
    unbroken.run(), unbroken.run()
    with pytest.raises(ht.DistributedError, match="rank 0 is about to save .* takes all ranks"):
        unbroken.run() if ht.dist.rank() else unbroken.save(".", "never")


@check("shape", "op", "eps", "constant", "loader", "rate", "name", "longer")
def graphs_that_differ_are_refused(what):
    def pick(name, usual, odd):
        return odd if name == what and ht.dist.rank() == 1 else usual

    x = ht.dataloader_op([ht.Dataloader(np.ones((pick("loader", 12, 18), 2)), 2)])
    y = ht.batch_normalization_op(x, None, None, eps=pick("eps", 1e-5, 1e-3))
    y = pick("op", ht.relu_op, ht.tanh_op)(y) * np.array([1, pick("constant", 2, 3)])
    loss = y * ht.init.ones(pick("shape", (2,), (1, 2)), name=pick("name", "w", "v"))
    nodes = [ht.optim.SGDOptimizer(pick("rate", 0.1, 0.2)).minimize(loss)]
    with pytest.raises(ht.DistributedError, match="(?s)same graph.*rank 0.*rank 1"):
        ht.Executor(nodes + pick("longer", [], [loss]), **TOGETHER)


@check()
def runs_that_differ_are_refused_and_change_nothing():
    rank, x = ht.dist.rank(), ht.placeholder_op("x")
    steps = {n: [ht.optim.SGDOptimizer(1).minimize(ht.init.ones((1,), name=n))] for n in "ab"}
    executor = ht.Executor({**steps, "sum": [ht.dist.all_reduce_op(x)]}, **TOGETHER)
    with pytest.raises(ht.DistributedError, match="(?s)gradients of a.*gradients of b"):
        executor.run("ab"[rank % 2])
    with pytest.raises(ht.DistributedError, match=r"(?s)\(1,\).*\(2,\)"):
        executor.run("sum", feed_dict={x: np.ones(1 + rank)})
    if rank == 1:  # a run that fails before it has counted on the others may be tried again
        with pytest.raises(ht.FeedError):
            executor.run("sum")
    executor.run("a")
    assert {name: v.item() for name, v in executor.state_dict().items()} == {"a": 0, "b": 1}


@check("nccl", "one_rank_lacks_nccl", "one_gpu_for_all")
def simulated_gpus_match_one_process(variant):
    rank = ht.dist.rank()
    has_nccl = variant != "one_rank_lacks_nccl" or rank != 1
    with gpu_doubles.installed(rank, ht.dist.nrank(), has_nccl):
        device = ht.gpu(0 if variant == "one_gpu_for_all" else ht.dist.local_rank())
        executor, _ = train_resnet([3, 1, 0], 2, ctx=device)
        if variant != "one_gpu_for_all":
            three_orders_match_primitive_ops_on_the_joined_batch("masked", "cupy", device)
            each_rank_draws_its_own_dropout_masks(device)
    assert backends_of(executor, "BatchNormGradientOp") == {"cupy"}
    libraries = {s.implementation for s in executor.plan().steps if s.op_type.startswith("All")}
    assert libraries == {"NCCL" if variant == "nccl" else "MPI"}
    assert bool(op_counts(executor)["TransferOp"]) == (variant != "nccl")


def needs_missing_tool(name):
    return name.startswith("simulated_gpus") and gpu_doubles.why_unusable()


def main(directory, *names):
    warnings.simplefilter("error")
    os.chdir(directory)
    for name in names or CHECKS:
        function, arguments = CHECKS[name]
        if needs_missing_tool(name):
            continue
        function(*arguments)
        Path(f"{name} passed on rank {ht.dist.rank()}").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
