"""The ops that have a fused gradient, and a check of each subset of their gradients."""

import itertools

import numpy as np
from support import run, slots

import hetu_bn as ht

NORMS = {
    "group": lambda x, scale, bias: ht.group_normalization_op(x, 2, scale, bias),
    "batch": ht.batch_normalization_op,
    "ghost": lambda *given: ht.batch_normalization_op(*given, virtual_batch_size=2),
    "frozen": lambda *given: ht.batch_normalization_op(*given, training=False),
    "masked": lambda x, *rest: ht.batch_normalization_op(x, *rest, mask=x > -1),
    "in place": lambda x, *rest: ht.batch_normalization_op(x * 2, *rest, inplace=True),
    "layer": ht.layer_normalization_op,
}


def assert_any_subset_agrees(norm, order, **options):
    """With all three gradients together on NumPy."""
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((2, 4, 4, 3, 4), np.float32)
    inputs, feeds = slots(x, *rng.uniform(1, 2, (2, 4)).astype(np.float32))
    grads = ht.gradients(NORMS[norm](*inputs) ** 2 * weights, inputs)
    if order == 2:
        grads = ht.gradients([grad * grad for grad in grads], inputs)
    together, _ = run(grads, feeds, inference=False, backends=["numpy"])
    for subset in (*itertools.combinations(range(3), 1), *itertools.combinations(range(3), 2)):
        got, _ = run([grads[i] for i in subset], feeds, inference=False, **options)
        for i, value in zip(subset, got, strict=True):
            np.testing.assert_allclose(value, together[i], 0, 1e-5 * abs(together[i]).max())
