"""The IDX and pickle readers."""

import collections
import contextlib
import gzip
import os
import pickle
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support_files import IDX_CODES, idx_bytes, mutations, python2_pickle

import hetu_bn as ht
from hetu_bn.data import read_idx, read_pickle, streams


@pytest.fixture
def file(tmp_path):
    def write(contents):
        (tmp_path / "file").write_bytes(contents)
        return tmp_path / "file"

    return write


@contextlib.contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("dtype", IDX_CODES)
def test_idx_of_every_type(dtype, zipped, file):
    for shape in [(2, 3, 4), (0, 3), ()]:
        array = (np.arange(np.prod(shape)) - 3).reshape(shape).astype(dtype)
        got = read_idx(str(file(idx_bytes(array, zipped))))
        np.testing.assert_array_equal(got, array, strict=True)
        assert got.flags.writeable


@pytest.mark.parametrize(
    "contents, message",
    [
        (b"", "not an IDX file"),
        (b"<html>Not found</html>", "not an IDX file"),
        (b"\0\0\x08\x03\0\0\0\1", "ends inside its header"),
        (idx_bytes(np.ones(4, "u1"))[:-1], "4 bytes, but 3 bytes follow"),
        (idx_bytes(np.ones(4, "u1")) + b"\0", "4 bytes, but 5 bytes follow"),
        (idx_bytes(np.ones(4, "u1"), zipped=True)[:-6], "truncated gzip"),
        (b"\0\0\x08\x41" + b"\0\0\0\1" * 65 + b"\0", "no array can have shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_idx(contents, message, file):
    with pytest.raises(ht.DataError, match=message):
        read_idx(file(contents))


GIB = 2**30
ARRAY = python2_pickle(np.zeros(7, "u1"))
CLAIMS = {
    "idx": (read_idx, b"\0\0\x08\x01" + struct.pack(">I", GIB) + bytes(100)),
    "string": (read_pickle, b"T" + struct.pack("<i", GIB) + b"abc."),
    "bytes": (read_pickle, pickle.BINBYTES8 + struct.pack("<Q", GIB) + b"abc."),
    "bytearray": (read_pickle, pickle.BYTEARRAY8 + struct.pack("<Q", GIB) + b"abc."),
    "frame": (read_pickle, pickle.FRAME + struct.pack("<Q", GIB)),
    "memo": (read_pickle, b"N" + pickle.LONG_BINPUT + struct.pack("<I", GIB // 8)),
    "shape": (read_pickle, ARRAY.replace(b"I7\n", b"I%d\n" % GIB)),
    "bare array": (read_pickle, b"cnumpy\nndarray\n(I%d\ntR." % GIB),
    "bytes(n)": (read_pickle, b"cbuiltins\nbytes\n(I%d\ntR." % GIB),
    "bytearray(n)": (read_pickle, b"cbuiltins\nbytearray\n(I%d\ntR." % GIB),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("claim", CLAIMS)
def test_a_size_that_the_file_does_not_hold_is_never_allocated(claim, pack, file):
    read, contents = CLAIMS[claim]
    with allocating_under(2**22), pytest.raises(ht.DataError):
        read(file(pack(contents)))


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_the_size_limit(pack, file, monkeypatch):
    monkeypatch.setattr(streams, "MAX_BYTES", 1000)
    assert read_idx(file(pack(idx_bytes(np.zeros(1000, "u1"))))).size == 1000
    for read, dump in [(read_idx, idx_bytes), (read_pickle, pickle.dumps)]:
        with pytest.raises(ht.DataError, match="limit of 1,000 bytes"):
            read(file(pack(dump(np.zeros(1001, "u1")))))


CUBE = np.arange(24).reshape(2, 3, 4)
ARRAYS = [
    *(CUBE.astype(dtype) for dtype in ("u1", ">i2", "f2", "f4", ">f8", "?", "c8", "U2", "S2")),
    np.asfortranarray(CUBE),
    CUBE.transpose(1, 0, 2),
    CUBE[:, ::2],
    np.zeros((0, 2)),
    np.array(3.5),
]
PLAIN = {
    "numbers": [1, -(2**70), 2.5, True, None, np.float32(1.5), np.int64(7)],
    b"\xff": ("größe", b"", b"\0\x80", bytearray(b"\xfe"), {1, 2}, frozenset([3])),
    "ordered": collections.OrderedDict(b=1, a=2),
}


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_python_3_pickles(protocol, file):
    contents = pickle.dumps((ARRAYS, PLAIN), protocol)
    for pack in (bytes, gzip.compress):
        arrays, plain = read_pickle(file(pack(contents)))
        assert plain == PLAIN
        for got, expected in zip(arrays, pickle.loads(contents)[0], strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
            assert got.flags.writeable


@pytest.mark.parametrize("protocol", [0, 2])
def test_python_2_pickles(protocol, file):
    value = {"data": np.arange(256, dtype="u1").reshape(2, -1), "more": [3, (np.ones(300), "a")]}
    contents = python2_pickle(value, protocol)
    np.testing.assert_equal(pickle.loads(contents, encoding="latin1"), value)
    np.testing.assert_equal(read_pickle(file(contents)), value)


@pytest.mark.parametrize("protocol", [0, 2])
def test_files_that_python_2_itself_wrote(protocol):
    got = read_pickle(Path(__file__).parents[1] / "fixtures" / f"python2_protocol{protocol}.pkl")
    expected = {
        "data": np.arange(256).reshape(2, 128),
        "labels": [3, 7],
        "x": (np.arange(6).reshape(2, 3).T, 5),
        "batch_label": "training batch",
    }
    np.testing.assert_equal(got, expected)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_runs_no_code(protocol, file, tmp_path):
    marker = str(tmp_path / "ran")
    for value in [
        Calls(os.mkdir, marker),
        Calls(eval, f"open({marker!r}, 'w')"),
        Calls(np.save, marker, [1]),
        np.array([Calls(os.mkdir, marker)]),
        np.array([1, None]),
        np.zeros(1, [("field", "O")]),
        collections.Counter("ab"),
    ]:
        with pytest.raises(ht.DataError, match="only (arrays and plain containers|numbers and)"):
            read_pickle(file(pickle.dumps({"data": [value]}, protocol)))
    assert os.listdir(tmp_path) == ["file"]


def test_a_pickle_cannot_change_what_it_is_given(file):
    for contents in [b"cnumpy\ndtype\n(dS'dtype'\nNsb.", b"(ibuiltins\nset\n.", b"\x82\x01."]:
        with pytest.raises(ht.DataError, match="neither an array nor a plain container"):
            read_pickle(file(contents))
    holds_objects = ARRAY.replace(b"I-1\nI0\n", b"I-1\nI63\n")
    assert holds_objects != ARRAY
    assert not read_pickle(file(holds_objects)).dtype.hasobject


SEEDS = {
    "idx": (read_idx, idx_bytes(CUBE.astype("u1"))),
    "gzipped idx": (read_idx, idx_bytes(CUBE.astype("f4"), zipped=True)),
    "python 2": (read_pickle, python2_pickle({"data": CUBE.astype("u1"), "labels": [1, 2]}, 0)),
    "protocol 2": (read_pickle, pickle.dumps([CUBE.astype("u1"), PLAIN], 2)),
    "protocol 5": (read_pickle, pickle.dumps([CUBE.astype("u1"), PLAIN], 5)),
    "gzipped pickle": (read_pickle, gzip.compress(pickle.dumps(CUBE), mtime=0)),
}


@pytest.mark.filterwarnings("ignore:.*invalid.* escape:DeprecationWarning")
@pytest.mark.parametrize("kind", SEEDS)
def test_fuzzed_files_load_or_raise_data_error(kind, file):
    read, contents = SEEDS[kind]
    refused = 0
    with allocating_under(2**24):
        for damaged in mutations(contents, 400, seed=kind):
            try:
                read(file(damaged))
            except ht.DataError:
                refused += 1
    assert 200 < refused < 400
