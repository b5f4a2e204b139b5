"""The standard data sets, from small files of the same form. Downloads come from a mock."""

import gzip
import hashlib
import http.client
import io
import os
import pickle
import tarfile
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from support_files import idx_bytes, mutations, python2_pickle

import hetu_bn as ht
from hetu_bn.data import datasets, download

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(12, 28, 28), dtype=np.uint8)
ROWS = PIXELS.reshape(12, 784) / np.float32(255)
COLOURS = RNG.integers(256, size=(12, 3072), dtype=np.uint8)
LABELS = np.arange(12) % 10
ONE_HOT = np.eye(10, dtype=np.float32)[LABELS]
IDX = dict(
    zip(
        datasets.IDX_NAMES,
        [PIXELS, LABELS.astype("u1"), PIXELS[:3], LABELS[:3].astype("u1")],
        strict=True,
    )
)
MNIST = gzip.compress(python2_pickle(((ROWS, LABELS),) * 3))
CIFAR10 = {
    f"cifar-10-batches-py/{name}": python2_pickle(
        {"data": COLOURS[2 * i : 2 * i + 2], "labels": LABELS[2 * i : 2 * i + 2].tolist()}
    )
    for i, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"])
}
INSTALLED_FASHION = datasets.DEBIAN_FASHION


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """URL to response. Anything else is offline, and every folder is a temporary one."""
    responses = {}

    def urlopen(url, timeout):
        response = responses.pop(url, urllib.error.URLError("no network"))
        if isinstance(response, Exception):
            raise response
        return io.BytesIO(response)

    monkeypatch.setattr(urllib.request, "urlopen", urlopen)
    monkeypatch.setattr(datasets, "DEBIAN_FASHION", tmp_path / "debian")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("HETU_BN_OFFLINE", raising=False)
    monkeypatch.chdir(tmp_path)
    return responses


def published(server, name, contents):
    source = download.Source(f"mock://host/{name}", hashlib.sha256(contents).hexdigest())
    server[source.url] = contents
    return source


def write(files, folder="."):
    for name, contents in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(contents)


def files_here():
    return {path.as_posix() for path in Path().rglob("*") if not path.is_dir()}


def archive(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, target in links:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            tar.addfile(member)
        for name, contents in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))
    return buffer.getvalue()


def assert_same(got, expected):
    for one, other in zip(got, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def test_mnist_from_the_working_directory_first():
    write({"mnist.pkl.gz": MNIST, "cache/hetu_bn/mnist.pkl.gz": b"not this one"})
    for pair in ht.data.mnist():
        assert_same(pair, (ROWS, ONE_HOT))
    assert_same(ht.data.mnist(Path("mnist.pkl.gz"), onehot=False)[2], (ROWS, LABELS))


@pytest.mark.parametrize("labels", [LABELS.tolist(), LABELS[:, None] * 1.0, ONE_HOT == 1])
@pytest.mark.parametrize("images", [PIXELS, ROWS.astype(">f8")], ids=["bytes", "doubles"])
def test_images_and_labels_in_other_forms(images, labels):
    write({"mine.pkl": pickle.dumps([[images, labels]] * 3)})
    assert_same(ht.data.mnist("mine.pkl")[0], (ROWS, ONE_HOT))
    assert_same(ht.data.mnist("mine.pkl", onehot=False)[0], (ROWS, LABELS))


@pytest.mark.parametrize(
    "part, message",
    [
        ((ROWS,), r"three \(images, labels\) pairs"),
        ((ROWS, LABELS[:5]), r"expected 5 images of 784 values.*\(12, 784\)"),
        ((COLOURS, LABELS), "expected 12 images of 784 values"),
        (("text", LABELS), "images: expected an array"),
        ((ROWS, LABELS + 1), "from 0 to 9, got 10"),
        ((ROWS, LABELS - 1), "from 0 to 9, got -1"),
        ((ROWS, LABELS / 2), "got 0.5"),
        ((ROWS, LABELS * np.nan), "got nan"),
        ((ROWS, ONE_HOT + 0.1), "one 1 among zeros"),
        ((ROWS, ONE_HOT[:, :4]), r"got shape \(12, 4\)"),
    ],
)
def test_wrong_contents_are_named(part, message):
    write({"mine.pkl": pickle.dumps([part] * 3)})
    with pytest.raises(ht.DataError, match=f"mine.pkl.*{message}"):
        ht.data.mnist("mine.pkl")


def test_convert_to_one_hot():
    assert_same([ht.data.convert_to_one_hot(LABELS)], [ONE_HOT])
    assert ht.data.convert_to_one_hot([1], max_val=3).tolist() == [[0, 1, 0]]


@pytest.mark.parametrize(
    "spell, zipped",
    [("{}.gz".format, True), (str, False), (lambda name: name.replace("-idx", ".idx"), False)],
)
def test_a_folder_of_idx_files(spell, zipped):
    write({spell(name): idx_bytes(array, zipped) for name, array in IDX.items()}, "mine")
    assert_same(ht.data.fashion_mnist("mine"), (ROWS, ONE_HOT, ROWS[:3], ONE_HOT[:3]))
    train, valid, test = ht.data.mnist(Path("mine"), onehot=False)
    assert_same([*train, *valid], [ROWS[:10], LABELS[:10], ROWS[10:], LABELS[10:]])
    assert_same(test, [ROWS[:3], LABELS[:3]])


def test_fashion_comes_from_debians_package_or_else_is_downloaded_once(server, monkeypatch):
    files = {f"{name}.gz": idx_bytes(array, zipped=True) for name, array in IDX.items()}
    sources = {name: published(server, f"{name}.gz", files[f"{name}.gz"]) for name in IDX}
    monkeypatch.setattr(datasets, "FASHION", sources)
    for _ in range(2):
        assert_same(ht.data.fashion_mnist(onehot=False)[:2], (ROWS, LABELS))
    assert files_here() == {f"cache/hetu_bn/fashion-mnist/{name}" for name in files}
    write({**files, "train-labels-idx1-ubyte.gz": idx_bytes(np.ones(12, "u1"))}, "debian")
    assert set(ht.data.fashion_mnist(onehot=False)[1]) == {1}


@pytest.mark.skipif(not INSTALLED_FASHION.is_dir(), reason="needs dataset-fashion-mnist")
def test_the_real_fashion_mnist():
    x, y, test_x, test_y = ht.data.fashion_mnist(INSTALLED_FASHION)
    assert (x.shape, test_x.shape, x.min(), x.max()) == ((60000, 784), (10000, 784), 0, 1)
    assert set(y.sum(axis=0)) == {6000} and set(test_y.sum(axis=0)) == {1000}


def test_cifar10():
    write(CIFAR10, "CIFAR_10")
    images = COLOURS.astype(np.float32)
    expected = images[:10], ONE_HOT[:10], images[10:], ONE_HOT[10:]
    assert_same(ht.data.cifar10(), expected)
    assert_same(ht.data.cifar10(Path("CIFAR_10/cifar-10-batches-py")), expected)
    x, y, test_x, _ = ht.data.normalize_cifar(onehot=False)
    assert_same([y], [LABELS[:10]])
    for got, raw in [(x, images[:10]), (test_x, images[10:])]:
        raw, axes = raw.reshape(-1, 3, 32, 32).astype(float), (0, 2, 3)
        exact = (raw - raw.mean(axes, keepdims=True)) / raw.std(axes, keepdims=True)
        np.testing.assert_allclose(got, exact.astype(np.float32), atol=1e-6, strict=True)


def test_cifar100_with_the_bytes_keys_of_python_3():
    batch = pickle.dumps({b"data": COLOURS, b"fine_labels": LABELS * 11})
    write({"train": batch, "test": batch}, "CIFAR_100/cifar-100-python")
    x, y, _, _ = ht.data.cifar100(onehot=False)
    assert_same([x, y], [COLOURS.reshape(12, 3, 32, 32).astype(np.float32), LABELS * 11])
    assert ht.data.normalize_cifar(100)[3].shape == (12, 100)
    write({"test": pickle.dumps({"data": COLOURS})}, "CIFAR_100/cifar-100-python")
    with pytest.raises(ht.DataError, match="test must hold a dict with 'data' and 'fine_labels'"):
        ht.data.cifar100()
    with pytest.raises(ht.GraphError, match="num_class must be 10 or 100"):
        ht.data.normalize_cifar(20)


@pytest.mark.parametrize(
    "load, place",
    [
        (ht.data.mnist, "cache/hetu_bn/mnist.pkl.gz"),
        (lambda: ht.data.mnist("mine/mnist.pkl.gz"), "mine/mnist.pkl.gz"),
        (ht.data.fashion_mnist, "cache/hetu_bn/fashion-mnist/train-images-idx3-ubyte.gz"),
        (ht.data.normalize_cifar, "CIFAR_10/cifar-10-python.tar.gz"),
        (ht.data.cifar100, "CIFAR_100/cifar-100-python.tar.gz"),
    ],
)
def test_offline_says_which_file_to_put_where(load, place):
    with pytest.raises(ht.DownloadError, match="no network.*\n  Get it from http") as caught:
        load()
    assert f"put it at {Path(place).absolute()}" in str(caught.value)
    assert os.listdir() == []


def test_downloads_can_be_turned_off(server, monkeypatch):
    monkeypatch.setattr(datasets, "MNIST", published(server, "mnist.pkl.gz", MNIST))
    monkeypatch.setenv("HETU_BN_OFFLINE", "1")
    with pytest.raises(ht.DownloadError, match="HETU_BN_OFFLINE is set"):
        ht.data.mnist()
    monkeypatch.setenv("HETU_BN_OFFLINE", "0")
    assert_same(ht.data.mnist()[0], (ROWS, ONE_HOT))


@pytest.mark.parametrize(
    "response, message",
    [
        (b"the wrong thing", "its SHA-256 is"),
        (b"the right", "its SHA-256 is"),
        (bytes(101), "larger than the limit of 100 bytes"),
        (http.client.BadStatusLine("hung up"), "hung up"),
    ],
)
def test_a_bad_download_leaves_nothing(response, message, server, monkeypatch):
    monkeypatch.setattr(download, "MAX_DOWNLOAD", 100)
    source = published(server, "file", b"the right thing")
    server[source.url] = response
    with pytest.raises(ht.DownloadError, match=message):
        download.fetch(source, Path("folder"))
    assert files_here() == set()


def test_an_archive_unpacks_only_its_batches_and_only_inside_its_folder(
    server, tmp_path, monkeypatch
):
    strays = {"../up": b"x", str(tmp_path / "absolute"): b"x", "link/through": b"x"}
    links = [("link", ".."), ("cifar-10-batches-py", ".."), (next(iter(CIFAR10)), "../../up")]
    contents = gzip.compress(archive({**strays, **CIFAR10}, links))
    monkeypatch.setattr(datasets, "CIFAR10", published(server, "cifar.tar.gz", contents))
    assert_same([ht.data.cifar10()[1]], [ONE_HOT[:10]])
    assert files_here() == {f"CIFAR_10/{name}" for name in [*CIFAR10, "cifar.tar.gz"]}


def test_an_archive_in_the_working_directory():
    write({"cifar-10-python.tar.gz": gzip.compress(archive(CIFAR10))[:9000]})
    with pytest.raises(ht.DataError, match="is damaged; delete it"):
        ht.data.cifar10()
    write({"cifar-10-python.tar.gz": archive({})})
    with pytest.raises(ht.DataError, match="has no regular file named .*test_batch"):
        ht.data.cifar10()
    write({"cifar-10-python.tar.gz": archive(CIFAR10)})
    assert_same([ht.data.cifar10()[1]], [ONE_HOT[:10]])


def test_an_archive_that_is_damaged_but_still_inflates_unpacks_nothing():
    contents = bytearray(gzip.compress(archive(CIFAR10), compresslevel=0))
    contents[2000] ^= 1
    write({"cifar-10-python.tar.gz": contents})
    with pytest.raises(ht.DataError, match="is damaged; delete it"):
        ht.data.cifar10()
    assert files_here() == {"cifar-10-python.tar.gz"}


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, mtime=0)])
def test_fuzzed_archives(pack):
    refused = 0
    for damaged in mutations(pack(archive({"a/b": b"data" * 9})[:1024]), 200, seed=0):
        write({"archive": damaged})
        try:
            download.unpack(Path("archive"), ["a/b"], Path("folder"))
        except ht.DataError:
            refused += 1
    assert refused > 50
    assert files_here() <= {"archive", "folder/a/b"}
