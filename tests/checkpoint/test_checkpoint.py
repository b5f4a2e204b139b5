"""What a checkpoint restores, and which executors it fits."""

import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from mpi_support import launch, needs_mpi
from support import CPU_BACKENDS, backends_of, error

import hetu_bn as ht
from hetu_bn import layers

IMAGES = np.cos(np.arange(20 * 2 * 4 * 4) ** 2 % 101).reshape(20, 2, 4, 4)
LABELS = np.arange(20) % 3


def model(x, width=4):
    """Repeated names, both kinds of running average, and dropout."""
    return layers.Sequence(
        layers.Conv2d(2, width, 3, padding=1, bias=False),
        layers.BatchNorm(width),
        layers.Relu(),
        layers.Conv2d(width, width, 3, bias=False),
        layers.BatchNorm(width, momentum=None),
        layers.Reshape((-1, 4 * width)),
        layers.DropOut(0.25),
        layers.Linear(4 * width, 3),
    )(x)


def training(optimizer=None, width=4, **options):
    x, labels = (
        ht.dataloader_op([[data, 4, "train", None, None, True], [data, 5, "validate"]])
        for data in (IMAGES, LABELS)
    )
    y = model(x, width)
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(y, labels), [0])
    optimizer = optimizer or ht.optim.AdamOptimizer(ht.lr.CosineScheduler(0.05, 20, 2))
    executor = ht.Executor({"train": [loss, optimizer.minimize(loss)], "validate": [y]}, **options)
    return types.SimpleNamespace(executor=executor, optimizer=optimizer)


def steps(run, count):
    results = []
    for _ in range(count):
        loss = float(run.executor.run("train")[0])
        schedule = run.optimizer.learning_rate
        if isinstance(schedule, ht.lr.ReduceOnPlateauScheduler):
            schedule.step(loss)
        elif hasattr(schedule, "step"):
            schedule.step()
        results.append((loss, run.executor.run("validate")[0].asnumpy().tobytes()))
    return results


def contents(executor):
    return {name: array.tobytes() for name, array in executor.state_dict().items()}


OPTIMIZERS = {
    "adam": lambda: None,
    "sgd": lambda: ht.optim.SGDOptimizer(0.1),
    "momentum": lambda: ht.optim.MomentumOptimizer(ht.lr.StepScheduler(0.1, 3, 0.7)),
    "adagrad": lambda: ht.optim.AdaGradOptimizer(ht.lr.MultiStepScheduler(0.1, [2, 9])),
    "adamw": lambda: ht.optim.AdamWOptimizer(ht.lr.ExponentialScheduler(0.1), weight_decay=0.1),
    "amsgrad": lambda: ht.optim.AdamOptimizer(
        ht.lr.ReduceOnPlateauScheduler(0.1, factor=0.5, patience=1, cooldown=1), amsgrad=True
    ),
}


@pytest.mark.parametrize(
    "rule, backends",
    [*((rule, CPU_BACKENDS) for rule in OPTIMIZERS), ("adam", ["onednn", "numpy"])]
    + [("adam", ["numpy"])],
)
def test_a_resumed_run_is_bit_identical(rule, backends, tmp_path):
    unbroken = training(OPTIMIZERS[rule](), seed=1, backends=backends)
    steps(unbroken, 7)  # into the second epoch
    unbroken.executor.save(tmp_path / "new" / "folder", "run")
    resumed = training(OPTIMIZERS[rule](), seed=2, backends=backends)
    steps(resumed, 1)
    resumed.executor.load(str(tmp_path / "new" / "folder"), "run")
    assert steps(resumed, 6) == steps(unbroken, 6)
    assert contents(resumed.executor) == contents(unbroken.executor)
    assert backends_of(resumed.executor, "BatchNormOp", "train") == {backends[0]}


def test_it_is_one_ordinary_safetensors_file(tmp_path):
    run = training()
    steps(run, 2)
    run.executor.save(tmp_path, "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    state, stored = run.executor.state_dict(), safetensors.numpy.load_file(tmp_path / "run")
    assert set(stored) == {*state, "dropout_key"}
    np.testing.assert_equal({name: stored[name] for name in state}, state)
    np.testing.assert_equal(ht.checkpoint.read(tmp_path / "run"), state)


@pytest.mark.parametrize("backends", [CPU_BACKENDS, ["onednn", "numpy"], ["numpy"]])
def test_it_loads_into_an_inference_graph_on_any_back_end(backends, tmp_path):
    run = training(seed=0)
    steps(run, 4)
    run.executor.save(tmp_path, "run")
    x = ht.placeholder_op("x")
    served = ht.Executor([model(x)], backends=backends)
    served.run(feed_dict={x: IMAGES[:5]})  # so that folded weights exist, and go stale
    served.load(tmp_path, "run")
    assert error(served.run(feed_dict={x: IMAGES[:5]})[0], run.executor.run("validate")[0]) < 1e-5


def test_inference_starts_at_its_own_first_batch_and_needs_nothing_of_the_loss(tmp_path):
    def predictions():
        return ht.dataloader_op([[np.arange(4), 1]]) * ht.Variable("w", value=[2.0])

    loss = ht.reduce_sum_op(predictions() * ht.Variable("class_weights", value=[1.0]), None)
    trained = ht.Executor([ht.optim.SGDOptimizer(0.5).minimize(loss)])
    trained.run(), trained.run()
    trained.save(tmp_path, "run")
    served = ht.Executor([predictions()])
    served.load(tmp_path, "run")
    assert [float(served.run()[0]) for _ in range(3)] == [0, 1.5, 3]


def test_training_can_start_from_an_inference_checkpoint(tmp_path):
    source = ht.Executor([model(ht.placeholder_op("x"))], seed=5)
    source.save(tmp_path, "model")
    run = training()
    run.executor.load(tmp_path, "model")
    assert contents(source).items() < contents(run.executor).items()


def test_dropout_may_be_added_or_left_out(tmp_path):
    w = ht.init.random_normal((3,))
    plain, dropping = ht.Executor([w]), ht.Executor([ht.dropout_op(w, 0.5)])
    for source, target in [(plain, dropping), (dropping, ht.Executor([w]))]:
        source.save(tmp_path, "model")
        target.load(tmp_path, "model")
        assert contents(target) == contents(plain)


@needs_mpi
def test_it_resumes_on_two_ranks_and_moves_between_numbers_of_ranks(tmp_path):
    alone = training(seed=0)
    steps(alone, 3)
    alone.executor.save(tmp_path, "one")
    script = """
from checkpoint.test_checkpoint import *
unbroken, resumed = (training(comm_mode="AllReduce") for _ in range(2))
unbroken.executor.load(".", "one")
np.testing.assert_equal(unbroken.executor.state_dict(), ht.checkpoint.read("one"))
steps(unbroken, 3)
unbroken.executor.save(".", "two")
resumed.executor.load(".", "two")
losses = [[loss for loss, _ in steps(run, 3)] for run in (unbroken, resumed)]
assert losses[0] == losses[1]
"""
    status, output = launch(2, "-c", script, cwd=tmp_path)
    assert status == 0, output
    alone.executor.load(tmp_path, "two")
    assert alone.optimizer.learning_rate.steps == 6


def test_a_rate_set_by_hand_is_restored_unless_the_script_starts_from_another(tmp_path):
    run = training(ht.optim.SGDOptimizer(0.1))
    run.optimizer.learning_rate = np.float32(0.25)
    run.executor.save(tmp_path, "run")
    for first, expected in [(0.1, 0.25), (0.003, 0.003)]:
        resumed = training(ht.optim.SGDOptimizer(first))
        resumed.executor.load(tmp_path, "run")
        assert resumed.optimizer.get_learning_rate() == expected


def test_a_scheduler_of_ones_own_is_saved_if_it_has_a_state_dict(tmp_path):
    class Own:
        rate = 0.1

        def get(self):
            return self.rate

    class Stateful(Own):
        def state_dict(self):
            return {"rate": self.rate}

        def load_state_dict(self, state):
            self.rate = state["rate"]

    for kind, expected in [(Own, 0.1), (Stateful, 0.5)]:
        run, resumed = (training(ht.optim.SGDOptimizer(kind())) for _ in range(2))
        run.optimizer.learning_rate.rate = np.float32(0.5)
        run.executor.save(tmp_path, "run")
        resumed.executor.load(tmp_path, "run")
        assert resumed.optimizer.get_learning_rate() == expected


def test_statistics_whose_size_only_a_run_tells(tmp_path):
    x = ht.placeholder_op("x")
    y = ht.batch_normalization_op(x, None, None, training=True, name="bn")
    used, fresh = ht.Executor([y]), ht.Executor([y])
    used.save(tmp_path, "before")
    used.run(feed_dict={x: [[0.0], [2.0]]})
    used.save(tmp_path, "after")
    fresh.load(tmp_path, "after")
    assert fresh.state_dict()["bn_running_var"] == pytest.approx([1.1])
    used.load(tmp_path, "before")
    np.testing.assert_equal(used.state_dict(), {"bn_running_mean": [0], "bn_running_var": [1]})


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, np.float16, np.float64, np.int64, np.uint8, np.bool_]
)
def test_every_type_and_any_name_comes_back(dtype, shape, tmp_path):
    name = 'größe "1"\n/..'
    value = (np.arange(np.prod(shape)) + 1.5).reshape(shape).astype(dtype)
    ht.Executor([ht.Variable(name, value, dtype=dtype)]).save(tmp_path, "v")
    other = ht.Executor([ht.Variable(name, np.zeros(shape), dtype=dtype)])
    other.load(tmp_path, "v")
    assert contents(other) == {name: value.tobytes()}


@pytest.mark.parametrize("name", ["__metadata__", "\ud800"])
def test_a_name_that_the_format_cannot_hold(name, tmp_path):
    with pytest.raises(ht.CheckpointError, match="cannot hold a variable named"):
        ht.Executor([ht.Variable(name, [1.0])]).save(tmp_path, "v")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options, message",
    [
        (lambda: {"width": 5}, r"'conv2d_weight': expected shape \(5, 2, 3, 3\), got \(4,"),
        (lambda: {"optimizer": ht.optim.SGDOptimizer()}, "'linear_bias/m' is no variable here"),
        (lambda: {"optimizer": ht.optim.AdamOptimizer()}, "got .'adam with CosineScheduler'"),
        (lambda: {"optimizer": OPTIMIZERS["amsgrad"]()}, "'linear_bias/max_v' is missing"),
    ],
)
def test_a_mismatch_loads_nothing(options, message, tmp_path):
    run = training(seed=0)
    steps(run, 3)
    run.executor.save(tmp_path, "run")
    other, untouched = (training(seed=1, **options()) for _ in range(2))
    with pytest.raises(ht.StateError, match=message):
        other.executor.load(tmp_path, "run")
    assert steps(other, 2) == steps(untouched, 2)


def test_floats_are_cast_and_other_types_refused(tmp_path):
    ht.Executor([ht.Variable("w", [1.5])]).save(tmp_path, "v")
    double = ht.Executor([ht.Variable("w", [0], dtype=np.float64)])
    double.load(tmp_path, "v")
    assert double.state_dict()["w"] == [1.5]
    with pytest.raises(ht.StateError, match="expected int32, got float32"):
        ht.Executor([ht.Variable("w", [0], dtype=np.int32)]).load(tmp_path, "v")


def test_repeated_names_never_load_into_each_others_place(tmp_path):
    first, second = ht.Variable("w", [1.0]), ht.Variable("w", [2.0])
    ht.Executor([ht.optim.SGDOptimizer().minimize(first * second)]).save(tmp_path, "run")
    with pytest.raises(ht.StateError, match="named 'w' come in another order"):
        ht.Executor([second, first]).load(tmp_path, "run")
    with pytest.raises(ht.StateError, match="'w:1' is no variable here"):
        ht.Executor([second]).load(tmp_path, "run")


def test_the_version_1_fixture_still_loads_and_resumes():
    """Never write this file again: it stands for the files that users hold."""
    folder, name = Path(__file__).parents[1] / "fixtures", "checkpoint_v1.safetensors"

    def masks_of_that_release(node, inputs, outputs):
        def draw(inputs, outputs):
            draws = np.random.default_rng(int(inputs[0][0])).random(outputs[0].shape, np.float32)
            outputs[0][...] = (draws < node.keep_prob) / node.keep_prob

        return draw

    ht.extend.register_backend("old masks", {"DropoutMaskOp": masks_of_that_release})
    run = training(backends=["old masks", *CPU_BACKENDS])
    run.executor.load(folder, name)
    stored = safetensors.numpy.load_file(folder / name)
    del stored["dropout_key"]
    np.testing.assert_equal(run.executor.state_dict(), stored)
    assert run.optimizer.learning_rate.steps == 7
    # What the run that wrote the file went on to give.
    assert [loss for loss, _ in steps(run, 4)] == pytest.approx(
        [1.508948, 1.05622, 0.769556, 0.860161], rel=1e-4
    )
