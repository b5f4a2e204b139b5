"""The training step of examples/finetune_resnet50.py: through `from_torch`, and in PyTorch."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import finetune_resnet50 as example  # noqa: E402


def make(work, variant, threads):
    torch.set_num_threads(threads)
    (batch, size), module = work, example.load()
    images, labels = example.patches(example.sample_photos(), batch, np.random.default_rng(0), size)
    images = np.ascontiguousarray(images)
    if variant == "ours":
        *_, train = example.trainer(module, size, num_threads=threads)
        return lambda: [[train(images, labels)]]

    layout = torch.contiguous_format if variant == "eager" else torch.channels_last
    module.train().to(memory_format=layout)
    forward = torch.compile(module) if variant == "compile" else module
    optimizer = torch.optim.SGD(module.parameters(), example.RATE, example.MOMENTUM)

    def step():
        optimizer.zero_grad()
        logits = forward(torch.from_numpy(images).contiguous(memory_format=layout)).logits
        loss = F.cross_entropy(logits, torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        return [[loss.item()]]

    return step
