"""Batch norm's arguments, its running statistics, and the graph-free calls."""

import numpy as np
import pytest
from batch_norm_cases import F32, exact, normal
from support import CPU_BACKENDS, backends_of, error, run, slots

import cpu_links
import hetu_bn as ht

each_backend = pytest.mark.parametrize("backend", CPU_BACKENDS)


@each_backend
@pytest.mark.parametrize(
    ("shape", "keywords", "named"),
    [
        ((4, 3), {"eps": -1e-5}, "eps"),
        ((4, 3), {"eps": float("nan")}, "eps"),
        ((4, 3), {"momentum": 1.5}, "momentum"),
        ((4, 3), {"data_format": "CHWN"}, "data_format"),
        ((4, 3, 2, 2), {"data_format": "NCL"}, "data_format"),
        ((4, 3), {"training": "yes"}, "training"),
        ((3,), {}, "node_in"),
        ((2, 3, 1, 1, 1, 2), {}, "node_in"),
        ((4, 5), {}, "bn_scale"),
        ((4, 3), {"bn_bias": ht.init.zeros((2,))}, "bn_bias"),
        ((4, 3, 3, 3), {"bn_bias": ht.init.zeros((1, 1, 1, 3))}, "bn_bias"),
        ((4, 3), {"bn_bias": np.zeros(3)}, "bn_bias"),
        ((4, 3), {"running_var": ht.init.ones((4,))}, "running_var"),
        ((4, 3), {"running_mean": ht.placeholder_op("p")}, "running_mean"),
        ((4, 3), {"mask": ht.init.ones((5, 1))}, "mask"),
    ],
)
def test_bad_arguments_are_named(shape, keywords, named, backend):
    (x,), feeds = slots(np.ones(shape, F32))
    with pytest.raises(ht.GraphError, match=named) as caught:
        keywords = {"bn_scale": ht.init.ones((3,)), "bn_bias": None, **keywords}
        run([ht.batch_normalization_op(x, **keywords)], feeds, backends=[backend])
    assert __file__ in str(caught.value)


@pytest.mark.parametrize("form", [(1,), (1, 1, 1, 1), (1, 1, 1)])
def test_gradients_keep_the_shape_given_for_one_channel(form):
    (x,), feeds = slots(normal(4, 1, 3, 3))
    weights = [ht.init.ones(form), ht.init.zeros(form)]
    grads, _ = run(ht.gradients(ht.batch_normalization_op(x, *weights) ** 3, weights), feeds)
    assert [grad.shape for grad in grads] == [form, form]


@each_backend
def test_cumulative_average(backend):
    x = ht.placeholder_op("x")
    y = ht.batch_normalization_op(x, None, None, momentum=None)
    executor = ht.Executor(
        {"train": [y], "read": [y.running_mean, y.running_var]}, backends=[backend]
    )
    batches = [normal(n, 3, seed=n) + n for n in (4, 9, 2)]
    for batch in batches:
        executor.run("train", feed_dict={x: batch}, inference=False)
    assert backends_of(executor, "BatchNormOp", "train") == {backend}
    mean, var = executor.run("read")
    assert error(mean, np.mean([batch.mean(0) for batch in batches], 0)) < 1e-6
    assert error(var, np.mean([batch.var(0, ddof=1) for batch in batches], 0)) < 1e-6


@each_backend
@pytest.mark.parametrize(("momentum", "expected"), [(0.5, 5.25), (None, 5.5)])
def test_shared_statistics_chain_in_creation_order(backend, momentum, expected):
    (x,), feeds = slots(F32([[0], [2]]))
    shared = {"running_mean": ht.init.zeros((1,), "mean"), "running_var": ht.init.ones((1,))}
    first = ht.batch_normalization_op(x, None, None, momentum, **shared)
    second = ht.batch_normalization_op(x * 10, None, None, momentum, **shared)
    _, executor = run([second, first], feeds, inference=False, backends=[backend])
    assert executor.state_dict()["mean"] == expected
    assert executor.param_nodes == []


def test_mode_follows_the_run():
    (x,), feeds = slots(F32([[0], [2]]))
    y = ht.batch_normalization_op(x, None, None, eps=0, name="bn")
    (dx,) = ht.gradients(y * y, [x])
    for nodes, inference, expected in [
        ([y], None, [0, 2]),
        ([y], False, [-1, 1]),
        ([y, dx], None, [-1, 1]),
        ([y, dx], True, [0, 2]),
    ]:
        values, executor = run(nodes, feeds, inference)
        assert values[0].ravel().tolist() == expected
        assert executor.state_dict()["bn_running_mean"].any() == (inference is False)
    assert values[1].ravel().tolist() == [0, 4]


def test_statistics_sized_by_the_first_feed_can_be_loaded_before_it():
    x = ht.placeholder_op("x")
    executor = ht.Executor([ht.batch_normalization_op(x, None, None, eps=0, name="bn")])
    executor.load_dict({"bn_running_mean": [1, 2], "bn_running_var": [4, 4]})
    assert executor.run(feed_dict={x: [[3, 3]]})[0].asnumpy().tolist() == [[1, 0.5]]
    with pytest.raises(ht.ShapeError, match="running_mean"):
        executor.run(feed_dict={x: [[3, 3, 3]]})


@pytest.mark.parametrize("wrap", [np.array, np.asfortranarray, lambda a: ht.array(a, ht.cpu())])
def test_calls_on_plain_arrays(wrap):
    x, dy = 1e4 + normal(8, 3, 5, 5), normal(8, 3, 5, 5, seed=1)
    scale, bias = F32([1, -2, 3]), F32([0.5, 0, -1])
    y, dx, frozen = (wrap(np.zeros_like(x)) for _ in range(3))
    running_mean, running_var, mean, var, dscale, dbias = (wrap(np.ones(3, F32)) for _ in range(6))
    cpu_links.batch_norm(wrap(x), scale, bias, y, running_mean, running_var, mean, var, 0.25, 1e-5)
    cpu_links.batch_norm_gradient(dy, wrap(x), scale, dx, dscale, dbias, mean, var, 1e-5)
    want = exact(x, dy, scale, bias)
    for got, right in zip((y, dx, dscale, dbias, mean, var), want, strict=True):
        assert error(got, right) < 1e-6
    assert error(running_mean, 0.75 + want[4] / 4) < 1e-6
    assert error(running_var, 0.75 + want[5] * 200 / 199 / 4) < 1e-6
    cpu_links.batch_norm_inference(x, scale, None, frozen, F32([1e4] * 3), F32([4] * 3), 0)
    assert error(frozen, (x - 1e4) * scale[:, None, None] / 2) < 1e-6


def test_plain_calls_check_before_they_write():
    x, y, vector = normal(4, 3), np.zeros((4, 3), F32), np.ones(3, F32)
    with pytest.raises(ValueError, match="bn_scale"):
        cpu_links.batch_norm_inference(x, vector[:2], vector, y, vector, vector, 1e-5)
    with pytest.raises(ValueError, match="output"):
        cpu_links.batch_norm_inference(x, vector, vector, y[:2], vector, vector, 1e-5)
    with pytest.raises(ValueError, match="eps"):
        cpu_links.batch_norm_inference(x, vector, vector, y, vector, vector, -1)
    with pytest.raises(ValueError, match="save_var"):
        cpu_links.batch_norm(x, vector, vector, y, vector, vector, vector, np.ones(4), 0.1, 1e-5)
    assert not y.any() and (vector == 1).all()
