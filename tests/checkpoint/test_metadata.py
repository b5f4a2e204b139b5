"""How `save` and `load` name their file, and the user's own state in it."""

import math

import numpy as np
import pytest

import hetu_bn as ht


@pytest.fixture
def executor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ht.Executor([ht.Variable("w", [0.25])], backends=["numpy"])


def test_every_way_to_name_the_file(executor, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ways = [
        (["new/run"], {}),
        (["~/new", "run"], {}),
        ([], {"path": tmp_path / "new" / "run"}),
        ([], {"file_path": "new", "file_name": "run"}),
    ]
    for number, (arguments, keywords) in enumerate(ways):
        executor.save(*arguments, **keywords, metadata=number)
        assert [executor.load(*a, **k) for a, k in ways] == [number] * len(ways)
    assert [path.name for path in tmp_path.rglob("*")] == ["new", "run"]


def test_metadata_comes_back_and_belongs_to_one_save(executor):
    plain = {"epoch": 2**70, "best": -math.inf, "classes": ["猫", "\udcff"], "": {"a": None}}
    (loss,) = executor.run()
    extra = {"loss": loss, "pair": (np.int64(1), np.bool_(True)), "mean": np.float32([0.5])}
    executor.save("run", metadata=plain | extra)
    assert executor.load("run") == plain | {"loss": 0.25, "pair": [1, True], "mean": 0.5}
    assert list(ht.checkpoint.read("run")) == ["w"]
    executor.save("run")
    assert executor.load("run") is None


@pytest.mark.parametrize(
    "metadata, message",
    [
        ({"seen": [{1}]}, r"metadata\['seen'\]\[0\] must fit in JSON .* got set"),
        ({"classes": {0: "cat"}}, r"keys of metadata\['classes'\] must be strings.* got 0"),
        (np.ones(2), "got ndarray"),
        (np.complex64(1), "got complex"),
    ],
)
def test_metadata_that_would_not_come_back_leaves_the_old_file(metadata, message, executor):
    executor.save("run", metadata="old")
    with pytest.raises(ht.GraphError, match=message):
        executor.save("run", metadata=metadata)
    assert executor.load("run") == "old"


def test_the_checksum_covers_it(executor, tmp_path):
    executor.save("run", metadata="epoch 3")
    (tmp_path / "run").write_bytes((tmp_path / "run").read_bytes().replace(b"epoch 3", b"epoch 4"))
    with pytest.raises(ht.CheckpointError, match="checksum"):
        executor.load("run")


@pytest.mark.parametrize(
    "arguments, kind, message",
    [
        (["."], IsADirectoryError, "'.' names a directory"),
        (["new/"], IsADirectoryError, "'new/' names a directory"),
        ([], TypeError, "path must be a path, got None"),
        (["run", {"epoch": 1}], TypeError, "metadata is a keyword"),
    ],
)
def test_what_names_no_file_is_refused(arguments, kind, message, executor, tmp_path):
    for method in executor.save, executor.load:
        with pytest.raises(kind, match=message):
            method(*arguments)
    assert list(tmp_path.iterdir()) == []
