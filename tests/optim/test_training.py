"""Optimizers, schedulers and initializers."""

import math

import numpy as np
import pytest
from support import backends_of, error

import hetu_bn as ht
from hetu_bn import init, lr, optim

START = np.linspace(-1, 2, 70)
GRADIENTS = np.random.default_rng(0).normal(size=(6, 70)) * [[4], [1], [0.1], [0.1], [2], [0]]
RATES = [0.1, 0.1, 0.05, 0.05, 0.025, 0.025]


# Each rule once more, written apart from the package: (p, g, rate, step, state) to the next p.
def sgd(p, g, rate, step, state):
    return p - rate * g


def momentum(p, g, rate, step, state):
    state["v"] = 0.8 * state.get("v", 0) - rate * g
    return p + state["v"]


def nesterov(p, g, rate, step, state):
    state["v"] = 0.8 * (state.get("v", 0) - rate * g)
    return p + state["v"] - rate * g


def adagrad(p, g, rate, step, state):
    state["sum"] = state.get("sum", 0.3) + g**2
    return p - rate * g / (state["sum"] ** 0.5 + 0.01)


def adam(p, g, rate, step, state, keep=lambda highest, v: v):
    state["m"] = 0.7 * state.get("m", 0) + 0.3 * g
    state["v"] = 0.6 * state.get("v", 0) + 0.4 * g**2
    state["used"] = keep(state.get("used", 0), state["v"])
    spread = (state["used"] / (1 - 0.6**step)) ** 0.5 + 0.01
    return p - rate * state["m"] / (1 - 0.7**step) / spread


def amsgrad(*arguments):
    return adam(*arguments, keep=np.maximum)


def adamw(p, g, rate, step, state):
    return adam(p * (1 - rate * 0.2), g, rate, step, state)


RULES = {
    sgd: lambda rate: optim.SGDOptimizer(rate, 0.05),
    momentum: lambda rate: optim.MomentumOptimizer(rate, 0.8, False, 0.05),
    nesterov: lambda rate: optim.MomentumOptimizer(rate, 0.8, True, 0.05),
    adagrad: lambda rate: optim.AdaGradOptimizer(rate, 0.3, 0.01, 0.05),
    adam: lambda rate: optim.AdamOptimizer(rate, 0.7, 0.6, 0.01, 0.05),
    amsgrad: lambda rate: optim.AMSGradOptimizer(rate, 0.7, 0.6, 0.01, 0.05),
    adamw: lambda rate: optim.AdamWOptimizer(rate, 0.7, 0.6, 0.01, 0.2),
}


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-6), (np.float64, 1e-14)])
@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize("rule", RULES)
def test_each_optimizers_rule(rule, backend, dtype, tolerance):
    parts = [ht.Variable("p", part, dtype=dtype) for part in (START[:3], START[3:])]
    slope, schedule = ht.placeholder_op("slope", dtype=dtype), lr.StepScheduler(0.1, 2, 0.5)
    loss = ht.reduce_sum_op(ht.concatenate_op(parts) * slope, None)
    executor = ht.Executor([RULES[rule](schedule).minimize(loss)], backends=[backend, "numpy"])
    p, state = START, {}
    for step, (g, rate) in enumerate(zip(GRADIENTS, RATES, strict=True), 1):
        schedule.step()
        assert executor.run(feed_dict={slope: g}) == [None]
        p = rule(p, g if rule is adamw else g + 0.05 * p, rate, step, state)
        got = executor.state_dict()
        assert error(np.concatenate([got["p"], got["p:1"]]), p) < tolerance
    assert backends_of(executor, "UpdateOp") == {backend}


def test_only_the_chosen_variables_move():
    a, b = ht.Variable("a", [1.0]), ht.Variable("b", [1.0])
    loss = a * b * ht.Variable("fixed", [1.0], trainable=False)
    for var_list, expected in [(None, [0.5, 0.5, 1]), ([b], [1, 0.5, 1])]:
        executor = ht.Executor([optim.SGDOptimizer(0.5).minimize(loss, var_list)])
        executor.run()
        assert [value.item() for value in executor.state_dict().values()] == expected


@pytest.mark.parametrize(
    "schedule, rates",
    [
        (lambda: lr.FixedScheduler(0.5), [0.5] * 3),
        (lambda: lr.StepScheduler(8, 2, 0.5, ending=1.5), [8, 8, 4, 4, 2, 2, 1.5, 1.5, 1.5]),
        (lambda: lr.MultiStepScheduler(8, [1, 4], 0.5), [8, 4, 4, 4, 2, 2]),
        (lambda: lr.ExponentialScheduler(8, 0.5, ending=1.5), [8, 4, 2, 1.5, 1.5]),
        (lambda: lr.CosineScheduler(4, 3), [4, 3, 1, 0, 0]),
        (lambda: lr.CosineScheduler(5, 5, warmup_steps=2, ending=1), [2.5, 5, 5, 4, 2, 1, 1]),
        (lambda: lr.CosineScheduler(4, 2, warmup_steps=2), [2, 4, 0]),
    ],
)
def test_schedules(schedule, rates):
    schedule = schedule()
    assert schedule.get() == rates[0]
    for rate in rates:
        assert schedule.step() == schedule.get() == pytest.approx(rate, abs=1e-15)


@pytest.mark.parametrize(
    "options, values, rates",
    [
        ({}, [1, 2, 2, 2, 2, 2, 2], [8, 8, 4, 4, 2, 2, 1.5]),
        ({}, [1, 1, 1, 0.95, 0.85, 2, 0.5, 2], [8, 8, 4, 4, 4, 4, 4, 4]),
        ({}, [-1, -1, -1.05, -1.2, -1.2], [8, 8, 4, 4, 4]),
        ({"mode": "max"}, [-1, -1, -0.95, -0.8, -0.8], [8, 8, 4, 4, 4]),
        ({}, [math.nan, math.nan, 1, math.nan], [8, 4, 4, 4]),
        ({"mode": "max"}, [1, 2, 3, 2, 2], [8, 8, 8, 8, 4]),
        ({"threshold_mode": "abs"}, [100, 99.8, 99.75, 99.75], [8, 8, 8, 4]),
        ({"cooldown": 2}, [1, 2, 2, 2, 2, 2, 2], [8, 8, 4, 4, 4, 4, 2]),
    ],
)
def test_plateau(options, values, rates):
    schedule = lr.ReduceOnPlateauScheduler(
        8, factor=0.5, patience=1, threshold=0.1, ending=1.5, **options
    )
    forms = [float, lambda value: np.array([value]), lambda value: ht.array([value], ht.cpu())]
    assert [schedule.step(forms[i % 3](value)) for i, value in enumerate(values)] == rates


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
def test_plateau_follows_pytorch(mode, threshold_mode):
    torch = pytest.importorskip("torch")
    rng, lowered = np.random.default_rng(0), 0
    for _ in range(40):
        settings = {"mode": mode, "threshold_mode": threshold_mode, "factor": 0.5}
        settings |= {name: int(rng.integers(4)) for name in ("patience", "cooldown")}
        settings["threshold"] = float(rng.choice([0, 1e-4, 0.05]))
        ours = lr.ReduceOnPlateauScheduler(1, ending=1e-3, **settings)
        sgd = torch.optim.SGD([torch.zeros(1)], 1)
        theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd, min_lr=1e-3, **settings)
        values = 2 + np.cumsum(rng.choice([0, 0, 1e-9, -1e-9, 0.03, -0.03, 0.1, -0.1], 40))
        values[rng.integers(40, size=3)] = math.nan, math.inf, 0
        for value in np.abs(values).tolist():
            theirs.step(value)
            assert ours.step(value) == sgd.param_groups[0]["lr"]
        lowered += ours.get() < 1
    assert lowered > 30


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: lr.FixedScheduler(math.nan), "learning_rate"),
        (lambda: lr.StepScheduler(0.1, 0), "step_size"),
        (lambda: lr.ExponentialScheduler(0.1, ending=1), "ending"),
        (lambda: lr.MultiStepScheduler(0.1, [1.5]), "milestones"),
        (lambda: lr.CosineScheduler(0.1, 5, warmup_steps=6), "total_steps"),
        (lambda: lr.ReduceOnPlateauScheduler(0.1, mode="lowest"), "mode"),
        (lambda: lr.ReduceOnPlateauScheduler(0.1).step(np.ones(2)), "value"),
        (lambda: optim.SGDOptimizer(-1), "learning_rate"),
        (lambda: optim.AdamOptimizer(beta2=1), "beta2"),
        (lambda: init.he_normal((3,)), "shape"),
        (lambda: init.random_normal((3,), stddev=-1), "stddev"),
        (lambda: init.random_uniform((3,), 1, 0), "maxval"),
        (lambda: ht.random.set_random_seed(-1), "seed"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ht.GraphError, match=f"^{message} must be"):
        make()


def test_a_schedule_refuses_anothers_state():
    with pytest.raises(ht.StateError, match="StepScheduler needs numbers for"):
        lr.StepScheduler(1, 1).load_state_dict(lr.ReduceOnPlateauScheduler(1).state_dict())


SHAPE, FAN_IN, FAN_OUT = (100, 25, 4, 4), 400, 1600
FAN_VARIANCES = {"xavier": 2 / (FAN_IN + FAN_OUT), "he": 2 / FAN_IN, "lecun": 1 / FAN_IN}
# Function, factory, arguments, mean, standard deviation, and the furthest value in deviations.
INITIALIZERS = [
    ("zeros", "GenZeros", (), 0, 0, 0),
    ("ones", "GenOnes", (), 1, 0, 0),
    ("constant", "GenConstant", (2.5,), 2.5, 0, 0),
    ("random_normal", "GenNormal", (1, 3), 1, 3, None),
    ("truncated_normal", "GenTruncatedNormal", (1, 3), 1, 3 * 0.8796, 2 / 0.8796),
    ("random_uniform", "GenUniform", (2, 8), 5, 3**0.5, 3**0.5),
    *(
        (f"{name}_{form}", f"Gen{name.title()}{form.title()}", (), 0, variance**0.5, furthest)
        for name, variance in FAN_VARIANCES.items()
        for form, furthest in [("normal", None), ("uniform", 3**0.5)]
    ),
]


@pytest.mark.parametrize("function, factory, arguments, mean, std, furthest", INITIALIZERS)
def test_initializers(function, factory, arguments, mean, std, furthest):
    values, again = (
        ht.Executor([node], seed=0).state_dict()["w"]
        for node in (
            getattr(init, function)(SHAPE, *arguments, name="w"),
            getattr(init, factory)(*arguments)(SHAPE, name="w"),
        )
    )
    np.testing.assert_array_equal(values, again)
    assert (values.shape, values.dtype) == (SHAPE, np.float32)
    assert values.mean() == pytest.approx(mean, abs=0.02 * std)
    assert values.std() == pytest.approx(std, rel=0.02)
    reach = np.abs(values - mean).max()
    assert reach > 3.5 * std if furthest is None else reach == pytest.approx(furthest * std, 2e-3)


def test_a_seed_fixes_values_and_batches_on_every_back_end(monkeypatch):
    monkeypatch.setattr(ht.random, "_seed", None)
    nodes = [init.he_normal((4, 4)), init.he_normal((4, 4))]
    nodes.append(ht.dataloader_op([ht.Dataloader(np.arange(99), 9, shuffle=True)]))

    def drawn(**options):
        return [value.asnumpy().tobytes() for value in ht.Executor(nodes, **options).run()]

    assert not set(drawn()) & set(drawn())
    ht.random.set_random_seed(3)
    assert drawn() == drawn(backends=["numpy"]) == drawn(seed=3)
    assert len({*drawn(), *drawn(seed=4)}) == 6
