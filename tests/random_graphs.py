"""Seeded random graphs over all kinds of op, in odd layouts and with axes of size 1."""

import numpy as np
from support import error

import hetu_bn as ht


def _graph(rng, x, shape):
    """Every node has the same shape. Each stays near 1, so that rounding does not grow."""
    nodes, rank, dtype = [x], len(shape), x.dtype

    def pick():
        return nodes[-min(len(nodes), rng.geometric(0.6))]

    def weight(sizes):
        return ht.init.random_uniform(sizes, 0.5, 1.5, dtype=dtype)

    def some_axes():
        return [int(a) for a in rng.permutation(rank)[: rng.integers(1, rank + 1)]]

    def in_another_layout(function):
        order = rng.permutation(rank)
        return ht.transpose_op(function(ht.transpose_op(pick(), order)), np.argsort(order))

    def rolled():
        axis, source = rng.integers(rank), pick()
        begin, size = np.zeros(rank, int), np.array(shape)
        size[axis] = begin[axis] = rng.integers(shape[axis] + 1)
        parts = ht.slice_op(source, begin, [-1] * rank), ht.slice_op(source, 0 * begin, size)
        return ht.concatenate_op(parts, axis)

    def shifted():
        padded = ht.pad_op(pick(), rng.integers(3, size=(rank, 2)), constant_values=0.5)
        return ht.slice_op(padded, [0] * rank, shape)

    def batch_norm():
        axis = rng.choice([1, -1])
        options = {"data_format": "NCHW" if axis == 1 else "NHWC", "eps": 0.1}
        options |= {"training": rng.choice([True, False]), "inplace": rng.random() < 0.5}
        return ht.batch_normalization_op(
            pick(), weight(shape[axis]), weight(shape[axis]), **options
        )

    def convolved():
        sizes = (shape[1], shape[1], *[rng.choice([1, 3])] * (rank - 2))
        return ht.conv_op(pick(), weight(sizes) * (1 / np.prod(sizes[1:])), padding="same")

    def indexed():
        axis = int(rng.integers(rank))
        picks = rng.integers(-shape[axis], shape[axis], shape[axis])
        return pick()[(*[slice(None)] * axis, picks if rng.integers(2) else slice(None, None, -1))]

    def gathered():
        axis = int(rng.integers(rank))
        return ht.gather_op(pick(), axis, rng.integers(shape[axis], size=shape))

    def normalized():
        if rng.integers(2):
            return ht.group_normalization_op(pick(), 1, weight(shape[1]), weight(shape[1]), 0.1)
        return ht.batch_normalization_op(pick(), None, None, eps=0.1, virtual_batch_size=shape[0])

    def classified():
        labels = ht.Variable("labels", rng.integers(shape[1], size=(shape[0], *shape[2:])))
        return pick() - 0.2 * ht.cross_entropy_op(pick(), labels, reduction="none")[:, None]

    def windowed():
        """Changes the spatial sizes, and resizes back."""
        filters = weight((shape[1], shape[1], *[2] * (rank - 2))) * (1 / shape[1])
        functions = [
            lambda h: ht.max_pool_op(h + 0.37 * x, 2, padding="same"),  # x breaks the ties
            lambda h: ht.avg_pool_op(h, 3, stride=2, padding=1),
            lambda h: ht.adaptive_avg_pool_op(h, 3),
            lambda h: ht.conv_transpose_op(h, filters) * 0.2,
            lambda h: ht.pad_op(h, [(1, 2)], "EDGE"),
        ]
        mode = rng.choice(["nearest", ["linear", "bilinear", "trilinear"][rank - 3]])
        return ht.interpolate_op(functions[rng.integers(len(functions))](pick()), x, mode=str(mode))

    unary = [ht.tanh_op, ht.sigmoid_op, ht.gelu_op, ht.relu_op, ht.softmax_op, ht.log_softmax_op]
    smooth = [ht.silu_op, ht.mish_op, ht.softplus_op, ht.elu_op, ht.sin_op, ht.cos_op]
    activations = [*smooth, ht.relu6_op, ht.hardswish_op, ht.hardsigmoid_op]
    builders = [
        *(indexed, gathered, normalized, classified, *[windowed] * 2 * (rank > 2)),
        *[lambda: activations[rng.integers(len(activations))](pick())] * 2,
        lambda: ht.prelu_op(pick(), weight(shape[1]) - 1),
        lambda: ht.max_op(pick(), 0.37 * x + 0.11) - ht.min_op(pick(), 0.37 * x - 0.11) / 3,
        lambda: pick() * ht.tanh_op((pick() + 0.37 * x).max(some_axes(), keepdims=True)),
        lambda: pick() * 0.5 + ht.stop_gradient_op(pick()),
        *[lambda function=function: function(pick()) for function in unary],
        *[lambda function=function: in_another_layout(function) for function in unary[::2]],
        *(batch_norm, batch_norm, rolled, shifted, convolved if rank > 2 else rolled),
        lambda: ht.leaky_relu_op(pick(), 0.3),
        lambda: ht.log_op(ht.exp_op(-ht.abs_op(pick())) + 1),
        lambda: ht.sqrt_op(pick() ** 2 + 1) ** ht.sigmoid_op(pick()),
        lambda: ht.clamp_op(pick(), min=-0.7, max=0.9) / (2 + ht.tanh_op(pick())),
        lambda: pick() + pick(),
        lambda: ht.tanh_op(pick()) * pick(),
        lambda: pick() * weight([size if rng.random() < 0.5 else 1 for size in shape]),
        lambda: ht.where_op(x > 0.3, pick(), 1 - pick()),
        lambda: pick() - ht.tanh_op(ht.reduce_mean_op(pick(), some_axes(), keepdims=True)),
        lambda: pick() * ht.sigmoid_op(ht.reduce_mean_op(pick(), [0])),
        lambda: ht.broadcastto_op(ht.reduce_mean_op(pick(), some_axes(), keepdims=True), x),
        lambda: ht.array_reshape_op(ht.tanh_op(ht.array_reshape_op(pick(), (shape[0], -1))), shape),
        lambda: ht.layer_normalization_op(pick(), weight(shape[-1]), weight(shape[-1]), 0.1),
        lambda: ht.binarycrossentropywithlogits_op(pick(), ht.sigmoid_op(pick())),
        lambda: ht.cast_op(ht.cast_op(pick(), np.float64) * 0.7, dtype),
        lambda: pick() @ (weight([shape[-1]] * 2) * (1 / shape[-1])),
    ]
    for _ in range(rng.integers(3, 10)):
        nodes.append(builders[rng.integers(len(builders))]())
    loss = ht.reduce_mean_op(nodes[-1] * weight(shape) + nodes[-2] * x, None)
    extra = [node for node in nodes if rng.random() < 0.15]
    return [nodes[-1], *extra, *ht.gradients(loss, [x])]


def agrees_with_the_plain_graph(seed, largest=200_000, **options):
    """Asserts so, and returns the back ends that ran."""
    rng = np.random.default_rng(seed)
    shape = (largest + 1,)
    while np.prod(shape) > largest or np.prod(shape) in (shape[-1], shape[1 % len(shape)]):
        shape = tuple(map(int, rng.choice([1, 2, 3, 7, 16, 21, 50], rng.integers(2, 6))))
    dtype, limit = (np.float32, 1e-4) if rng.random() < 0.7 else (np.float64, 1e-11)
    x = ht.placeholder_op("x", dtype=dtype)
    nodes, feeds = _graph(rng, x, shape), {x: rng.standard_normal(shape)}
    results = []
    for settings in ({"backends": ["numpy"], "optimize": False}, options):
        executor = ht.Executor(nodes, seed=seed, **settings)
        results.append(executor.run(feed_dict=feeds, inference=False))
    for want, got in zip(*results, strict=True):
        assert error(got, want) < limit
    return {step.backend for step in executor.plan().steps}
