"""Optimizers, clipping, accumulation and parameter groups, step for step against PyTorch."""

import pickle
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from support import backends_of, error

import hetu_bn as ht
from hetu_bn import optim
from hetu_bn.core.devices import ALIGNMENT

SHAPES = [(), (3,), (5, 14), (0,), (70_001,)]
BACKENDS = pytest.mark.parametrize("backend", ["numba", "numpy"])


def normal(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return [np.float32(scale * rng.standard_normal(shape)) for shape in SHAPES]


class Problem:
    """Weights of several shapes, whose gradients are fed."""

    def __init__(self, optimizer, backend="numba", dtype=np.float32, **settings):
        self.weights = [ht.Variable(f"w{i}", w, dtype=dtype) for i, w in enumerate(normal(0))]
        self.grads = [ht.placeholder_op("g") for _ in SHAPES]
        update = optimizer.apply_gradients(zip(self.grads, self.weights, strict=True), **settings)
        self.executor = ht.Executor([update], backends=[backend])

    def step(self, grads):
        assert self.executor.run(feed_dict=dict(zip(self.grads, grads, strict=True))) == [None]

    def values(self):
        state = self.executor.state_dict()
        return [state[weight.name] for weight in self.weights]

    def bits(self):
        return {name: array.tobytes() for name, array in self.executor.state_dict().items()}


RULES = {  # ours, and the name and settings of PyTorch's
    "momentum": (
        lambda rate: optim.SGDOptimizer(rate, 0.05, momentum=0.8),
        ("SGD", {"momentum": 0.8, "weight_decay": 0.05}),
    ),
    "nesterov": (
        lambda rate: optim.SGDOptimizer(rate, 0.05, momentum=0.8, nesterov=True),
        ("SGD", {"momentum": 0.8, "weight_decay": 0.05, "nesterov": True}),
    ),
    "rmsprop": (
        lambda rate: optim.RMSPropOptimizer(rate, 0.7, 0.01, 0.05),
        ("RMSprop", {"alpha": 0.7, "eps": 0.01, "weight_decay": 0.05}),
    ),
    "adamw": (
        lambda rate: optim.AdamWOptimizer(rate, 0.7, 0.6, 0.01, 0.2),
        ("AdamW", {"betas": (0.7, 0.6), "eps": 0.01, "weight_decay": 0.2}),
    ),
}


@BACKENDS
@pytest.mark.parametrize(
    "rule, clip_norm, accumulate",
    [*((rule, None, 1) for rule in RULES), ("nesterov", 200, 1), ("momentum", None, 2)]
    + [("adamw", 200, 3)],
)
def test_it_follows_pytorch_under_a_schedule(rule, clip_norm, accumulate, backend):
    torch = pytest.importorskip("torch")
    make, (name, settings) = RULES[rule]
    schedule = ht.lr.ExponentialScheduler(0.1, 0.5)
    ours = Problem(make(schedule), backend, clip_norm=clip_norm, accumulate=accumulate)
    tensors = [torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in normal(0)]
    theirs, clipped = getattr(torch.optim, name)(tensors, **settings), []
    for step, scale in enumerate([4, 0.1, 2, 0, 0.5]):
        theirs.param_groups[0]["lr"] = schedule.step()
        theirs.zero_grad()
        for part in range(accumulate):
            before, grads = ours.values(), normal((step, part), scale)
            ours.step(grads)
            assert part == accumulate - 1 or all(map(np.array_equal, before, ours.values()))
            torch.autograd.backward(tensors, [torch.tensor(g).double() / accumulate for g in grads])
        if clip_norm:
            clipped.append(torch.nn.utils.clip_grad_norm_(tensors, clip_norm) > clip_norm)
        theirs.step()
        for got, exact in zip(ours.values(), tensors, strict=True):
            assert error(got, exact.detach()) < 2e-6
    assert not clip_norm or 0 < sum(clipped) < len(clipped)
    assert {step.backend for step in ours.executor.plan().steps} == {backend}


@BACKENDS
@pytest.mark.parametrize("clip_norm", [None, 1e9])
def test_lamb_follows_the_paper(clip_norm, backend):
    ours = Problem(optim.LambOptimizer(0.1, 0.7, 0.6, 0.01, 0.2), backend, clip_norm=clip_norm)
    ours.executor.load_dict({"w1": np.zeros(3)}, strict=False)  # has no norm, and must still move
    weights, m, v = [np.float64(w) for w in ours.values()], [0] * 5, [0] * 5
    for t in range(1, 5):
        ours.step(grads := normal(t))
        for i, (p, g) in enumerate(zip(weights, map(np.float64, grads), strict=True)):
            m[i], v[i] = 0.7 * m[i] + 0.3 * g, 0.6 * v[i] + 0.4 * g * g
            r = m[i] / (1 - 0.7**t) / (np.sqrt(v[i] / (1 - 0.6**t)) + 0.01) + 0.2 * p
            trust = np.linalg.norm(p) / np.linalg.norm(r) if p.any() else 1
            weights[i] = p - 0.1 * trust * r
        assert max(map(error, ours.values(), weights)) < 2e-6
    assert backends_of(ours.executor, "ClippedUpdateOp" if clip_norm else "UpdateOp") == {backend}


@BACKENDS
@pytest.mark.parametrize("accumulate, bad", [(1, np.inf), (2, np.nan)])
@pytest.mark.parametrize("make", [optim.AdamWOptimizer, optim.LambOptimizer])
def test_a_gradient_that_is_not_finite_skips_the_update(make, accumulate, bad, backend):
    hit, spared = (
        Problem(make(weight_decay=0.1), backend, clip_norm=1, accumulate=accumulate) for _ in "ab"
    )
    for seed in range(2 * accumulate):
        if seed == accumulate:
            grads = normal(9)
            grads[2][1, 2] = bad
            with pytest.warns(RuntimeWarning, match="(?s)update is skipped.*apply_gradients"):
                for each in [grads, normal(8)][:accumulate]:
                    hit.step(each)
        hit.step(normal(seed)), spared.step(normal(seed))
        assert hit.bits() == spared.bits()


@BACKENDS
def test_a_gradient_whose_square_overflows_is_clipped(backend):
    huge, usual = (Problem(optim.SGDOptimizer(1), backend, clip_norm=100) for _ in "ab")
    huge.step(normal(1, 2.0**100)), usual.step(normal(1))
    assert max(map(error, huge.values(), usual.values())) < 1e-6


def test_one_norm_covers_variables_of_all_types():
    types = np.float32, np.float64, np.float16
    weights = [ht.Variable(f"w{i}", [0.0], dtype=dtype) for i, dtype in enumerate(types)]
    loss = 2 * weights[0] + 3 * weights[1] + 6 * weights[2]
    executor = ht.Executor([optim.SGDOptimizer(1).minimize(loss, clip_norm=3.5)])
    executor.run()
    state = executor.state_dict()
    assert [state[name].item() for name in ("w0", "w1", "w2")] == pytest.approx([-1, -1.5, -3])


@pytest.mark.parametrize("saved_after", [3, 4, 5])
def test_a_checkpoint_resumes_an_accumulation_bit_for_bit(saved_after, tmp_path):
    whole, resumed = (Problem(optim.AdamOptimizer(0.1), clip_norm=1, accumulate=3) for _ in "ab")
    for step in range(8):
        if step == saved_after:
            whole.executor.save(tmp_path, "file"), resumed.executor.load(tmp_path, "file")
        for each in [whole, resumed] if step >= saved_after else [whole]:
            each.step(normal(step))
    assert whole.bits() == resumed.bits()


def test_accumulate_may_change_between_checkpoints(tmp_path):
    plain, four, two = (Problem(optim.SGDOptimizer(1), accumulate=n) for n in (1, 4, 2))
    plain.executor.save(tmp_path, "plain")
    four.step(normal(9))
    four.executor.load(tmp_path, "plain")
    for seed in (1, 2, 3):
        four.step(normal(seed))
    four.executor.save(tmp_path, "four"), two.executor.load(tmp_path, "four")
    two.step(normal(4))
    plain.step([np.mean(each, 0) for each in zip(*map(normal, (1, 2, 3, 4)), strict=True)])
    assert max(map(error, two.values(), plain.values())) < 1e-6


@pytest.mark.parametrize("failing_run", [0, 1])
def test_a_run_that_fails_changes_nothing(failing_run):
    w, labels = ht.Variable("w", [[1.0, 2.0]]), ht.placeholder_op("labels")
    loss = ht.softmaxcrossentropy_sparse_op(w, labels)
    update = optim.AdamOptimizer().minimize(loss, clip_norm=1, accumulate=2)
    executor = ht.Executor([update, optim.MovingAverage([w]).update])
    for _ in range(2 + failing_run):
        executor.run(feed_dict={labels: [0]})
    before = executor.state_dict()
    with pytest.raises(ht.LabelError):
        executor.run(feed_dict={labels: [7]})
    np.testing.assert_equal(executor.state_dict(), before)


def test_each_part_is_one_pass_in_place():
    weights = [ht.Variable("w", w) for w in normal(0)]
    grads = [ht.placeholder_op("g") for _ in SHAPES]
    update = optim.AdamOptimizer().apply_gradients(zip(grads, weights, strict=True), clip_norm=1)
    executor = ht.Executor([update, optim.MovingAverage(weights).update])
    plan = executor.plan(feed_shapes=dict(zip(grads, SHAPES, strict=True)))
    assert [(step.op_type, step.phase) for step in plan.steps] == [
        ("SquaredNormsOp", "run"),
        ("ClipFactorOp", "run"),
        ("AverageOp", "commit"),
        ("ClippedUpdateOp", "commit"),
    ]
    assert plan.peak_bytes < 20_000
    accumulating = Problem(optim.AdamOptimizer(), clip_norm=1, accumulate=2)
    accumulating.step(normal(1))
    steps = accumulating.executor.plan().steps
    assert [s.op_type for s in steps if s.phase == "commit"] == ["WriteOp", "AccumulateOp"]
    assert all(value.size == 1 for s in steps if s.phase == "run" for value in s.outputs)


def network():
    x = y = ht.placeholder_op("x", shape=(4, 8, 6, 6))
    for _ in range(3):
        y = ht.relu_op(ht.layers.BatchNorm(8)(ht.layers.Conv2d(8, 8, 1, bias=False)(y)))
    loss = ht.reduce_mean_op(y * y, None)
    variables = ht.Executor([loss]).param_nodes
    return x, loss, [[v for v in variables if v.ndim == rank] for rank in (1, 4)]


@pytest.mark.parametrize("optimize", [True, False])
def test_groups_share_one_backward_pass(optimize):
    x, loss, groups = network()
    apart = [optim.SGDOptimizer(0.1).minimize(loss, group) for group in groups]
    together = [optim.SGDOptimizer(0.1).minimize(loss)]
    apart, together = (ht.Executor(nodes, seed=0, optimize=optimize) for nodes in (apart, together))
    steps = [Counter(step.op_type for step in each.plan().steps) for each in (apart, together)]
    assert steps[0] == steps[1] + Counter(["UpdateOp"])
    assert apart.plan().peak_bytes <= together.plan().peak_bytes + ALIGNMENT  # for a second rate
    for executor in (apart, together):
        executor.run(feed_dict={x: np.random.default_rng(0).standard_normal(x.shape)})
    np.testing.assert_equal(apart.state_dict(), together.state_dict())


@BACKENDS
def test_groups_are_clipped_together_as_in_pytorch_and_resume(backend, tmp_path):
    torch = pytest.importorskip("torch")

    def trainer():
        weights = [ht.Variable(f"w{i}", w) for i, w in enumerate(normal(0)[:3])]
        schedules = [ht.lr.ExponentialScheduler(rate, 0.5) for rate in (0.1, 0.3)]
        first, second = map(optim.AdamWOptimizer, schedules, *zip(*settings, strict=True))
        groups = [(first, weights[:2]), (second, weights[2:]), (optim.SGDOptimizer(), [])]
        loss = sum((w * w).sum() for w in weights)
        update = optim.minimize_groups(loss, groups, clip_norm=1, accumulate=2)
        return ht.Executor([update], backends=[backend]), schedules

    settings = [(0.7, 0.6, 0.01, 0), (0.7, 0.6, 0.01, 0.2)]
    tensors = [torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in normal(0)[:3]]
    groups = [{"params": tensors[:2], "weight_decay": 0}, {"params": tensors[2:]}]
    theirs = torch.optim.AdamW(groups, betas=(0.7, 0.6), eps=0.01, weight_decay=0.2)
    executor, schedules = trainer()
    for step in range(3):
        for group, rate, schedule in zip(theirs.param_groups, (0.1, 0.3), schedules, strict=True):
            group["lr"] = rate * 0.5**step
            schedule.step()
        executor.run(), executor.save(tmp_path, "file")
        executor, schedules = trainer()
        executor.load(tmp_path, "file"), executor.run()
        theirs.zero_grad()
        sum((w * w).sum() for w in tensors).backward()
        assert torch.nn.utils.clip_grad_norm_(tensors, 1) > 1
        theirs.step()
        state = executor.state_dict()
        assert all(error(state[f"w{i}"], w.detach()) < 2e-6 for i, w in enumerate(tensors))


def test_an_op_without_a_gradient_may_lie_before_the_chosen_variables():
    class Opaque(ht.Op):
        def infer_shape(self, input_shapes):
            return input_shapes[0]

        def compute(self, input_vals, output_val, stream_handle=None):
            output_val[:] = input_vals[0].asnumpy()

    body, head = ht.Variable("body", [2.0]), ht.Variable("head", [1.0])
    loss = Opaque(Opaque, [body]) * head
    executor = ht.Executor([optim.SGDOptimizer(1).minimize(loss, [head])])
    executor.run()
    assert executor.state_dict()["head"] == -1
    with pytest.raises(ht.GraphError, match="must define gradient"):
        optim.SGDOptimizer(1).minimize(loss)


def test_the_whole_recipe_pickles():
    w = ht.Variable("w", [3.0])
    update = optim.SGDOptimizer(1).minimize(w * w, clip_norm=2, accumulate=2)
    executor = ht.Executor(pickle.loads(pickle.dumps([w, update])))
    assert [float(executor.run()[0]) for _ in range(3)] == pytest.approx([3, 3, 1], abs=1e-5)


@BACKENDS
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_half_precision_variable_keeps_a_float32_copy(dtype, backend, tmp_path):
    def trainer():
        w = ht.Variable("w", [1.0, -2.0], dtype=dtype)
        return ht.Executor([optim.SGDOptimizer(2**-14).minimize(w)], backends=[backend])

    executor, resumed = trainer(), trainer()
    executor.run()  # too small a step to change the variable
    executor.save(tmp_path, "file"), resumed.load(tmp_path, "file")
    saved = ht.checkpoint.read(tmp_path / "file")
    assert saved["w"].dtype == dtype and saved["w"].tolist() == [1, -2]
    assert saved["w/float32"].dtype == np.float32
    assert saved["w/float32"].tolist() == [1 - 2**-14, -2 - 2**-14]
    for _ in range(255):
        resumed.run()
    assert resumed.state_dict()["w"].tolist() == [1 - 2**-6, -2 - 2**-6]
    resumed.load_dict({"w": [4, 4]})  # without the copy, which must not bring the old value back
    resumed.run()
    assert resumed.state_dict()["w/float32"].tolist() == [4 - 2**-14] * 2


W, G = ht.Variable("w", [1.0, 2.0]), ht.placeholder_op("g")


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda sgd: sgd.minimize(W, clip_norm=0), "clip_norm must be above 0"),
        (lambda sgd: sgd.minimize(W, clip_norm=float("nan")), "clip_norm must be"),
        (lambda sgd: sgd.minimize(W, accumulate=0), "accumulate must be 1 or more"),
        (lambda sgd: sgd.minimize(W, accumulate=1.5), "accumulate must be an integer"),
        (lambda sgd: sgd.apply_gradients([]), "one .* or more"),
        (lambda sgd: sgd.apply_gradients((G, W)), r"a list of \(gradient, variable\)"),
        (lambda sgd: sgd.apply_gradients([(W, G)]), "must hold float variables"),
        (lambda sgd: sgd.apply_gradients([(None, W)]), "must hold nodes"),
        (lambda sgd: sgd.apply_gradients([(G, W), (G, W)]), "only once"),
        (lambda sgd: sgd.apply_gradients([(W[:1], W)]), r"gradient of w must have shape \(2,\)"),
        (lambda sgd: optim.minimize_groups(W, [([W], sgd)]), r"list of \(optimizer, variables\)"),
        (lambda sgd: optim.minimize_groups(W, [(sgd, [])]), "holds no variable"),
        (lambda sgd: optim.minimize_groups(W, [(sgd, [W]), (type(sgd)(), [W])]), "one optimizer"),
        (lambda sgd: optim.SGDOptimizer(nesterov=True), "momentum must be above 0"),
        (lambda sgd: optim.RMSPropOptimizer(alpha=2), "alpha must be"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ht.GraphError, match=message):
        make(optim.SGDOptimizer())


def test_an_accumulated_gradient_does_not_broadcast():
    executor = ht.Executor([optim.SGDOptimizer().apply_gradients([(G, W)], accumulate=2)])
    for _ in range(2):
        with pytest.raises(ht.ShapeError, match="gradient of w must have shape"):
            executor.run(feed_dict={G: [1]})
        executor.run(feed_dict={G: [1, 1]})
