"""Random networks of image ops."""

import hetu_bn as ht


def random_graph(rng, dtype):
    """Image ops wired at random, so that values have several readers and are fetched anywhere."""
    x = ht.placeholder_op("x", dtype=dtype)
    nodes, weights = [x], []

    def pick():
        return nodes[-min(len(nodes), rng.geometric(0.6))]

    def weight(*shape, mean=0.0):
        weights.append(ht.init.random_normal(shape, mean, 0.2, dtype=dtype))
        return weights[-1]

    def batch_norm():
        keywords = {
            "data_format": rng.choice(["NCHW", "NCHW", "NHWC"]),
            "training": rng.choice([None, None, False]),
            "inplace": rng.random() < 0.5,
        }
        return ht.batch_normalization_op(pick(), weight(12, mean=1), weight(12), **keywords)

    builders = [
        batch_norm,
        batch_norm,
        lambda: ht.conv2d_op(pick(), weight(12, 12, 3, 3), padding=1),
        lambda: ht.conv2d_add_bias_op(pick(), weight(12, 12, 1, 1), weight(12)),
        lambda: ht.relu_op(pick()),
        lambda: ht.leaky_relu_op(pick(), 0.3),
        lambda: pick() + pick(),
        lambda: pick() + pick(),
        lambda: pick() * ht.tanh_op(pick()),
        lambda: pick() - ht.conv2d_broadcastto_op(weight(12), pick()),
        lambda: ht.transpose_op(pick(), (0, *rng.permutation([1, 2, 3]))),
        lambda: ht.array_reshape_op(ht.array_reshape_op(pick(), (-1, 36)), (-1, 12, 12, 12)),
        lambda: ht.avg_pool2d_op(pick(), 3, 3, 1, 1),
        lambda: pick() * ht.reduce_mean_op(pick(), [2, 3], keepdims=True),
        lambda: ht.batch_matmul_op(pick(), ht.tanh_op(pick()), *rng.random(2) < 0.5) * 0.2,
    ]
    for _ in range(rng.integers(3, 14)):
        nodes.append(builders[rng.integers(len(builders))]())
    last = nodes[-1] * weight(4, 12, 12, 12)
    loss = ht.reduce_mean_op(last * last, None)
    extra = [node for node in nodes if rng.random() < 0.15]
    train = [loss, *extra, *ht.gradients(loss, [x]), ht.optim.MomentumOptimizer().minimize(loss)]
    return x, {"train": train, "test": [nodes[-1], *extra]}
