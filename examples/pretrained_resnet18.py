"""Classifies a photograph with timm/resnet18.a1_in1k, then fine-tunes it with frozen batch norm.

pip install '.[pretrained]'
python examples/pretrained_resnet18.py [--weights FOLDER] [--photo FILE]
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from resnet18 import resnet18
from safetensors import SafetensorError
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images

import hetu_bn as ht

MODEL, FILE = "timm/resnet18.a1_in1k", "model.safetensors"
# As the model's config.json gives them.
SIZE, CROP = 224, 0.95
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load_weights(folder=None):
    """The arrays by name, from this folder or else from the Hugging Face hub."""
    if folder is None:
        from huggingface_hub import hf_hub_download

        return load_file(hf_hub_download(MODEL, FILE))
    return load_file(Path(folder) / FILE)


def sample_photos():
    """The two that come with scikit-learn: a temple and a flower."""
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def prepared(photo, size=SIZE):
    """The middle of the photograph as the model expects it: (3, size, size), standardised."""
    side, margin = int(size / CROP), (int(size / CROP) - size) // 2
    upright = ImageOps.exif_transpose(photo).convert("RGB")
    square = np.asarray(ImageOps.fit(upright, (side, side), Image.Resampling.BICUBIC), np.float32)
    middle = square[margin : margin + size, margin : margin + size]
    return ((middle / 255 - MEAN) / STD).transpose(2, 0, 1)


def classify(weights, images):
    """ImageNet logits for a batch of prepared images."""
    x = ht.placeholder_op("images")
    executor = ht.Executor([resnet18(x, weights)])
    return executor.run(feed_dict={x: images}, convert_to_numpy_ret_vals=True)[0]


def patches(photos, count, rng, size=64):
    """Random square parts of the photographs, and which one each comes from."""
    labels = np.arange(count) % len(photos)
    images = []
    for photo in (photos[label] for label in labels):
        side = min(photo.size) // 2
        left, top = (int(rng.integers(length - side)) for length in photo.size)
        images.append(prepared(photo.crop((left, top, left + side, top + side)), size))
    return np.stack(images), labels


def fine_tune(weights, photos, steps=20, batch=4):
    """Trains every weight, and a new head, to tell the photographs apart.

    Batches this small have poor statistics, so each batch norm keeps the published ones.
    Returns the executor, the loss at each step, and the accuracy on fresh patches.
    """
    features = weights["fc.weight"].shape[1]
    head = {"fc.weight": np.zeros((len(photos), features)), "fc.bias": np.zeros(len(photos))}
    x, labels = ht.placeholder_op("images"), ht.placeholder_op("labels")
    logits = resnet18(x, weights | head, training=False)
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, labels), None)
    step = ht.optim.MomentumOptimizer(0.003).minimize(loss)
    executor = ht.Executor({"train": [loss, step], "validate": [logits]})

    rng, losses = np.random.default_rng(0), []
    for _ in range(steps):
        images, answers = patches(photos, batch, rng)
        value, _ = executor.run("train", feed_dict={x: images, labels: answers})
        losses.append(value.asnumpy().item())
    images, answers = patches(photos, 32, rng)
    (scores,) = executor.run("validate", feed_dict={x: images})
    return executor, losses, np.mean(scores.asnumpy().argmax(axis=1) == answers)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--weights", metavar="FOLDER", help=f"holds {FILE} (default: the hub)")
    parser.add_argument("--photo", metavar="FILE", help="default: a sample from scikit-learn")
    options = parser.parse_args(arguments)
    photos = sample_photos()
    try:
        image = prepared(Image.open(options.photo) if options.photo else photos[0])
    except OSError as error:
        parser.error(f"cannot read the photograph: {error}")
    try:
        weights = load_weights(options.weights)
    except (OSError, SafetensorError) as error:
        parser.error(f"{error}\nPut {FILE} of {MODEL} in a folder, and name it with --weights.")

    (logits,) = classify(weights, image[None])
    chances = np.exp(logits - logits.max())
    for index in np.argsort(-logits)[:5]:
        print(f"ImageNet class {index:3}: {chances[index] / chances.sum():.1%}")
    _, losses, accuracy = fine_tune(weights, photos)
    print(f"fine-tuned: loss {losses[0]:.3f} -> {losses[-1]:.3f}, accuracy {accuracy:.0%}")


if __name__ == "__main__":
    main()
