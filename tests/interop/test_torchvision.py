"""Networks of torchvision, converted at one image size and used at others."""

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")
torchvision = pytest.importorskip("torchvision", reason="needs torchvision")

from torch_checks import NUMPY, assert_close, check_module, feeds_for  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "settings"), [("resnet18", {}), ("squeezenet1_1", {"dropout": 0})]
)
def test_a_classifier_trains_at_another_size(name, settings):
    torch.manual_seed(0)
    module = torchvision.models.get_model(name, num_classes=5, **settings).double()
    example, x = torch.zeros(1, 3, 64, 64).double(), torch.randn(3, 3, 45, 38).double()
    model, executor = check_module(module, x, examples=(example,), tolerance=1e-8, **NUMPY)
    assert model.inputs[0].shape == (None, 3, None, None)
    model.copy_to(module, executor)
    x = torch.randn(1, 3, 32, 32).double()
    assert_close(executor.run(feed_dict=feeds_for(model, x)), module.eval()(x), 1e-8)
