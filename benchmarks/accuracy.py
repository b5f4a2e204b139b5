"""Batch norm's error beside PyTorch's: max |got - exact| / max |exact|, the worse of y and dx."""

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional as F

import hetu_bn as ht

SHAPE = (32, 4, 32, 32)
INPUTS = {
    "N": lambda rng: rng.standard_normal(SHAPE).astype(np.float32),
    "1e4 + N": lambda rng: (1e4 + rng.standard_normal(SHAPE)).astype(np.float32),
    "all 100.1": lambda rng: np.full(SHAPE, 100.1, np.float32),
    "U, (17,2,1024,1024)": lambda rng: rng.random((17, 2, 1024, 1024), np.float32),
    "300 N, float16": lambda rng: (300 * rng.standard_normal(SHAPE)).astype(np.float16),
    "N, bfloat16": lambda rng: rng.standard_normal(SHAPE).astype(ml_dtypes.bfloat16),
}


def exact(x, dy):
    x, dy, over = x.astype(np.float64), dy.astype(np.float64), (0, 2, 3)
    centered = x - x[:1, :, :1, :1]
    centered -= centered.mean(over, keepdims=True)
    r = 1 / np.sqrt((centered**2).mean(over, keepdims=True) + 1e-5)
    xhat = centered * r
    dx = r * (dy - dy.mean(over, keepdims=True) - xhat * (dy * xhat).mean(over, keepdims=True))
    return xhat + 1, dx


def ours(x, dy, last, backends):
    slots = [ht.placeholder_op(name, dtype=x.dtype) for name in ("x", "dy")]
    bias = ht.init.ones(x.shape[1:2])
    y = ht.batch_normalization_op(slots[0], None, bias, data_format="NHWC" if last else "NCHW")
    executor = ht.Executor([y, *ht.gradients(y, slots[:1], slots[1])], backends=backends)
    axis = -1 if last else 1
    feeds = {slot: np.moveaxis(array, 1, axis) for slot, array in zip(slots, (x, dy), strict=True)}
    return [np.moveaxis(value.asnumpy(), axis, 1) for value in executor.run(feed_dict=feeds)]


def pytorch(x, dy, last):
    layout = torch.channels_last if last else torch.contiguous_format
    dtype, ones = getattr(torch, x.dtype.name), torch.ones(x.shape[1])
    x, dy = (torch.tensor(a.astype(np.float32)).to(dtype, memory_format=layout) for a in (x, dy))
    y = F.batch_norm(x.requires_grad_(), None, None, ones, ones, training=True)
    return [value.detach().double().numpy() for value in (y, *torch.autograd.grad(y, x, dy))]


def main():
    print('| Input | Channels | Default | `("onednn", "numpy")` | PyTorch |\n' + "|---" * 5 + "|")
    for name, make in INPUTS.items():
        rng = np.random.default_rng(0)
        x = make(rng)
        dy = (rng.random if name.startswith("U") else rng.standard_normal)(x.shape).astype(x.dtype)
        want = exact(x, dy)
        for last in (False, True):
            results = ours(x, dy, last, None), ours(x, dy, last, ["onednn"]), pytorch(x, dy, last)
            errors = [
                max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(got, want, strict=True))
                for got in results
            ]
            cells = " | ".join(f"{error:.0e}" for error in errors)
            print(f"| {name} | {'last' if last else 'first'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
