"""An ordinary PyTorch script, which trains a small ResNet on handwritten digits.

One line hands its model to hetu_bn.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split


def conv_bn(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = conv_bn(width, width), conv_bn(width, width)

    def forward(self, x):
        return F.relu(x + self.second(F.relu(self.first(x))))


def main(epochs=6):
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    train, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
    batches = DataLoader(train, batch_size=64, shuffle=True)

    model = nn.Sequential(
        *(conv_bn(1, 32), nn.ReLU(), Block(32), Block(32)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )
    model = torch.compile(model, backend="hetu_bn")  # the one line

    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, epochs * len(batches))
    for epoch in range(epochs):
        model.train()
        for x, labels in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            x, labels = test[:]
            accuracy = (model(x).argmax(1) == labels).float().mean().item()
        print(f"epoch {epoch + 1}: test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
