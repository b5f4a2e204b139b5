"""Dynamic loss scaling under `autocast("float16")`."""

import pickle
import warnings

import numpy as np
import pytest
from mpi_support import launch, needs_mpi
from support import backends_of, error

import hetu_bn as ht
from hetu_bn import optim

pytestmark = pytest.mark.filterwarnings("error:(?s).*update is skipped")
X = np.float32([[1, 2], [0.5, -1], [3, 0.25]])
SLOPE = X.sum(0)[:, None] * np.ones((1, 2))  # of `Model.loss`, for a size of 1
FIRST = 2.0**16


class Model:
    """A loss whose gradient is SLOPE times a fed size, for each of its weights."""

    def __init__(self, names="w", dtype="float16"):
        self.size = ht.placeholder_op("size", shape=(len(names),))
        self.weights = [ht.init.zeros((2, 2), name=name) for name in names]
        with ht.autocast(dtype):
            sums = [(X @ w).sum() for w in self.weights]
        self.loss = sum(each * self.size[i] for i, each in enumerate(sums))

    def start(self, *updates, **options):
        self.executor = ht.Executor(updates, **options)
        return self

    def step(self, *sizes):
        for size in sizes:
            self.executor.run(feed_dict={self.size: np.broadcast_to(size, self.size.shape)})
        return self.executor.state_dict()


def trainer(optimizer, dtype="float16", options=None, **settings):
    model = Model(dtype=dtype)
    return model.start(optimizer.minimize(model.loss, **settings), **options or {})


@pytest.mark.parametrize("backend", ["numba", "numpy"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_gradient_below_float16s_range_arrives(accumulate, backend):
    options = {"backends": [backend]}
    model = trainer(optim.SGDOptimizer(1), options=options, accumulate=accumulate)
    assert error(model.step(*[2.0**-28] * accumulate)["w"], -SLOPE * 2.0**-28) == 0
    assert backends_of(model.executor, "RescaleOp") == {backend}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_other_types_are_not_scaled(dtype):
    assert list(trainer(optim.SGDOptimizer(), dtype).step(1)) == ["w"]


@pytest.mark.parametrize("options", [{}, {"check_numerics": True}, {"optimize": False}], ids=str)
@pytest.mark.parametrize("clip_norm, accumulate", [(None, 1), (0.01, 1), (0.01, 2)])
def test_it_takes_the_steps_of_pytorchs_scaler(clip_norm, accumulate, options):
    torch = pytest.importorskip("torch")
    optimizer = optim.AdamWOptimizer(0.1, epsilon=0.01, weight_decay=0.1)
    ours = trainer(optimizer, options=options, clip_norm=clip_norm, accumulate=accumulate)
    w = torch.zeros(2, 2, requires_grad=True)
    theirs = torch.optim.AdamW([w], 0.1, eps=0.01, weight_decay=0.1)
    scaler = torch.amp.GradScaler("cpu")
    for size in [2.0**-10, 1, 1, 2.0**-20, 1, 1, 2.0**-6, 64]:
        state = ours.step(size, *[2.0**-12] * (accumulate - 1))
        theirs.zero_grad()
        for each in size, *[2.0**-12] * (accumulate - 1):
            loss = (torch.tensor(X).half() @ w.half()).float().sum() * each
            # Ours adds up whole gradients, so it overflows where the undivided loss would.
            scaler.scale(loss).backward()
        w.grad /= accumulate
        scaler.unscale_(theirs)
        if clip_norm:
            torch.nn.utils.clip_grad_norm_([w], clip_norm)
        scaler.step(theirs), scaler.update()
        assert state["loss_scale"] == scaler.get_scale()
        assert error(state["w"], w.detach()) < 2e-6
    assert state["w/steps"] == theirs.state[w]["step"].item() == 4


def test_the_scale_doubles_after_2000_updates_without_an_overflow():
    model = trainer(optim.SGDOptimizer())
    model.executor.load_dict({"loss_scale_streak": [1998]}, strict=False)
    states = [model.step(size) for size in (1e-6, 1e-6, 1e-6, 1)]
    found = [(state["loss_scale"] / FIRST, state["loss_scale_streak"]) for state in states]
    assert found == [(1, 1999), (2, 0), (2, 1), (1, 0)]


def test_a_gradient_that_no_scale_can_save_is_reported():
    model = trainer(optim.SGDOptimizer())
    checked = trainer(optim.SGDOptimizer(), options={"check_numerics": True})
    for each in model, checked:
        assert each.step(*[1e6] * 16)["loss_scale"] == 1
    with pytest.warns(RuntimeWarning, match="update is skipped"):
        state = model.step(1e6)
    assert state["loss_scale"] == 1 and not state["w"].any()
    with pytest.raises(ht.NumericsError, match="gradient of"):
        checked.step(1e6)


@pytest.mark.parametrize("sizes", [(1, 2.0**-8), (2.0**-8, 1), (1, 1), (2.0**-8, 2.0**-8)])
@pytest.mark.parametrize("together", [False, True])
def test_the_optimizers_of_one_loss_share_its_scale(sizes, together):
    model = Model("ab")
    groups = [(optim.SGDOptimizer(1), [w]) for w in model.weights]
    if together:
        model.start(optim.minimize_groups(model.loss, groups))
    else:
        model.start(*(optimizer.minimize(model.loss, weights) for optimizer, weights in groups))
    state, overflows = model.step(sizes), 1 in sizes
    assert state.keys() == {"a", "b", "loss_scale", "loss_scale_streak"}
    assert (state["loss_scale"], state["loss_scale_streak"]) == (
        FIRST / 2**overflows,
        not overflows,
    )
    for name, size in zip("ab", sizes, strict=True):
        skipped = overflows if together else size == 1
        np.testing.assert_equal(state[name], -SLOPE * size * (not skipped))


@pytest.mark.parametrize("change", [lambda g: g, lambda g: ht.clamp_op(g * 2, min=-9, max=9) / 2])
def test_apply_gradients_scales_what_gradients_gave(change):
    model = Model("ab")
    grads = map(change, ht.gradients(model.loss, model.weights))
    model.start(optim.SGDOptimizer(1).apply_gradients(zip(grads, model.weights, strict=True)))
    state = model.step(2.0**-28, (2.0**-28, 1))  # a clamp must not hide the second one's overflow
    assert state["loss_scale"] == FIRST / 2
    np.testing.assert_equal([state["a"], state["b"]], [-SLOPE * 2.0**-28] * 2)


def test_an_embedding_is_still_updated_by_rows():
    table = ht.init.zeros((50, 2), name="table")
    with ht.autocast("float16"):
        loss = (table[np.array([3, 3])] @ X.T).sum() * 2.0**-28
    executor = ht.Executor([optim.SGDOptimizer(1).minimize(loss)])
    executor.run()
    assert executor.state_dict()["table"][3].tolist() == (-X.sum(0) * 2.0**-27).tolist()
    assert backends_of(executor, "PutRowsOp")


def test_a_checkpoint_resumes_the_scale_and_one_without_it_loads(tmp_path):
    whole, resumed, plain = (
        trainer(optim.AdamOptimizer(), dtype, accumulate=2)
        for dtype in ("float16", "float16", "float32")
    )
    assert whole.step(1, 1, 1e-3, 1e-3, 1e-4)["loss_scale"] == FIRST / 2
    whole.executor.save(tmp_path, "half")
    resumed.executor.load(tmp_path, "half"), plain.executor.load(tmp_path, "half")
    np.testing.assert_equal(resumed.step(1e-5), expected := whole.step(1e-5))
    assert error(plain.step(1e-5)["w/m"], expected["w/m"]) < 1e-3
    plain.executor.save(tmp_path, "plain"), resumed.executor.load(tmp_path, "plain")
    assert resumed.step()["loss_scale"] == FIRST


def test_the_graph_pickles():
    model = Model()
    update = optim.SGDOptimizer(1).minimize(model.loss)
    model.size, update = pickle.loads(pickle.dumps([model.size, update]))
    np.testing.assert_equal(model.start(update).step(2.0**-28)["w"], -SLOPE * 2.0**-28)


def on_each_rank():
    warnings.simplefilter("error", RuntimeWarning)
    for accumulate in 1, 2:
        options = {"comm_mode": "AllReduce"}
        model = trainer(optim.SGDOptimizer(1), options=options, accumulate=accumulate)
        rank, small = model.executor.rank, [2.0**-28] * (accumulate - 1)
        state = model.step(1 if rank else 2.0**-28, *small)  # only rank 1 overflows
        assert state["loss_scale"] == FIRST / 2 and not state["w"].any()
        state = model.step(*[(1 + 2 * rank) * 2.0**-28] * accumulate)
        np.testing.assert_equal(state["w"], -SLOPE * 2.0**-27)


@needs_mpi
@pytest.mark.slow
def test_all_ranks_skip_together(tmp_path):
    script = "from optim.test_loss_scaling import *; on_each_rank()"
    status, output = launch(2, "-c", script, cwd=tmp_path)
    assert status == 0, output
