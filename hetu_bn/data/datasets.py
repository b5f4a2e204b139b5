"""MNIST, Fashion-MNIST and CIFAR."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import Array, as_numbers
from hetu_bn.core.errors import DataError, DownloadError
from hetu_bn.core.files import PathLike
from hetu_bn.data.download import Source, cache_folder, fetch, unpack
from hetu_bn.data.idx import read_idx
from hetu_bn.data.pickles import read_pickle
from hetu_bn.ops.base.arguments import bad_argument, integer

Pair = tuple[Array, Array]
TrainAndTest = tuple[Array, Array, Array, Array]

MNIST = Source(
    "https://raw.githubusercontent.com/mnielsen/neural-networks-and-deep-learning/master/data/mnist.pkl.gz",
    "f11bb9e41d6c1b6c124aa38fd605497bdcfe2ee08cf7c2bb5a41ab5d759e1416",
)
CIFAR10 = Source(
    "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
    "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
)
CIFAR100 = Source(
    "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
    "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
)
IDX_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
FASHION = {
    name: Source(f"http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/{name}.gz", sha256)
    for name, sha256 in zip(
        IDX_NAMES,
        [
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ],
        strict=True,
    )
}
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


def convert_to_one_hot(vals: Any, max_val: int = 0) -> Array:
    """Turns class numbers into float32 one-hot rows.

    There are `max_val` columns; with 0, as many as the labels need.

    >>> convert_to_one_hot([2, 0]).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    return _labels(vals, integer("max_val", max_val, 0), True, "vals")


def mnist(dataset: PathLike = "mnist.pkl.gz", onehot: bool = True) -> tuple[Pair, Pair, Pair]:
    """Loads MNIST as three `(images, labels)` pairs: training, validation and test.

    Images are float32 of shape `(n, 784)`, from 0 to 1.

    Args:
        dataset: The pickle, or a folder of the four IDX files. A missing "mnist.pkl.gz" is
            downloaded.
        onehot: Whether labels are float32 one-hot rows, or int64 class numbers.
    """
    path = Path(dataset).expanduser()
    if path.is_dir():
        x, y, test_x, test_y = _from_idx([_idx_file(path, name) for name in IDX_NAMES], onehot)
        cut = len(x) - len(x) // 6  # 50,000 and 10,000, as in the pickle
        return (x[:cut], y[:cut]), (x[cut:], y[cut:]), (test_x, test_y)
    if path.name == MNIST.name and not path.exists():
        path = fetch(MNIST, cache_folder() if path.parent == Path() else path.parent)
    parts = read_pickle(path)
    if not _has_length(parts, 3) or not all(_has_length(part, 2) for part in parts):
        raise DataError(f"{path} must hold three (images, labels) pairs")
    train, valid, test = (_digits(x, y, onehot, path) for x, y in parts)
    return train, valid, test


def fashion_mnist(directory: PathLike | None = None, onehot: bool = True) -> TrainAndTest:
    """Loads Fashion-MNIST as `(train_x, train_y, test_x, test_y)`.

    Images are float32 of shape `(n, 784)`, from 0 to 1.

    Args:
        directory: The folder of the four IDX files, where missing ones are downloaded. By default
            Debian's package if it is installed, else a folder in the user's cache.
        onehot: Whether labels are float32 one-hot rows, or int64 class numbers.
    """
    if directory is not None:
        folder = Path(directory).expanduser()
    elif all(_idx_file(DEBIAN_FASHION, name).is_file() for name in IDX_NAMES):
        folder = DEBIAN_FASHION
    else:
        folder = cache_folder() / "fashion-mnist"
    paths = {name: _idx_file(folder, name) for name in IDX_NAMES}
    for name in IDX_NAMES:
        try:
            if not paths[name].is_file():
                fetch(FASHION[name], folder)
        except DownloadError as error:
            missing = ", ".join(path.name for path in paths.values() if not path.is_file())
            raise DownloadError(
                f"{error}\n  Missing from that folder: {missing}\n"
                "  Debian and Ubuntu have them in the package dataset-fashion-mnist"
            ) from error.__cause__
    return _from_idx(list(paths.values()), onehot)


def cifar10(directory: PathLike = "CIFAR_10", onehot: bool = True) -> TrainAndTest:
    """Loads CIFAR-10 as `(train_x, train_y, test_x, test_y)`.

    As in Hetu, images are float32 of shape `(n, 3072)`, from 0 to 255.

    Args:
        directory: The folder of the batches, where they are downloaded if they are missing.
        onehot: Whether labels are float32 one-hot rows, or int64 class numbers.
    """
    batches = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    paths = _cifar_files(Path(directory).expanduser(), "cifar-10-batches-py", batches, CIFAR10)
    return (*_cifar(paths[:-1], "labels", 10, onehot), *_cifar(paths[-1:], "labels", 10, onehot))


def cifar100(directory: PathLike = "CIFAR_100", onehot: bool = True) -> TrainAndTest:
    """Loads CIFAR-100 as `(train_x, train_y, test_x, test_y)`, with the 100 fine labels.

    As in Hetu, images are float32 of shape `(n, 3, 32, 32)`, from 0 to 255. The arguments are
    those of `cifar10`.
    """
    folder = Path(directory).expanduser()
    paths = _cifar_files(folder, "cifar-100-python", ["train", "test"], CIFAR100)
    (x, y), (test_x, test_y) = (_cifar([path], "fine_labels", 100, onehot) for path in paths)
    return x.reshape(-1, 3, 32, 32), y, test_x.reshape(-1, 3, 32, 32), test_y


def normalize_cifar(num_class: int = 10, onehot: bool = True) -> TrainAndTest:
    """Loads CIFAR-10 or CIFAR-100 (`num_class`), with each channel at mean 0 and variance 1.

    It returns `(train_x, train_y, test_x, test_y)`, with images of shape `(n, 3, 32, 32)`. As in
    Hetu, the test set is standardised by its own statistics. `onehot` is as for `cifar10`.
    """
    if num_class not in (10, 100):
        raise bad_argument("num_class", "10 or 100", num_class)
    x, y, test_x, test_y = (cifar10 if num_class == 10 else cifar100)(onehot=onehot)
    return _standardised(x), y, _standardised(test_x), test_y


def _standardised(rows: Array) -> Array:
    images = rows.reshape(-1, 3, 32, 32)
    for channel in images.swapaxes(0, 1):
        channel -= channel.mean(dtype=np.float64)
        channel /= np.sqrt(np.square(channel).mean(dtype=np.float64)) or 1
    return images


def _has_length(value: object, length: int) -> bool:
    return isinstance(value, tuple | list) and len(value) == length


def _idx_file(folder: Path, name: str) -> Path:
    """Under the name that it has, or else the name that a download gives it."""
    spellings = [f"{name}.gz", name, name.replace("-idx", ".idx")]
    paths = [folder / spelling for spelling in spellings]
    return next((path for path in paths if path.is_file()), paths[0])


def _from_idx(paths: Sequence[Path], onehot: bool) -> TrainAndTest:
    train, test = (
        _digits(read_idx(images), read_idx(labels), onehot, f"{images} with {labels.name}")
        for images, labels in (paths[:2], paths[2:])
    )
    return (*train, *test)


def _digits(images: Any, labels: Any, onehot: bool, where: object) -> Pair:
    x, y = _samples(images, labels, 784, 10, onehot, where)
    if x.dtype.kind in "iu":
        return np.divide(x, 255, dtype=np.float32), y
    return x.astype(np.float32, copy=False), y


def _cifar_files(folder: Path, inner: str, batches: Sequence[str], source: Source) -> list[Path]:
    for place in (folder / inner, folder):
        if all((place / batch).is_file() for batch in batches):
            return [place / batch for batch in batches]
    # Hetu leaves its download in the working directory.
    archive = Path(source.name) if Path(source.name).is_file() else fetch(source, folder)
    names = [f"{inner}/{batch}" for batch in batches]
    unpack(archive, [name for name in names if not (folder / name).is_file()], folder)
    return [folder / name for name in names]


def _cifar(paths: Sequence[Path], label_key: str, classes: int, onehot: bool) -> Pair:
    pairs = []
    for path in paths:
        batch = read_pickle(path)
        items = batch.items() if isinstance(batch, dict) else ()
        found = {k.decode("latin1") if isinstance(k, bytes) else k: value for k, value in items}
        if "data" not in found or label_key not in found:
            raise DataError(f"{path} must hold a dict with 'data' and {label_key!r}")
        pairs.append(_samples(found["data"], found[label_key], 3072, classes, onehot, path))
    images, labels = zip(*pairs, strict=True)
    return np.concatenate(images, dtype=np.float32), np.concatenate(labels)


def _numbers(value: object, what: str) -> Array:
    try:
        return as_numbers(value)
    except ValueError as error:
        raise DataError(f"{what}: {error}") from None


def _samples(
    images: Any, labels: Any, pixels: int, classes: int, onehot: bool, where: object
) -> Pair:
    x, y = _numbers(images, f"{where}: images"), _labels(labels, classes, onehot, where)
    if x.shape[:1] != (len(y),) or x.size != len(y) * pixels:
        expected = f"{len(y)} images of {pixels} values, one for each label"
        raise DataError(f"{where}: expected {expected}, got shape {x.shape}")
    return x.reshape(len(y), pixels), y


def _labels(labels: Any, classes: int, onehot: bool, where: object) -> Array:
    """From class numbers or one-hot rows, to whichever is asked for."""
    y = _numbers(labels, f"{where}: labels")
    if y.ndim == 2 and y.shape[1] > 1 and classes in (0, y.shape[1]):
        if ((y == 1).sum(axis=1) != 1).any() or np.count_nonzero(y) != len(y):
            raise DataError(f"{where}: each row of one-hot labels must be one 1 among zeros")
        y, classes = y.argmax(axis=1), y.shape[1]
    if y.shape[1:] not in ((), (1,)):
        raise DataError(f"{where}: labels must be class numbers or one-hot, got shape {y.shape}")
    with np.errstate(invalid="ignore"):
        indices = y.astype(np.int64).ravel()
    classes = classes or int(indices.max(initial=0)) + 1
    wrong = (indices != y.ravel()) | (indices < 0) | (indices >= classes)
    if wrong.any():
        expected = f"whole numbers from 0 to {classes - 1}"
        raise DataError(f"{where}: labels must be {expected}, got {y.ravel()[wrong][0]}")
    return (indices[:, None] == np.arange(classes)).astype(np.float32) if onehot else indices
