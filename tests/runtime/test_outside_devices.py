"""A device made with public names alone, whose arrays show nothing and whose queue lags."""

import signal

import numpy as np
import pytest
from resnet import resnet
from support import error

import hetu_bn as ht
from hetu_bn.extend import Declined, Kernel

queue = []


class Handle:
    __slots__ = ("secret",)

    def __init__(self, array):
        self.secret = array


class Lagging(ht.extend.Device):
    """It does nothing until the host reads."""

    def __init__(self, device_id):
        if device_id > 1:
            raise OSError("no such card")

    def allocate(self, nbytes):
        if nbytes > 2**26:
            raise MemoryError
        return Handle(np.full(nbytes, 0xFF, np.uint8))

    def view(self, buffer, offset, shape, dtype, strides):
        assert offset % 256 == 0 and buffer.secret.base is None
        return Handle(np.ndarray(shape, dtype, buffer.secret, offset, strides))

    def from_host(self, target, source):
        assert source.flags.c_contiguous
        self.copy(target, Handle(source.copy()))

    def to_host(self, array):
        while queue:
            queue.pop(0)()
        return array.secret.copy("K")

    def copy(self, target, source):
        assert (target.secret.shape, target.secret.dtype) == (
            source.secret.shape,
            source.secret.dtype,
        )
        queue.append(lambda: np.copyto(target.secret, source.secret))


def ufunc(function):
    def rule(node, inputs, outputs):
        if outputs[0].dtype != np.float32:
            raise Declined("only float32")

        def kernel(inputs, outputs):
            queue.append(lambda: function(*(x.secret for x in inputs), out=outputs[0].secret))

        return kernel

    return rule


@pytest.fixture(autouse=True)
def card():
    ht.extend.register_device("card", Lagging)
    rules = {"AddOp": ufunc(np.add), "MulOp": ufunc(np.multiply), "TanhOp": ufunc(np.tanh)}
    ht.extend.register_backend("lagging", rules, "card")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("size", [3, 9000])
def test_a_run_only_queues_work(size):
    x, data = ht.placeholder_op("x"), normal(2, size)
    y = ht.tanh_op(ht.transpose_op(x) * ht.Variable("w", [2.0, 3.0]) + np.float32([1, 0]))
    executor = ht.Executor([y, x], ctx="card:0")
    feed = data.copy()
    first = executor.run(feed_dict={x: feed})
    feed[...] = 0
    second = executor.run(feed_dict={x: ht.array(-data, "card:0")})
    assert len(queue) > 6 and str(first[0].ctx) == "card:0"
    for (value, same), given in [(first, data), (second, -data)]:
        assert error(value, np.tanh(given.T * [2, 3] + [1, 0])) < 1e-6 and error(same, given) == 0
    assert {step.backend for step in executor.plan().steps} == {"lagging", "device"}


def test_what_it_declines_runs_on_the_host_and_the_plan_says_so():
    x = ht.placeholder_op("x", dtype=np.float64)
    executor = ht.Executor([ht.tanh_op(ht.cast_op(ht.tanh_op(x), np.float32))], ctx="card")
    assert error(executor.run(feed_dict={x: [1.0]})[0], np.tanh(np.tanh([1.0]))) < 1e-6
    first, *_, last = (step for step in executor.plan().steps if step.nodes)
    assert first.device == ht.cpu() and last.backend == "lagging"
    assert "card:0" in first.fallback_reason and "lagging: only float32" in first.fallback_reason
    assert "cpu:0 to card:0" in executor.plan()._repr_html_()


def test_a_resnet_trains_saves_and_loads(tmp_path):
    x = ht.placeholder_op("x")
    logits = ht.dropout_op(resnet(x, blocks=1, widths=(4, 8)), 0.5)
    loss = ht.reduce_mean_op(logits * logits, None)
    groups = {"train": [loss, ht.optim.MomentumOptimizer(0.1).minimize(loss)], "test": [logits]}
    here, there = (ht.Executor(groups, ctx=ctx, seed=0) for ctx in ("cpu", "card:0"))
    feeds = {x: normal(4, 3, 8, 8)}
    for name in ["train", "test"] * 2:
        assert error(there.run(name, None, feeds)[0], here.run(name, None, feeds)[0]) < 1e-4
    assert "lagging" in {step.backend for step in there.plan("train").steps}
    here.run("train", None, feeds)
    here.save(tmp_path, "run")
    there.load(tmp_path, "run")
    assert error(there.run("test", None, feeds)[0], here.run("test", None, feeds)[0]) < 1e-4
    assert "lagging" in ht.debug.profile(there, "train", feeds, runs=1)._repr_html_()
    checked = ht.Executor(groups, there.config, check_numerics=True)
    assert error(checked.run("train", None, feeds)[0], here.run("train", None, feeds)[0]) < 1e-4


def test_ctrl_c_does_not_split_a_commit(monkeypatch):
    a, b = ht.Variable("a", [2.0]), ht.Variable("b", [3.0])
    executor = ht.Executor([ht.optim.SGDOptimizer(1).minimize(a * b)], ctx="card:0")
    variables = [array.native.secret for array in executor._store.arrays.values()]
    copy = Lagging.copy

    def interrupted(self, target, source):
        copy(self, target, source)
        if any(np.shares_memory(target.secret, variable) for variable in variables):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Lagging, "copy", interrupted)
    with pytest.raises(KeyboardInterrupt):
        executor.run()
    assert executor.state_dict() == {"a": -1, "b": 1}
    with pytest.raises(KeyboardInterrupt):
        executor.load_dict({"a": [5], "b": [6]})
    assert executor.state_dict() == {"a": 5, "b": 6}


def test_its_arrays():
    array = ht.array([[1, 2], [3, 4]], "card:0")
    other = array.copyto(ht.empty((2, 2), "card:1"))
    array[0] = 7
    assert np.asarray(array).tolist() == [[7, 7], [3, 4]] and other[0].tolist() == [1, 2]
    assert (array.shape, array.dtype) == ((2, 2), np.float32)
    assert ht.array(array, ht.cpu(), np.int8).asnumpy().tolist() == [[7, 7], [3, 4]]
    array -= other
    assert str(array.ctx) == "card:0" and (array * other).tolist() == [[6, 10], [0, 0]]
    with pytest.raises(BufferError, match="asnumpy"):
        np.from_dlpack(array)
    with pytest.raises(ht.OutOfMemoryError, match="card:0 is out of memory"):
        ht.empty((2**25,), "card:0")


@pytest.mark.parametrize("ctx", ["cpu", "card"])
def test_a_rule_gets_the_layouts_that_it_asks_for(ctx):
    seen = []

    def rule(node, inputs, outputs):
        def kernel(arrays, results):
            x, out = (getattr(each[0], "secret", each[0]) for each in (arrays, results))
            seen.append((inputs[0].layout, x.strides, out.strides))
            queue.append(lambda: np.tanh(x, out=out)) if ctx == "card" else np.tanh(x, out=out)

        return Kernel(kernel, {0: [1, 2, 0]}, {0: (2, 0, 1)})

    ht.extend.register_backend("turned", {"TanhOp": rule}, ctx)
    x, data = ht.placeholder_op("x"), normal(2, 3, 5)
    executor = ht.Executor([ht.tanh_op(ht.tanh_op(x))], ctx=ctx, backends=["turned"])
    assert error(executor.run(feed_dict={x: data})[0], np.tanh(np.tanh(data))) < 1e-6
    assert seen == [(layout, (4, 40, 8), (12, 4, 24)) for layout in [(0, 1, 2), (2, 0, 1)]]


@pytest.mark.parametrize("layouts", [{0: (0, 0)}, {0: (0,)}, {1: (0, 1)}, {0: None}])
def test_a_bad_layout_is_refused(layouts):
    ht.extend.register_backend("bad", {"TanhOp": lambda *_: Kernel(print, layouts)})
    x = ht.placeholder_op("x")
    with pytest.raises(ht.BackendError, match=r"(?s)layout of input.*test_outside_devices.py"):
        ht.Executor([ht.tanh_op(x)], backends=["bad"]).plan(feed_shapes={x: (2, 2)})


@pytest.mark.parametrize("takes", [True, False])
def test_a_fused_step_is_offered_as_its_parts(takes):
    functions = {"AddOp": np.add, "MulOp": np.multiply, "TanhOp": np.tanh}

    def fused(parts, inputs, outputs):
        if not takes:
            raise Declined("too long")

        def job(arrays, results):
            values = {spec.id: x.secret for spec, x in zip(inputs, arrays, strict=True)}
            for node, sources, (made,) in parts:
                values[made.id] = functions[node.op_type](*(values[spec.id] for spec in sources))
            for spec, out in zip(outputs, results, strict=True):
                if out is not None:
                    out.secret[...] = values[spec.id]

        return lambda *arrays: queue.append(lambda: job(*arrays))

    rules = {op_type: ufunc(function) for op_type, function in functions.items()}
    ht.extend.register_backend("lagging", rules, "card", fused=fused)
    x, w, data = ht.placeholder_op("x"), ht.Variable("w", [2.0, 3.0], ctx="cpu"), normal(2, 5)
    turned = ht.transpose_op(x)
    total = turned * turned + w
    executor = ht.Executor([ht.tanh_op(total) * turned, total], ctx="card")
    got, want = executor.run(feed_dict={x: data}), data.T**2 + [2, 3]
    assert error(got[0], np.tanh(want) * data.T) < 1e-6 and error(got[1], want) < 1e-6
    assert sum(step.backend == "lagging" for step in executor.plan().steps) == (1 if takes else 4)


def test_mistakes_with_devices_are_named():
    ht.extend.register_device("wrong", str)
    for use, text in [
        (lambda: ht.extend.register_device("gpu", Lagging), "already registered"),
        (lambda: ht.extend.register_device("My NPU", Lagging), "lower-case"),
        (lambda: ht.extend.register_device("other", None), "function or a class"),
        (lambda: ht.empty((1,), "absent:0"), "kinds of device are .*card"),
        (lambda: ht.empty((1,), "card:2"), "card:2 cannot be used: no such card"),
        (lambda: ht.empty((1,), "wrong:0"), "must return an ht.extend.Device"),
    ]:
        with pytest.raises(ht.DeviceError, match=text):
            use()


@pytest.mark.parametrize(
    "op_type",
    ["DropoutOp", "StopGradientOp", "TransposeOp", "ReshapeOp", "SumToOp", "OptimizerOp"]
    + ["BatchNormGradientOfDataOp", "PlaceholderOp"],
)
def test_a_rule_that_can_never_be_called_is_warned_about(op_type):
    with pytest.warns(ht.BackendWarning, match=f"{op_type} will never be called"):
        ht.extend.register_backend("idle", {op_type: print})
