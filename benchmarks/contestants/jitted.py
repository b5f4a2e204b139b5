"""JAX under jit, for batch norm. It sizes its thread pool by the cores that the process may use."""

import jax
import numpy as np


def make(work, variant, threads):
    if work.kind not in ("bn", "bn2"):
        return None
    rank = len(work.shape)
    axes = tuple(axis for axis in range(rank) if axis != (rank - 1 if work.channels_last else 1))

    def forward(x, scale, bias):
        centered = x - x.mean(axes, keepdims=True)
        xhat = centered * jax.lax.rsqrt((centered * centered).mean(axes, keepdims=True) + 1e-5)
        return xhat * jax.numpy.expand_dims(scale, axes) + jax.numpy.expand_dims(bias, axes)

    def first(x, scale, bias, dy):
        y, pull = jax.vjp(forward, x, scale, bias)
        return y, *pull(dy)

    @jax.jit
    def both(scale, bias, x, dy, u=None):
        if u is None:
            return first(x, scale, bias, dy)

        def dx(x, scale, dy):
            results = first(x, scale, bias, dy)
            return results[1], results

        _, pull, results = jax.vjp(dx, x, scale, dy, has_aux=True)
        return *results, *pull(u)

    weights = [jax.numpy.asarray(value) for value in work.scale_and_bias()]
    arrays = work.inputs(2 if work.kind == "bn" else 3)
    return lambda: [np.asarray(result) for result in both(*weights, *arrays)]
