"""`torch.compile` with our back end, on networks of torchvision, step for step against PyTorch."""

import copy

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")
models = pytest.importorskip("torchvision.models", reason="needs torchvision")

from compile_checks import assert_same, compiled, images, outcome, ran_here  # noqa: E402
from torch.nn import functional as F  # noqa: E402

pytestmark = pytest.mark.slow


def check_training(module, loss_of):
    """Each step starts from PyTorch's weights, since a deep network blows rounding up.

    Rounding also flips a ReLU here and there, so the gradients are compared as one vector.
    """
    twin, weights = copy.deepcopy(module), []

    def script(module, run):
        optimizer = torch.optim.SGD(module.parameters(), 0.01, 0.9)
        for step in range(2):
            if run is module:
                weights.append([x.detach().clone() for x in module.parameters()])
            for x, values in zip(module.parameters(), weights[step], strict=True):
                x.data.copy_(values)
            optimizer.zero_grad()
            (loss := loss_of(run)).backward()
            optimizer.step()
            gradient = torch.cat([x.grad.ravel() for x in module.parameters()])
            yield loss, [*module.buffers()], gradient

    want = outcome(script, module, lambda module: module)["yielded"]
    with ran_here():
        got = outcome(script, twin, compiled)["yielded"]
    for (*ours, gradient), (*theirs, expected) in zip(got, want, strict=True):
        assert_same(ours, theirs, 1e-3)
        assert (gradient - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("name", "settings"), [("resnet18", {}), ("mobilenet_v3_small", {"dropout": 0})]
)
def test_a_classifier(name, settings):
    torch.manual_seed(0)
    module = models.get_model(name, num_classes=8, **settings)
    check_training(module, lambda run: F.cross_entropy(run(images(8, 64, 64)), torch.arange(8)))


def test_ssdlite_with_its_loss():
    def loss(run):
        pictures = [torch.rand(3, 60, 70) for _ in range(8)]
        boxes = torch.tensor([[5.0, 5, 40, 30], [20, 10, 45, 55]])
        targets = [{"boxes": boxes[:n], "labels": torch.tensor([1, 2])[:n]} for n in [1, 2] * 4]
        return sum(run(pictures, targets).values())

    torch.manual_seed(0)
    module = models.detection.ssdlite320_mobilenet_v3_large(num_classes=3, weights_backbone=None)
    module.transform.fixed_size = 128, 128
    check_training(module, loss)
