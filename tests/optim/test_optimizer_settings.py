"""Settings that are assigned between runs, and variables that no gradient reaches."""

import inspect
import pickle

import numpy as np
import pytest
from support import backends_of, error

import hetu_bn as ht
from hetu_bn import optim

GRADIENTS = np.random.default_rng(0).normal(size=(6, 19))
OPTIMIZERS = [getattr(optim, name) for name in optim.__all__ if name.endswith("Optimizer")]
OPTIMIZERS.remove(optim.Optimizer)
FIXED = "amsgrad", "initial_accumulator_value"


def trainer(optimizer, backend="numpy", **options):
    w, g = ht.Variable("w", np.linspace(-1, 2, 19)), ht.placeholder_op("g")
    executor = ht.Executor([optimizer.minimize(w * g, **options)], backends=[backend])

    def step(*numbers):
        for number in numbers:
            executor.run(feed_dict={g: GRADIENTS[number]})
        return executor.state_dict()

    return executor, step


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_assigned_setting_acts_like_the_constructors(kind):
    first = {"momentum": 0.9} if kind is optim.SGDOptimizer else {}
    for name in inspect.signature(kind).parameters.keys() - FIXED:
        value = True if name == "nesterov" else 0.25
        optimizer = kind(**first)
        (_, assigned), (_, unchanged) = trainer(optimizer), trainer(kind(**first))
        executor, constructed = trainer(kind(**{**first, name: value}))
        executor.load_dict(assigned(0))
        setattr(optimizer, name, value)
        np.testing.assert_equal(got := assigned(1, 2), constructed(1, 2), name)
        assert (got["w"] != unchanged(0, 1, 2)["w"]).any(), name


@pytest.mark.parametrize("backend", ["numba", "numpy"])
def test_settings_that_change_in_every_step_follow_pytorch_in_one_plan(backend):
    torch = pytest.importorskip("torch")
    ours, plans = optim.AdamWOptimizer(), set()
    executor, step = trainer(ours, backend)
    w = torch.tensor(np.linspace(-1, 2, 19), requires_grad=True)
    theirs = torch.optim.AdamW([w])
    for number, gradient in enumerate(GRADIENTS):
        ours.learning_rate, ours.beta1, ours.beta2 = 0.1 / (number + 1), number / 10, 0.9
        ours.epsilon, ours.weight_decay = 10.0**-number, number % 2
        theirs.param_groups[0].update(lr=ours.learning_rate, betas=(ours.beta1, ours.beta2))
        theirs.param_groups[0].update(eps=ours.epsilon, weight_decay=ours.weight_decay)
        w.grad = torch.tensor(gradient)
        theirs.step()
        assert error(step(number)["w"], w.detach()) < 2e-6
        plans.add(executor.plan())
    assert len(plans) == 1 and backends_of(executor, "UpdateOp") == {backend}


def test_an_assigned_decay_reaches_the_rows_that_were_not_looked_up():
    table, optimizer = ht.init.ones((50, 2), name="table"), optim.SGDOptimizer(0.5)
    executor = ht.Executor([optimizer.minimize(table[np.array([3])])])
    for decay, expected, sparse in [(0, 1, True), (1, 0.5, False), (0, 0.5, True)]:
        optimizer.l2reg = decay
        executor.run()
        assert executor.state_dict()["table"][0, 0] == expected
        assert bool(backends_of(executor, "PutRowsOp")) == sparse


def test_without_decay_an_infinite_weight_stays():
    w = ht.Variable("w", [-np.inf, 1])
    executor = ht.Executor([optim.AdamWOptimizer(0.5, epsilon=0).minimize(w)])
    executor.run()
    assert executor.state_dict()["w"] == pytest.approx([-np.inf, 0.5])


@pytest.mark.parametrize(
    "kind, name, value, exception, message",
    [
        (optim.AdamOptimizer, "lr", 0.1, AttributeError, "no setting 'lr', only learning_rate"),
        (optim.AdamOptimizer, "weight_decay", 0.1, AttributeError, "no setting 'weight_decay'"),
        (optim.AdamOptimizer, "beta1", 1, ht.GraphError, "beta1 must be below 1"),
        (optim.AdamOptimizer, "learning_rate", "0.1", ht.GraphError, "must be a number"),
        (optim.AdamOptimizer, "amsgrad", True, AttributeError, "needs other slots"),
        (optim.SGDOptimizer, "momentum", 0.9, AttributeError, "needs other slots"),
        (optim.AdaGradOptimizer, FIXED[1], 1, AttributeError, "needs other slots"),
    ],
)
def test_an_assignment_that_cannot_count_is_refused(kind, name, value, exception, message):
    optimizer = kind()
    (_, refused), (_, untouched) = trainer(optimizer), trainer(kind())
    with pytest.raises(exception, match=message):
        setattr(optimizer, name, value)
    np.testing.assert_equal(refused(0, 1), untouched(0, 1))


def test_momentum_may_be_set_before_minimize_and_may_then_pause():
    optimizer = optim.SGDOptimizer(1)
    optimizer.momentum = 0.5
    w = ht.Variable("w", [0.0])
    executor, seen = ht.Executor([optimizer.minimize(w)]), []
    for optimizer.momentum in (0.5, 0.5, 0, 0.5):
        executor.run()
        seen.append(executor.state_dict()["w"].item())
    assert seen == [-1, -2.5, -3.5, -5]


def test_checkpoints_and_pickles_hold_assigned_settings(tmp_path):
    optimizer = optim.SGDOptimizer(0.1, momentum=0.9)
    executor, step = trainer(optimizer)
    optimizer.momentum, optimizer.nesterov, optimizer.l2reg = 0.5, True, 0.1
    assert pickle.loads(pickle.dumps(optimizer)).momentum == 0.5
    step(0), executor.save(tmp_path, "run")
    resumed, step_again = trainer(optim.SGDOptimizer(0.1, momentum=0.9))
    resumed.load(tmp_path, "run")
    np.testing.assert_equal(step_again(1, 2), step(1, 2))
    edited = optim.SGDOptimizer(0.1, momentum=0.8)
    trainer(edited)[0].load(tmp_path, "run")
    assert (edited.momentum, edited.l2reg) == (0.8, 0.1)


BUILDERS = {
    "minimize": lambda optimizer, loss, weights, **more: optimizer.minimize(loss, weights, **more),
    "apply_gradients": lambda optimizer, loss, weights, **more: optimizer.apply_gradients(
        zip(ht.gradients(loss, weights), weights, strict=True), **more
    ),
}


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.5, "accumulate": 2}], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_variable_without_a_gradient_is_left_alone(kind, options, build):
    teacher, student = ht.Variable("teacher", [2.0]), ht.Variable("student", [1.0])
    unused = ht.Variable("unused", [3.0], dtype=np.float64)
    loss = (student - ht.stop_gradient_op(teacher)) ** 2
    decay = {"l2reg", "weight_decay"} & inspect.signature(kind).parameters.keys()
    states = []
    for weights in [teacher, student, unused], [student]:
        update = BUILDERS[build](kind(0.1, **dict.fromkeys(decay, 0.5)), loss, weights, **options)
        executor = ht.Executor([update], backends=["numpy"])
        for _ in range(4):
            executor.run()
        states.append(executor.state_dict())
    assert (states[0]["teacher"], states[0]["unused"]) == (2, 3)
    assert states[0]["student"] == states[1]["student"] != 1


def test_a_gradient_of_zero_still_decays_and_a_variable_without_one_may_be_assigned():
    teacher, student = ht.Variable("teacher", [2.0]), ht.Variable("student", [1.0])
    update = optim.SGDOptimizer(1, 0.5).minimize(0 * student + ht.stop_gradient_op(teacher))
    executor = ht.Executor([update, ht.assign_op(teacher, student)])
    executor.run()
    np.testing.assert_equal(executor.state_dict(), {"student": [0.5], "teacher": [1]})


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize("inference", [False, True])
def test_a_variable_whose_gradient_one_mode_stops_is_left_alone_in_that_mode(inference, backend):
    torch = pytest.importorskip("torch")

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (torch.nn.Parameter(torch.ones(2)) for _ in "ab")

        def forward(self, x):
            a, b = self.a * x, self.b * x
            return a.detach() * b if self.training else a

    module, x = Module(), torch.full((3, 2), 2.0)
    model = ht.from_torch(module, x)
    update = optim.AdamWOptimizer(0.1, weight_decay=0.5).minimize(model.outputs[0])
    executor = ht.Executor([update], backends=[backend, "numpy"])
    executor.run(feed_dict={model.inputs[0]: x}, inference=inference)
    module.train(not inference)(x).sum().backward()
    torch.optim.AdamW(module.parameters(), 0.1, weight_decay=0.5).step()
    for name, exact in module.state_dict().items():
        assert error(executor.state_dict()[name], exact) < 1e-6
    assert backends_of(executor, "UpdateOp") == {backend}
