"""A reader that is given another format says what it got."""

import bz2
import gzip
import lzma
import pickle
import shutil

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from support_files import idx_bytes

import hetu_bn as ht
from hetu_bn.data.download import unpack

ARRAY = np.ones((2, 2), np.uint8)
READERS = {
    "IDX": (ht.data.read_idx, ht.DataError),
    "pickle": (ht.data.mnist, ht.DataError),
    "checkpoint": (ht.checkpoint.read, ht.CheckpointError),
    "tar": (lambda path: unpack(path, ["batch"], path.parent), ht.DataError),
}


def archive(path):
    (folder := path.parent / "folder").mkdir()
    (folder / "notes").write_text("text")
    shutil.make_archive(path.with_suffix(""), path.suffix[1:], folder, "notes")


def pytorch(path, **options):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.ones(2)}, path, **options)


def holding(contents):
    return lambda path: path.write_bytes(contents)


@pytest.mark.parametrize(
    "name, write, found",
    [
        ("a.npy", lambda path: np.save(path, ARRAY), "a NumPy .npy file"),
        ("a.npz", lambda path: np.savez(path, x=ARRAY), "a NumPy .npz archive"),
        ("b.npz", lambda path: np.savez_compressed(path, ARRAY), "a NumPy .npz archive"),
        ("a.pt", pytorch, "a PyTorch file"),
        ("b.pt", lambda path: pytorch(path, _use_new_zipfile_serialization=False), "a PyTorch"),
        ("a.zip", archive, "a zip archive"),
        ("a.tar", archive, "a tar archive"),
        ("a.png", Image.fromarray(ARRAY).save, "a PNG image"),
        ("a.jpg", Image.fromarray(ARRAY).save, "a JPEG image"),
        ("a.idx", holding(idx_bytes(ARRAY)), "an IDX file"),
        ("a.pkl", holding(pickle.dumps(ARRAY)), "a pickle"),
        ("a", holding(safetensors.numpy.save({"w": ARRAY})), "a safetensors file or a checkpoint"),
        ("a.bz2", holding(bz2.compress(b"a")), "a bzip2 file"),
        ("a.xz", holding(lzma.compress(b"a")), "an xz file"),
        ("a.csv", holding("größe,label\r\n1.5,0\r\n".encode()), "text"),
        ("a.html", holding(b"\n<HTML>Not found"), "an HTML page"),
        ("a.lfs", holding(b"version https://git-lfs.github.com/spec/v1\n"), "a Git LFS pointer"),
        ("a", holding(b""), "empty"),
    ],
)
def test_every_reader_says_what_it_got(name, write, found, tmp_path):
    write(tmp_path / name)
    for own, (read, error) in READERS.items():
        if own not in found:
            with pytest.raises(error, match=f"{name} .*it is {found}"):
                read(tmp_path / name)


def test_it_is_what_a_gzip_file_holds(tmp_path):
    with gzip.open(tmp_path / "a.gz", "wb") as file:
        np.save(file, ARRAY)
    for read in ht.data.read_idx, ht.data.read_pickle:
        with pytest.raises(ht.DataError, match="it is a NumPy .npy file"):
            read(tmp_path / "a.gz")
