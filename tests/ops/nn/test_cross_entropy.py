"""`cross_entropy_op` against PyTorch, and at its edges."""

import numpy as np
import pytest
from against_pytorch import assert_agrees
from support import run, slots

import hetu_bn as ht


def problem(seed):
    """Logits, a target of either kind, the weights if any, and the keywords."""
    rng = np.random.default_rng(seed)
    classes, samples = int(rng.integers(2, 6)), tuple(rng.integers(1, 4, rng.integers(4)))
    logits = rng.normal(0, 3, (*samples[:1], classes, *samples[1:]))
    options = {
        "reduction": ["mean", "sum", "none"][seed % 3],
        "label_smoothing": rng.choice([0, 0.2]),
    }
    if seed % 2:
        target = rng.uniform(size=logits.shape)
    else:
        options["ignore_index"] = int(rng.choice([-100, 1]))
        target = np.where(
            rng.random(samples) < 0.3, options["ignore_index"], rng.integers(classes, size=samples)
        )
        target.flat[0] = 0
    return logits, target, [rng.uniform(0.5, 2, classes)] * (rng.random() < 0.5), options


@pytest.mark.parametrize("seed", range(48))
def test_to_second_order_against_pytorch(seed):
    torch = pytest.importorskip("torch")
    logits, target, weight, options = problem(seed)

    def theirs(x, y):
        labels = y if y.shape == x.shape else y.long()
        return torch.nn.functional.cross_entropy(x, labels, *map(torch.tensor, weight), **options)

    def ours(x, y):
        return ht.cross_entropy_op(x, y, weight=weight[0] if weight else None, **options)

    assert_agrees(ours, theirs, [logits, target], backends=["numpy"])


@pytest.mark.parametrize("seed", range(12))
def test_it_is_exported(seed, tmp_path):
    ort = pytest.importorskip("onnxruntime")
    logits, target, weight, options = problem(seed)
    (x, y), feeds = slots(np.float32(logits), np.float32(target))
    loss = ht.cross_entropy_op(x, y, weight=weight[0] if weight else None, **options)
    (ours,), executor = run([loss], feeds, backends=["numpy"])
    ht.onnx.export(executor, [x, y], [loss], tmp_path / "loss.onnx")
    session = ort.InferenceSession(tmp_path / "loss.onnx")
    (theirs,) = session.run(None, {node.name: value for node, value in feeds.items()})
    assert theirs.shape == ours.shape
    np.testing.assert_allclose(theirs, ours, rtol=1e-5, atol=1e-6)


def test_a_batch_that_is_all_ignored_has_no_mean_and_no_gradient():
    (x, y), feeds = slots(np.ones((2, 3), np.float32), np.int64([-100, -100]))
    loss = ht.cross_entropy_op(x, y, label_smoothing=0.1)
    (value, grad), _ = run([loss, *ht.gradients(loss, [x])], feeds, backends=["numpy"])
    assert np.isnan(value) and not grad.any()


def test_the_mean_of_many_half_precision_losses_does_not_overflow():
    (x, y), feeds = slots(np.zeros((1, 2, 100_000), np.float16), np.zeros((1, 100_000), np.int64))
    assert run([ht.cross_entropy_op(x, y)], feeds, backends=["numpy"])[0] == [np.float16(np.log(2))]


def test_the_loss_and_its_gradient_check_the_labels_once():
    (x, y), feeds = slots(np.ones((2, 3), np.float32), np.float32([0, 3]))
    loss = ht.cross_entropy_op(x, y)
    executor = ht.Executor([loss, *ht.gradients(loss, [x])])
    with pytest.raises(ht.LabelError, match=r"(?s)from 0 to 2, got 3.*ht.cross_entropy_op\(x, y\)"):
        executor.run(feed_dict=feeds)
    steps = executor.plan(feed_shapes={x: (2, 3), y: (2,)}).steps
    assert [step.op_type for step in steps].count("SparseLabelsOp") == 1
    assert {step.backend for step in steps} == {"numba"}


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ((4, 1), {}, r"shape \(4,\) for class indices, or \(4, 3\) for probabilities"),
        ((4,), {"weight": [1, 2]}, r"weight must have shape \(3,\)"),
        ((4,), {"reduction": "avg"}, "reduction must be 'mean', 'sum' or 'none'"),
        ((4,), {"label_smoothing": 2}, "label_smoothing must be a number from 0 to 1"),
    ],
)
def test_it_names_what_is_wrong(target, options, message):
    x, y = ht.placeholder_op("x", shape=(4, 3)), ht.placeholder_op("y", shape=target)
    with pytest.raises(ht.GraphError, match=f"(?s){message}.*cross_entropy_op"):
        ht.cross_entropy_op(x, y, **options)
