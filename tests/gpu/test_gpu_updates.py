"""Optimizers, clipping, accumulation, assignment and moving averages on a GPU."""

import ml_dtypes
import numpy as np
import pytest
from support import error

import hetu_bn as ht

GPU = ht.gpu(0)
# Empty, within one block, and over several; with and without whole packs.
SIZES = [3, 0, 5000, 2048, 1, 9001]
LIMITS = {np.float32: 1e-5, np.float64: 1e-12, np.float16: 4e-3, ml_dtypes.bfloat16: 3e-2}
OPTIMIZERS = {
    "sgd": lambda: ht.optim.SGDOptimizer(0.1, l2reg=0.01),
    "momentum": lambda: ht.optim.MomentumOptimizer(0.1),
    "nesterov": lambda: ht.optim.MomentumOptimizer(0.1, nesterov=True),
    "adagrad": lambda: ht.optim.AdaGradOptimizer(0.1, 0.5),
    "adam": lambda: ht.optim.AdamOptimizer(0.1),
    "amsgrad": lambda: ht.optim.AdamOptimizer(0.3, beta2=0.5, amsgrad=True),
    "adamw": lambda: ht.optim.AdamWOptimizer(0.1, weight_decay=0.2),
    "rmsprop": lambda: ht.optim.RMSPropOptimizer(0.01),
    "lamb": lambda: ht.optim.LambOptimizer(0.1),
}


def weights_and_loss(dtype=np.float32, sizes=SIZES):
    weights = [ht.init.random_uniform((size,), 1, 2, dtype=dtype) for size in sizes]
    return weights, ht.sum_op([ht.reduce_sum_op(w * w, None) for w in weights])


def steps_after_agreeing(nodes, limit=1e-5, runs=3, **options):
    """The GPU's last plan. Some runs there must leave the variables as they do on NumPy."""
    states = []
    for where in ({"backends": ["numpy"]}, {"ctx": GPU, **options}):
        executor = ht.Executor(nodes, seed=0, **where)
        for _ in range(runs):
            executor.run()
        states.append(executor.state_dict())
    assert list(states[0]) == list(states[1])
    for key, want in states[0].items():
        assert error(states[1][key], want) < limit, key
    steps = executor.plan().steps
    assert "reference" not in {step.implementation for step in steps}
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fused_optimizer(gpu, name, dtype, optimize):
    update = OPTIMIZERS[name]().minimize(weights_and_loss(dtype)[1])
    steps = steps_after_agreeing([update], LIMITS[dtype], optimize=optimize)
    (step,) = [step for step in steps if step.op_type == "UpdateOp"]
    assert step.backend == "cupy" and step.implementation
    assert step.phase == ("commit" if optimize else "run")


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.slow
def test_clipping_and_accumulation(gpu, accumulate):
    optimizer, (_, loss) = OPTIMIZERS["momentum"](), weights_and_loss()
    update = optimizer.minimize(loss, clip_norm=30, accumulate=accumulate)
    steps = steps_after_agreeing([update], runs=4)
    assert {s.backend for s in steps if s.op_type in ("SquaredNormsOp", "ClippedUpdateOp")} == {
        "cupy"
    }


def test_the_norms_of_many_gradients_take_as_many_launches_as_those_of_two(simulated):
    counts = []
    for sizes in ([8, 8192], [8, 8192] * 5):
        weights, _ = weights_and_loss(sizes=sizes)
        update = ht.optim.SGDOptimizer().apply_gradients([(w, w) for w in weights], clip_norm=1)
        simulated.state.launches.clear()
        ht.Executor([update], ctx=GPU).run()
        counts.append(len(simulated.state.launches))
    assert counts[0] == counts[1]


def test_a_gradient_that_is_not_finite_skips_a_clipped_update(gpu_at_any_pace):
    w, x = ht.init.ones((3,), name="w"), ht.placeholder_op("x")
    update = ht.optim.SGDOptimizer(1).minimize(ht.reduce_sum_op(w * x, None), clip_norm=1)
    executor = ht.Executor([update], ctx=GPU)
    with pytest.warns(Warning, match="clip_norm"):
        executor.run(feed_dict={x: [1, np.inf, 1]})
        assert executor.state_dict()["w"].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_assignment_and_moving_averages(gpu):
    weights, loss = weights_and_loss()
    total = ht.Variable("total", [0.0], trainable=False)
    nodes = [OPTIMIZERS["sgd"]().minimize(loss), ht.assign_op(total, total + loss)]
    steps = steps_after_agreeing([*nodes, ht.optim.MovingAverage(weights, 0.5).update])
    assert {s.backend for s in steps if s.op_type in ("WriteOp", "AverageOp")} == {"cupy"}


def scaled_model(accumulate):
    x, w = ht.placeholder_op("x"), ht.init.zeros((2, 2), name="w")
    with ht.autocast("float16"):
        loss = (x @ w).sum() * 2.0**-28
    update = ht.optim.SGDOptimizer(1).minimize(loss, accumulate=accumulate)
    return x, ht.Executor([update], ctx=GPU)


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_loss_scaling(gpu, accumulate):
    x, executor = scaled_model(accumulate)
    for value in [np.inf] * accumulate + [3] * accumulate:
        executor.run(feed_dict={x: [[value, 1]]})
    state = executor.state_dict()
    assert (state["w"] * 2**28).tolist() == [[-3, -3], [-1, -1]] and state["loss_scale"] == 2**15
    assert {s.backend for s in executor.plan().steps if s.op_type == "RescaleOp"} == {"cupy"}


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_loss_scaling_does_not_wait_for_the_device(simulated, accumulate):
    x, executor = scaled_model(accumulate)
    simulated.state.prompt = True
    for _ in range(4):
        executor.run(feed_dict={x: [[1, 1]]})
    waits = simulated.state.waits
    for value in 1, np.inf, 1, 1:
        executor.run(feed_dict={x: [[value, 1]]})
    assert simulated.state.waits == waits
