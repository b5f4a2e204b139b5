"""Fine-tunes microsoft/resnet-50 through `ht.from_torch`, and hands it back to PyTorch.

pip install '.[models]'
python examples/finetune_resnet50.py [--model NAME_OR_FOLDER] [--save FOLDER]
"""

import argparse

import numpy as np
import torch
from pretrained_resnet18 import patches, sample_photos
from transformers import AutoModelForImageClassification

import hetu_bn as ht

MODEL = "microsoft/resnet-50"
CLASSES = ["temple", "flower"]  # the two photographs that come with scikit-learn
RATE, MOMENTUM = 0.003, 0.9  # at a rate of 0.01, the accuracy depends on rounding


def load(name=MODEL):
    """The published network, with a new head for our classes."""
    torch.manual_seed(0)
    return AutoModelForImageClassification.from_pretrained(
        name, id2label=dict(enumerate(CLASSES)), ignore_mismatched_sizes=True
    )


def trainer(module, size, **options):
    """The converted model, an executor, and a function from a batch to its loss that trains."""
    model = ht.from_torch(module, (torch.zeros(2, 3, size, size),))
    (images,), (logits,), labels = model.inputs, model.outputs, ht.placeholder_op("labels")
    loss = ht.cross_entropy_op(logits, labels)
    update = ht.optim.SGDOptimizer(RATE, momentum=MOMENTUM).minimize(loss)
    executor = ht.Executor({"train": [loss, update], "predict": [logits]}, **options)

    def step(batch, answers):
        return executor.run("train", feed_dict={images: batch, labels: answers})[0].item()

    return model, executor, step


def fine_tune(module, steps=30, batch=16, size=96):
    """Trains the module in place.

    Returns the losses and, on fresh patches, PyTorch's accuracy and its distance from our logits.
    """
    photos, rng = sample_photos(), np.random.default_rng(0)
    model, executor, step = trainer(module, size)
    losses = [step(*patches(photos, batch, rng, size)) for _ in range(steps)]
    model.copy_to(module, executor)

    images, answers = patches(photos, 32, rng, size)
    (ours,) = executor.run("predict", feed_dict={model.inputs[0]: images})
    with torch.no_grad():
        theirs = module.eval()(torch.from_numpy(images)).logits.numpy()
    return losses, np.mean(theirs.argmax(1) == answers), np.abs(theirs - ours.asnumpy()).max()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default=MODEL, help="a name on the Hugging Face hub, or a folder"
    )
    parser.add_argument("--steps", type=int, choices=range(1, 10**6), default=30, metavar="N")
    parser.add_argument("--save", metavar="FOLDER", help="where `save_pretrained` puts the result")
    options = parser.parse_args(arguments)
    try:
        module = load(options.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    losses, accuracy, gap = fine_tune(module, options.steps)
    print(f"hetu_bn: loss {losses[0]:.3f} -> {losses[-1]:.3f} in {len(losses)} steps")
    print(f"back in PyTorch: accuracy {accuracy:.0%}, logits within {gap:.0e} of hetu_bn's")
    if options.save:
        module.save_pretrained(options.save)


if __name__ == "__main__":
    main()
