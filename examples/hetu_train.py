"""A training script as Hetu's users write them: python examples/hetu_train.py --model lenet"""

import argparse

import numpy as np
from hetu_models import MODELS

import hetu_bn as ht

OPTIMIZERS = {
    "sgd": ht.optim.SGDOptimizer,
    "momentum": ht.optim.MomentumOptimizer,
    "adagrad": ht.optim.AdaGradOptimizer,
    "adam": ht.optim.AdamOptimizer,
}


def load(dataset):
    """Flat training and validation images with their labels, and the shape of one image."""
    if dataset == "fashion":
        return ht.data.fashion_mnist(), (1, 28, 28)
    if dataset == "mnist":
        train, valid, _ = ht.data.mnist()
        return (*train, *valid), (1, 28, 28)
    arrays = ht.data.normalize_cifar(num_class=10)
    return [array.reshape(len(array), -1) for array in arrays], (3, 32, 32)


def loaders(train, valid, args):
    return ht.dataloader_op(
        [
            ht.Dataloader(train[: args.samples], args.batch_size, "train", shuffle=True),
            ht.Dataloader(valid[: args.samples], args.batch_size, "validate"),
        ]
    )


def one_pass(executor, name, nodes):
    total, correct = 0, []
    batches = executor.get_batch_num(name)
    for _ in range(batches):
        loss, logits, labels = executor.run(name, eval_node_list=nodes)[:3]
        total += loss.asnumpy()
        correct.extend(logits.asnumpy().argmax(1) == labels.asnumpy().argmax(1))
    print(f"  {name}: loss {total / batches:.4f}, accuracy {np.mean(correct):.4f}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="lenet")
    parser.add_argument("--dataset", choices=["fashion", "mnist", "cifar10"], default="fashion")
    parser.add_argument("--opt", choices=OPTIMIZERS, default="adam")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--num-epochs", type=int, default=2)
    parser.add_argument("--samples", type=int, help="use only this many images")
    parser.add_argument("--gpu", type=int, default=-1, help="-1 is the CPU")
    args = parser.parse_args(argv)

    (train_x, train_y, valid_x, valid_y), shape = load(args.dataset)
    x, y_ = loaders(train_x, valid_x, args), loaders(train_y, valid_y, args)
    loss, y = MODELS[args.model](x, y_, shape)
    train_op = OPTIMIZERS[args.opt](learning_rate=args.learning_rate).minimize(loss)

    eval_nodes = {"train": [loss, y, y_, train_op], "validate": [loss, y, y_]}
    executor = ht.Executor(eval_nodes, ctx=ht.cpu(0) if args.gpu < 0 else ht.gpu(args.gpu), seed=0)
    for epoch in range(args.num_epochs):
        print(f"Epoch {epoch}")
        one_pass(executor, "train", [loss, y, y_, train_op])
        one_pass(executor, "validate", [loss, y, y_])
    return executor


if __name__ == "__main__":
    main()
