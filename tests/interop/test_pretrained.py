"""The examples with published weights. Only the tests that load those need the hub."""

import numpy as np
import pytest
from resnet18 import STATISTICS, WIDTHS, random_weights
from safetensors.numpy import save_file

example = pytest.importorskip("pretrained_resnet18", reason="needs the pretrained extra")


@pytest.fixture(scope="module")
def published():
    pytest.importorskip("huggingface_hub", reason="needs the pretrained extra")
    try:
        return example.load_weights()
    except OSError as error:
        pytest.skip(f"{example.MODEL} cannot be downloaded: {error}")


def test_logits_are_within_1e_4_of_pytorch(published):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    from torch_models import ResNet

    model = ResNet(WIDTHS, blocks=2, classes=1000).eval()
    model.load_state_dict({name: torch.tensor(array) for name, array in published.items()})
    images = np.stack([example.prepared(photo) for photo in example.sample_photos()])
    logits = example.classify(published, images)
    assert np.abs(logits - model(torch.tensor(images)).detach().numpy()).max() < 1e-4
    assert logits[0].argmax() == 442  # the temple's roofs pass for a bell cote


def test_fine_tuning_learns_and_keeps_the_published_statistics(published):
    executor, losses, accuracy = example.fine_tune(published, example.sample_photos())
    assert losses[-1] < losses[0] / 2
    assert accuracy > 0.9
    state = executor.state_dict()
    for name, array in published.items():
        if not name.endswith("num_batches_tracked"):
            assert np.array_equal(state[name], array) == name.endswith(STATISTICS), name


def test_weights_from_a_folder_and_a_photograph_from_a_file(tmp_path, capsys):
    weights = random_weights(widths=(4, 4, 8, 8), classes=7)
    save_file(weights, tmp_path / example.FILE)
    photo = example.sample_photos()[1].convert("L").resize((50, 90))
    photo.save(tmp_path / "grey.png")
    example.main(["--weights", str(tmp_path), "--photo", str(tmp_path / "grey.png")])
    best = example.classify(weights, example.prepared(photo)[None]).argmax()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith(f"ImageNet class {best:3}")
    assert lines[-1].startswith("fine-tuned")


@pytest.mark.parametrize("content", [None, b"damaged"])
def test_without_weights_it_says_which_file_to_put_where(content, tmp_path, capsys):
    if content:
        (tmp_path / example.FILE).write_bytes(content)
    with pytest.raises(SystemExit):
        example.main(["--weights", str(tmp_path)])
    assert "Put model.safetensors of timm/resnet18.a1_in1k in a folder" in capsys.readouterr().err


@pytest.mark.slow
def test_the_published_resnet_50_is_fine_tuned_and_handed_back():
    finetune = pytest.importorskip("finetune_resnet50", reason="needs the models extra")
    try:
        module = finetune.load()
    except OSError as error:
        pytest.skip(f"{finetune.MODEL} cannot be downloaded: {error}")
    # After a shorter run on smaller batches, the accuracy depends on rounding, in PyTorch too.
    losses, accuracy, gap = finetune.fine_tune(module)
    assert losses[-1] < losses[0] / 2
    assert accuracy > 0.9 and gap < 1e-3
