"""A checkpoint that release 0.2 saved from a converted module. Never write the file again."""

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
