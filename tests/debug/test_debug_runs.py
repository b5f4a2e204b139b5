"""check_numerics, watch and profile."""

import json

import ml_dtypes
import numpy as np
import pytest
from support import CPU_BACKENDS, error, run

import hetu_bn as ht

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((4, 3, 6, 6)).astype(np.float32)
each_backend = pytest.mark.parametrize("backend", CPU_BACKENDS)


class Block:
    """relu(bn(conv(x)) + skip), with dropout and an optimizer."""

    def __init__(self, scale=1.0, weight=None, rate=0.1):
        self.x, self.skip = ht.placeholder_op("x"), ht.placeholder_op("skip")
        weight = (
            np.random.default_rng(1).standard_normal((3, 3, 3, 3)) if weight is None else weight
        )
        self.conv = ht.conv2d_op(self.x, ht.Variable("filter", weight), padding=1)
        scale, bias = ht.init.constant((3,), scale, name="scale"), ht.init.zeros((3,), name="bias")
        self.bn = ht.batch_normalization_op(self.conv, scale, bias, name="bn")
        self.add = self.bn + self.skip
        self.relu = ht.relu_op(self.add)
        self.loss = ht.reduce_mean_op(ht.dropout_op(self.relu, 0.9), None)
        self.train = ht.optim.MomentumOptimizer(rate).minimize(self.loss)
        self.feeds = {self.x: IMAGES, self.skip: IMAGES}


def same_state(one, other):
    return one.keys() == other.keys() and all(np.array_equal(one[k], other[k]) for k in one)


def failure(nodes, feeds, inference=None, **options):
    executor = ht.Executor(nodes, check_numerics=True, seed=0, **options)
    before = executor.state_dict()
    with pytest.raises(ht.NumericsError) as caught:
        executor.run(feed_dict=feeds, inference=inference)
    after = executor.state_dict()
    assert all(np.array_equal(before[k], after[k], equal_nan=True) for k in before)
    return str(caught.value)


@each_backend
def test_a_planted_nan_is_named_with_its_line_and_input_range(backend):
    block = Block()
    planted = ht.sqrt_op(ht.clamp_op(block.bn, min=-0.5, max=0.25))  # the planted line
    loss = ht.reduce_mean_op(ht.tanh_op(planted), None)
    nodes = [loss, ht.optim.AdamOptimizer().minimize(loss)]
    message = failure(nodes, block.feeds, backends=[backend])
    assert message.startswith(f"{planted.name}: its output is not finite")
    assert "test_debug_runs.py" in message and "# the planted line" in message
    # The kernel may have written over this input.
    assert f"input {planted.inputs[0].name}: float32 (4, 3, 6, 6), from -0.5 to 0.25" in message


def test_a_bad_gradient_points_to_its_forward_line():
    x = ht.placeholder_op("x")
    root = ht.sqrt_op(x)  # the forward line
    message = failure(ht.gradients(root, [x]), {x: [0.0, 4.0]})
    assert f"gradient of {root.name}" in message and "# the forward line" in message
    assert "1 inf" in message


@each_backend
@pytest.mark.parametrize("guilty", ["conv", "bn", "add"])
def test_the_one_guilty_node_of_a_fused_step_is_named(backend, guilty):
    block = Block(
        scale={"conv": 1, "bn": 3e38, "add": 5e37}[guilty],
        weight=np.full((3, 3, 3, 3), 3e38) if guilty == "conv" else None,
    )
    feeds = {block.x: IMAGES, block.skip: np.full_like(IMAGES, 3.3e38)}
    message = failure([block.relu], feeds, inference=False, backends=[backend])
    assert getattr(block, guilty).name in message.split(":")[0]
    if guilty != "conv" and backend != "onednn":
        assert f"kernel computes bn, {block.add.name}, {block.relu.name}" in message


@each_backend
@pytest.mark.parametrize("guilty", ["conv", "add"])
def test_the_guilty_node_is_named_when_batch_norm_is_folded_into_the_filter(backend, guilty):
    block = Block(weight=np.full((3, 3, 3, 3), 3e37 if guilty == "conv" else 1e36))
    feeds = {block.x: np.ones_like(IMAGES), block.skip: np.full_like(IMAGES, 3.3e38)}
    message = failure([block.relu], feeds, backends=[backend])
    assert message.startswith(getattr(block, guilty).name)
    assert "kernel computes" in message


def test_an_overflow_in_a_fused_sum_of_gradients_is_laid_to_the_sum():
    x = ht.placeholder_op("x")
    y = ht.relu_op(ht.batch_normalization_op(x, None, None))
    seed = ht.placeholder_op("seed")
    (grad,) = ht.gradients([y, y * 1.5], [x], [seed, seed])
    message = failure([grad], {x: IMAGES, seed: np.full_like(IMAGES, 2e38)})
    assert message.startswith("AddOp") and "computes batchnorm/grad" in message


def test_an_overflow_in_a_fused_activation_is_laid_to_the_activation():
    x = ht.placeholder_op("x")
    y = ht.leaky_relu_op(ht.batch_normalization_op(x, None, None, training=True), 3e38)
    assert failure([y], {x: IMAGES}).startswith(y.name)


@each_backend
def test_feeds_variables_and_updates_are_named(backend):
    block = Block()
    feeds = {**block.feeds, block.skip: np.where(IMAGES > 2, np.nan, IMAGES)}
    message = failure([block.train], feeds, backends=[backend])
    assert "'skip': the value fed to it is not finite" in message
    assert f"{(IMAGES > 2).sum()} NaN" in message

    block = Block(weight=np.full((3, 3, 3, 3), np.inf))
    assert "'filter': its stored value" in failure([block.train], block.feeds, backends=[backend])

    block = Block(rate=1e300)
    message = failure([block.train], block.feeds, backends=[backend])
    assert "the new value of filter is not finite" in message


def test_a_filter_gradient_in_a_library_format_is_checked():
    x, w = ht.placeholder_op("x"), ht.init.constant((16, 16, 3, 3), 1e-30)
    (grad,) = ht.gradients(ht.conv2d_op(x, w), [w])
    message = failure([grad], {x: np.full((2, 16, 6, 6), 3e38)}, backends=["onednn"])
    assert message.startswith(grad.name) and "(16, 16, 3, 3), 2304 inf" in message


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_float_types_are_checked(dtype):
    x = ht.placeholder_op("x", dtype=dtype)
    y = ht.exp_op(x)
    assert failure([y], {x: [1, 1000]}).startswith(y.name)


@each_backend
def test_checking_changes_no_result_and_a_failed_run_can_be_repeated(backend):
    block = Block()
    plain, checked = (
        ht.Executor([block.loss, block.train], seed=0, backends=[backend], check_numerics=flag)
        for flag in (False, True)
    )
    with pytest.raises(ht.NumericsError):
        checked.run(feed_dict={**block.feeds, block.skip: IMAGES * np.inf})
    for executor in (plain, checked, plain, checked):
        executor.run(feed_dict=block.feeds)
    assert same_state(plain.state_dict(), checked.state_dict())


@pytest.mark.parametrize("inference", [False, True])
def test_nodes_that_would_be_fused_can_be_fetched(inference):
    block = Block()
    for node in (block.conv, block.bn, block.add):
        got, _ = run([node, block.relu], block.feeds, inference)
        exact, _ = run([node, block.relu], block.feeds, inference, optimize=False)
        assert max(map(error, got, exact)) < 1e-5


def test_watch_sees_each_step_with_its_true_values():
    block, seen = Block(), {}
    executor = ht.Executor([block.loss, block.train], seed=0)
    weight = executor.state_dict()["filter"]
    (conv, relu), _ = run([block.conv, block.relu], block.feeds, inference=False)
    with ht.debug.watch(executor, lambda step, *arrays: seen.update({step: arrays})):
        executor.run(feed_dict=block.feeds)
    assert list(seen) == executor.plan().steps
    values = {node: seen[step] for step in seen for node in step.nodes}
    assert np.array_equal(values[block.conv][0][1], weight)
    assert error(values[block.relu][0][0], conv) < 1e-6
    assert error(values[block.relu][1][0], relu) < 1e-6
    seen.clear()
    executor.run(feed_dict=block.feeds)
    assert not seen


def test_a_callback_that_raises_stops_the_run_and_check_numerics_stays_on():
    def stop(step, inputs, outputs):
        if step.op_type == "UpdateOp":
            raise KeyError("seen enough")

    block = Block()
    executor = ht.Executor([block.train], check_numerics=True)
    before = executor.state_dict()
    with ht.debug.watch(executor, stop):
        with pytest.raises(KeyError, match="seen enough"):
            executor.run(feed_dict=block.feeds)
        with pytest.raises(ht.NumericsError):
            executor.run(feed_dict={**block.feeds, block.x: IMAGES * np.nan})
    assert same_state(before, executor.state_dict())


def test_profile_counts_the_work_and_writes_a_trace(tmp_path):
    block = Block()
    head = ht.matmul_op(ht.array_reshape_op(block.relu, (4, -1)), ht.init.ones((108, 5)))
    executor = ht.Executor([head, block.train, *ht.gradients(block.loss, [block.x])])
    profile = ht.debug.profile(executor, feed_dict=block.feeds, runs=2)
    flops = {kind.op_type: kind.flops for kind in profile.op_types if kind.flops}
    passes = ["Conv2dOp", "Conv2dGradientOfDataOp", "Conv2dGradientOfFilterOp"]
    assert flops == {**dict.fromkeys(passes, 2 * IMAGES.size * 27), "MatMulOp": 2 * 4 * 108 * 5}
    (conv,) = (step for step in profile.steps if step.op_type == "Conv2dOp")
    assert conv.name == block.conv.name and conv.bytes >= 2 * IMAGES.nbytes + 81 * 4
    for timings in (profile.steps, profile.op_types):
        assert sum(timing.share for timing in timings) == pytest.approx(1)
        assert sum(timing.seconds for timing in timings) == pytest.approx(profile.seconds)
    assert all(word in str(profile) for word in ("GFLOP/s", "GB/s", "share", "bn"))

    profile.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    events = [event for event in events if event["name"] != "memory on cpu:0"]
    assert [event["name"] for event in events] == [step.name for step in profile.steps] * 2
    assert all(event["ph"] == "X" and {"pid", "tid"} <= set(event) for event in events)
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in zip(events, events[1:], strict=False))


def test_profile_leaves_weights_batches_and_dropout_as_they_were():
    data = ht.dataloader_op([ht.Dataloader(RNG.standard_normal((40, 3)), 8, shuffle=True)])
    y = ht.dropout_op(ht.batch_normalization_op(data, ht.init.ones((3,)), None), 0.5)
    nodes = [y, ht.optim.AdamOptimizer().minimize(ht.reduce_sum_op(y * y, None))]
    plain, profiled = ht.Executor(nodes, seed=0), ht.Executor(nodes, seed=0)
    for _ in range(2):
        ht.debug.profile(profiled)
        assert np.array_equal(plain.run()[0].asnumpy(), profiled.run()[0].asnumpy())
    assert same_state(plain.state_dict(), profiled.state_dict())


def test_the_tools_see_a_filter_that_its_back_end_has_transformed():
    """Large enough for the fastest convolutions, whose filter format cannot be read back."""
    x, weight = ht.placeholder_op("x"), ht.init.he_normal((64, 64, 3, 3), name="filter")
    conv = ht.conv2d_op(x, weight, padding=1)
    y, feeds = ht.relu_op(conv + x), {x: RNG.standard_normal((8, 64, 16, 16))}
    ht.testing.compare_backends([y, *ht.gradients(y, [x, weight])], feeds)

    executor, seen = ht.Executor([y], check_numerics=True), {}
    ht.debug.profile(executor, feed_dict=feeds, runs=1)  # this prepares the filter
    for _ in range(2):
        with ht.debug.watch(executor, lambda step, inputs, _: seen.update({step.op_type: inputs})):
            executor.run(feed_dict=feeds)
        assert np.array_equal(seen["Conv2dOp"][1], executor.state_dict()["filter"])
        executor.load_dict({"filter": np.full((64, 64, 3, 3), 0.5)})
    with pytest.raises(ht.NumericsError, match=f"(?s)^{conv.name}.*filter.* from 0.5 to 0.5"):
        executor.run(feed_dict={x: np.full((8, 64, 16, 16), 1e37)})
