"""Checkpoints that release 0.2 saved from converted modules. Never write the files again."""

from pathlib import Path

import numpy as np
import pytest

import hetu_bn as ht

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch import nn  # noqa: E402

FOLDER, NAME = Path(__file__).parents[1] / "fixtures", "converted_module_v1.safetensors"
X = np.sin(np.arange(24, dtype=np.float32)).reshape(4, 2, 3)


class Module(nn.Module):
    """Has each part that the release froze, ran or stored in another way."""

    def __init__(self):
        super().__init__()
        self.stem, self.teacher, self.tied = (nn.Conv1d(2, 2, 1) for _ in range(3))
        self.body = nn.utils.parametrizations.spectral_norm(nn.Conv1d(2, 2, 1))
        self.tied.weight = self.teacher.weight
        self.norm, self.kept = nn.BatchNorm1d(2, momentum=None), nn.BatchNorm1d(2).eval()
        self.watcher, self.aux = nn.BatchNorm1d(2), nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())

    def train(self, mode=True):
        self.stem.requires_grad_(False)
        return super().train(mode)

    def forward(self, x):
        h = self.norm(self.body(self.kept(self.stem(x))))
        self.watcher(h)
        with torch.inference_mode():
            target = self.teacher(x)
        return nn.functional.dropout(self.tied(h), 0.1, self.training) - target.clone(), self.aux(h)


def trainer():
    """The file holds this executor after two runs."""
    torch.manual_seed(0)
    model = ht.from_torch(Module(), (torch.tensor(X),))
    step = ht.optim.AdamOptimizer(0.1).minimize((model.outputs[0] ** 2).mean())
    return ht.Executor([step], backends=["numpy"], seed=0), {model.inputs[0]: X}


def test_it_loads_and_training_goes_on():
    (executor, feeds), stored = trainer(), ht.checkpoint.read(FOLDER / NAME)
    executor.load(FOLDER, NAME)
    state = executor.state_dict()
    # What is left out is the optimizer's state for the frozen stem, and what counts for nothing.
    left_out = {name for name in stored if name not in state}
    assert all(
        name.startswith(("stem.weight/", "stem.bias/", "dropout_key", "kept.num"))
        for name in left_out
    )
    for name in stored.keys() - left_out:
        np.testing.assert_array_equal(state[name], stored[name])
    executor.run(feed_dict=feeds)
    state = executor.state_dict()
    assert [value.item() for name, value in state.items() if name.endswith("/steps")] == [3]
    assert (state["stem.weight"] == stored["stem.weight"]).all()
    assert (state["norm.weight"] != stored["norm.weight"]).all()


def autoencoder(cloned):
    """The release trained the decoder's view of the encoder's weight as a weight of its own."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 3))
    view = module[0].weight.detach().T
    module[1].weight = nn.Parameter(view.clone() if cloned else view)
    model = ht.from_torch(module, (torch.tensor(X),))
    step = ht.optim.AdamOptimizer(0.1).minimize((model.outputs[0] ** 2).mean())
    return ht.Executor([step], backends=["numpy"], seed=0), {model.inputs[0]: X}


def test_views_that_drifted_apart_load_whole_once_they_are_cloned():
    name = "untied_views_v1.safetensors"
    with pytest.raises(ht.HetuError, match=r"1\.weight"):
        autoencoder(cloned=False)[0].load(FOLDER, name)
    (executor, _), stored = autoencoder(cloned=True), ht.checkpoint.read(FOLDER / name)
    executor.load(FOLDER, name)
    assert (stored["0.weight"] != stored["1.weight"].T).any()
    assert executor.state_dict().keys() == stored.keys()
    for key, value in executor.state_dict().items():
        np.testing.assert_array_equal(value, stored[key])
