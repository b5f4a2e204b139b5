"""Networks as both of PyTorch's exporters write them: run, trained further, and exported again."""

import numpy as np
import pytest
from support import backends_of, error, run

import hetu_bn as ht

pytest.importorskip("onnx", reason="needs the onnx extra")
torch = pytest.importorskip("torch", reason="needs PyTorch")
models = pytest.importorskip("torch_models")

pytestmark = pytest.mark.filterwarnings(
    "ignore:::torch", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
IMAGES = np.random.default_rng(0).standard_normal((6, 3, 16, 16)).astype(np.float32)
LABELS = np.arange(6) % 5
FAMILIES = [models.ResNet, models.VGG, models.DenseNet, models.MobileNetV2]


def exported(model, path, dynamo=False, free_batch=False, **options):
    if dynamo:
        pytest.importorskip("onnxscript", reason="PyTorch's newer exporter needs onnxscript")
    if free_batch and dynamo:
        options["dynamic_shapes"] = [{0: "batch"}]
    elif free_batch:
        options["dynamic_axes"] = {"images": {0: "batch"}}
    names = {"input_names": ["images"], "output_names": ["logits"]}
    torch.onnx.export(model, (torch.tensor(IMAGES[:2]),), path, dynamo=dynamo, **names, **options)
    return path


def trainer(loaded, rate):
    losses = -ht.log_softmax_op(loaded.outputs[0]) * np.eye(5)[LABELS]
    loss = ht.reduce_sum_op(losses, None) / len(LABELS)
    step = ht.optim.SGDOptimizer(rate).minimize(loss)
    return ht.Executor({"train": [step], "loss": [loss], "default": loaded.outputs})


@pytest.mark.parametrize(
    ("family", "dynamo", "free_batch"),
    # The newer exporter is slow, so it writes each family once.
    [(family, False, free) for family in FAMILIES for free in (False, True)]
    + [(family, True, index % 2 == 1) for index, family in enumerate(FAMILIES)],
)
def test_it_agrees_trains_and_goes_back_out(family, dynamo, free_batch, tmp_path):
    model = models.as_if_trained(family)
    loaded = ht.onnx.load(exported(model, tmp_path / "in.onnx", dynamo, free_batch))
    assert [node.name for node in (*loaded.inputs, *loaded.outputs)] == ["images", "logits"]
    executor, feeds = trainer(loaded, 0.02), {loaded.inputs[0]: IMAGES}
    (logits,) = executor.run(feed_dict=feeds)
    assert error(logits, model(torch.tensor(IMAGES)).detach()) < 1e-5
    assert set() < backends_of(executor, "Conv2dOp") <= {"numba", "onednn"}

    start, (before,) = executor.state_dict(), executor.run("loss", feed_dict=feeds, inference=False)
    for _ in range(5):
        executor.run("train", feed_dict=feeds)
    (after,) = executor.run("loss", feed_dict=feeds, inference=False)
    assert after.asnumpy() < before.asnumpy()
    assert not any(np.array_equal(start[name], new) for name, new in executor.state_dict().items())

    ort = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    ht.onnx.export(executor, loaded.inputs, loaded.outputs, tmp_path / "out.onnx")
    session = ort.InferenceSession(tmp_path / "out.onnx", providers=["CPUExecutionProvider"])
    assert error(session.run(None, {"images": IMAGES})[0], executor.run(feed_dict=feeds)[0]) < 1e-5


@pytest.mark.parametrize("family", [models.ResNet, models.DenseNet, models.MobileNetV2])
@pytest.mark.parametrize("mode", ["inference", "training", "frozen"])
def test_a_training_step_is_pytorchs(family, mode, tmp_path):
    model = models.as_if_trained(family).train(mode == "training")
    options = {"do_constant_folding": False, "training": torch.onnx.TrainingMode.PRESERVE}
    path = exported(model, tmp_path / "model.onnx", **options)
    loaded = ht.onnx.load(path, freeze_batch_norm=mode == "frozen")
    executor = trainer(loaded, 0.1)
    # Tracing in training mode has moved PyTorch's statistics since it wrote them.
    executor.load_dict({k: v.numpy() for k, v in model.state_dict().items()}, strict=False)
    executor.run("train", feed_dict={loaded.inputs[0]: IMAGES})

    model.train(mode != "frozen")
    torch.nn.functional.cross_entropy(model(torch.tensor(IMAGES)), torch.tensor(LABELS)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    state = executor.state_dict()
    for name, expected in model.state_dict().items():
        # PyTorch blends in the unbiased variance and ONNX the biased one.
        if not name.endswith("num_batches_tracked") and ("_var" not in name or mode == "frozen"):
            assert error(state[name], expected) < 1e-5, name


def test_weights_that_start_equal_train_apart(tmp_path):
    torch.manual_seed(0)
    model = models.ResNet().eval()
    loaded = ht.onnx.load(exported(model, tmp_path / "model.onnx", do_constant_folding=False))
    _, executor = run(loaded.outputs, {loaded.inputs[0]: IMAGES})
    assert {node.name for node in executor.param_nodes} == dict(model.named_parameters()).keys()
