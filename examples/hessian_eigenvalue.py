"""Finds the top eigenvalue of a ResNet's Hessian by power iteration on Hessian-vector products."""

import numpy as np
from resnet import resnet
from train_resnet import digits

import hetu_bn as ht


def hessian_product(images, labels):
    """A function from one array per parameter name to the product, and the network's weights."""
    x, y = ht.placeholder_op("x"), ht.placeholder_op("labels")
    # training=True and momentum=0: batch statistics, and the running ones stay as they are.
    logits = resnet(x, channels=1, blocks=1, training=True, momentum=0)
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, y), [0])
    network = ht.Executor([loss], seed=0)
    weights = network.param_nodes
    slots = {weight.name: ht.placeholder_op(f"v_{weight.name}") for weight in weights}
    products = ht.gradients(ht.gradients(loss, weights), weights, list(slots.values()))
    executor = ht.Executor(products, config=network.config)

    def multiply(vector):
        feeds = {x: images, y: labels, **{slot: vector[name] for name, slot in slots.items()}}
        values = executor.run(feed_dict=feeds, convert_to_numpy_ret_vals=True)
        return dict(zip(slots, values, strict=True))

    state = network.state_dict()
    return multiply, {name: state[name] for name in slots}


def top_eigenvalue(multiply, weights, iterations=40):
    """The eigenvalue that is largest in size."""
    rng = np.random.default_rng(0)
    product = {name: rng.standard_normal(weight.shape) for name, weight in weights.items()}
    for _ in range(iterations):
        length = np.sqrt(sum(np.vdot(part, part) for part in product.values()))
        vector = {name: (part / length).astype(np.float32) for name, part in product.items()}
        product = multiply(vector)
    return float(sum(np.vdot(vector[name], product[name]) for name in vector))


if __name__ == "__main__":
    images, labels, _, _ = digits()
    print(f"top eigenvalue: {top_eigenvalue(*hessian_product(images[:128], labels[:128])):.4f}")
