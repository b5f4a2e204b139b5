"""The U-Net, the DCGAN and the masked 1-D network, against PyTorch from the same weights."""

import dcgan
import masked_sequences
import numpy as np
import pytest
import unet
from PIL import Image
from support import error, large_numpy_steps
from train_resnet import digits

torch = pytest.importorskip("torch")
F = torch.nn.functional


class Twin(dict):
    """An executor's weights and running statistics, as float64 tensors."""

    def __init__(self, executor):
        state = {name: x for name, x in executor.state_dict().items() if "/" not in name}
        super().__init__(
            (name, torch.tensor(np.float64(x), requires_grad="running" not in name))
            for name, x in state.items()
        )
        self.training = True

    def adam(self, *arguments, prefix=""):
        chosen = [x for name, x in self.items() if x.requires_grad and name.startswith(prefix)]
        return torch.optim.Adam(chosen, *arguments)

    def layer(self, name):
        return self[f"{name}_weight"], self.get(f"{name}_bias")

    def norm(self, x, name):
        statistics = self[f"{name}_bn_running_mean"], self[f"{name}_bn_running_var"]
        return F.batch_norm(x, *statistics, *self.layer(f"{name}_bn"), self.training)


def follow(executor, twin, network, rate, batches):
    """Trains both as classifiers, and then compares their logits in inference."""
    optimizer = twin.adam(rate)
    for feeds in batches:
        (x, data), (_, truth) = feeds.items()
        got, _ = executor.run("train", feed_dict=feeds)
        optimizer.zero_grad()
        (want := F.cross_entropy(network(data), torch.tensor(truth))).backward()
        optimizer.step()
        assert float(got) == pytest.approx(want.item(), rel=1e-3)
    twin.training = False
    assert error(executor.run("test", feed_dict={x: data})[0], network(data).detach()) < 1e-3
    for name in ("train", "test"):
        assert not large_numpy_steps(executor, name, data.size)


def test_the_unet_follows_pytorch():
    (executor, x, labels), rng = unet.build(), np.random.default_rng(0)
    twin = Twin(executor)

    def twice(h, name):
        for part in (f"{name}_a", f"{name}_b"):
            h = twin.norm(F.conv2d(h, *twin.layer(part), padding=1), part).relu()
        return h

    def network(pictures):
        skips = [twice(torch.tensor(pictures).double(), "down0")]
        for level in (1, 2):
            skips.append(twice(F.max_pool2d(skips[-1], 2), f"down{level}"))
        h = skips[2]
        for level in (1, 0):
            larger = F.interpolate(h, skips[level].shape[2:], mode="bilinear")
            h = twice(torch.cat([skips[level], larger], 1), f"up{level}")
        return F.conv2d(h, *twin.layer("head"))

    batches = [dict(zip([x, labels], unet.scenes(rng, 4, 23), strict=True)) for _ in range(4)]
    follow(executor, twin, network, 0.01, batches)


def test_the_masked_network_follows_pytorch_and_ignores_padding():
    (executor, tokens, labels), rng = masked_sequences.build(), np.random.default_rng(0)
    twin = Twin(executor)

    def network(batch):
        """Batch norm sees the real tokens alone, as rows."""
        batch = torch.tensor(batch)
        real, h = batch != 0, twin["embedding"][batch] * (batch != 0)[..., None]
        for name in ("conv0", "conv1"):
            convolved = F.conv1d(h.mT, *twin.layer(name), padding=2).mT
            h = torch.zeros_like(h).index_put((real,), twin.norm(convolved[real], name).relu())
        return h.amax(1) @ twin["head_weight"] + twin["head_bias"]

    batches = [masked_sequences.sequences(rng, 12) for _ in range(4)]
    assert len({batch.shape for batch, _ in batches}) > 1
    follow(executor, twin, network, 0.01, [{tokens: x, labels: y} for x, y in batches])
    batch, truth = batches[0]
    (logits,) = executor.run("test", feed_dict={tokens: batch})
    (longer,) = executor.run("test", feed_dict={tokens: np.pad(batch, [(0, 0), (0, 9)])})
    assert error(longer, logits) < 1e-5


def test_the_dcgan_follows_pytorch():
    (executor, noise, real), rng = dcgan.build(), np.random.default_rng(0)
    twin, pictures = Twin(executor), digits()[0]
    optimizers = [twin.adam(1e-3, (0.5, 0.999), prefix=prefix) for prefix in "cg"]

    def generator(code):
        h = twin.norm(F.conv_transpose2d(torch.tensor(code), *twin.layer("g0")), "g0").relu()
        h = twin.norm(F.conv_transpose2d(h, *twin.layer("g1"), 2, 1), "g1").relu()
        return F.conv_transpose2d(h, *twin.layer("g2"), 2, 1).tanh()

    def critic(h):
        h = F.conv2d(
            F.leaky_relu(F.conv2d(h, *twin.layer("c0"), 2, 1), 0.2), *twin.layer("c1"), 2, 1
        )
        return F.conv2d(F.leaky_relu(twin.norm(h, "c1"), 0.2), *twin.layer("c2"))

    for _ in range(4):
        code, batch = rng.normal(size=(8, dcgan.CODE, 1, 1)), rng.choice(pictures, 8)
        got = executor.run("train", feed_dict={noise: code, real: batch})
        real_score = critic(F.interpolate(torch.tensor(2 * batch - 1), 16, mode="bilinear"))
        made_score = critic(generator(code))
        losses = [F.softplus(-real_score).mean() + F.softplus(made_score).mean()]
        losses.append(F.softplus(-made_score).mean())
        for optimizer, loss in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            loss.backward(inputs=optimizer.param_groups[0]["params"], retain_graph=True)
        for optimizer in optimizers:
            optimizer.step()
        assert [*map(float, got[:2])] == pytest.approx([x.item() for x in losses], rel=1e-3)
    twin.training = False
    assert (
        error(executor.run("sample", feed_dict={noise: code})[0], generator(code).detach()) < 1e-3
    )
    for name in ("train", "sample"):
        assert not large_numpy_steps(executor, name, batch.size)


@pytest.mark.slow
def test_the_masked_network_learns():
    assert masked_sequences.main() > 0.95


@pytest.mark.slow
def test_the_unet_learns_and_saves_a_picture(tmp_path):
    assert unet.main(tmp_path / "unet.png") > 0.98
    with Image.open(tmp_path / "unet.png") as picture:
        _, truth, found = np.split(np.asarray(picture), 3)
    assert (truth == found).mean() > 0.98 > (truth == 0).mean()


@pytest.mark.slow
def test_the_dcgan_learns_where_the_ink_goes_and_saves_a_picture(tmp_path):
    made = dcgan.main(tmp_path / "dcgan.png", steps=400).reshape(-1, 8, 2, 8, 2).mean((2, 4))
    real = digits()[0]
    for summary in (np.mean, np.std):
        assert np.corrcoef(summary(made, 0).ravel(), summary(real, 0).ravel())[0, 1] > 0.8
    with Image.open(tmp_path / "dcgan.png") as picture:
        assert np.ptp(picture) > 200
