"""Damaged checkpoints, and saves that do not finish."""

import errno
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support_files import mutations

import hetu_bn as ht

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits and links")


def holding(value, size=6):
    return ht.Executor([ht.Variable("w", np.full(size, value)), ht.Variable("b", [value])])


def held(executor):
    return set(np.concatenate(list(executor.state_dict().values())).tolist())


@pytest.fixture
def whole(tmp_path):
    holding(1).save(tmp_path, "run")
    return (tmp_path / "run").read_bytes()


def test_every_truncation_is_refused(whole, tmp_path):
    executor = holding(0)
    for length in range(len(whole)):
        (tmp_path / "run").write_bytes(whole[:length])
        with pytest.raises(ht.CheckpointError, match="truncated"):
            executor.load(tmp_path, "run")
    assert held(executor) == {0}


def test_a_flipped_bit_anywhere_is_refused(whole, tmp_path):
    executor = holding(0)
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        (tmp_path / "run").write_bytes(damaged)
        with pytest.raises(ht.CheckpointError):
            executor.load(tmp_path, "run")
    assert held(executor) == {0}


def test_fuzzed_files_load_rightly_or_not_at_all(whole, tmp_path):
    refused = 0
    for damaged in mutations(whole, 600, seed=0):
        (tmp_path / "run").write_bytes(damaged)
        executor = holding(0)
        try:
            executor.load(tmp_path, "run")
        except ht.CheckpointError:
            refused += 1
            assert held(executor) == {0}
        else:
            assert held(executor) == {1}
    assert refused > 500


def test_other_files_say_what_they_are(whole, tmp_path):
    newer = whole.replace(b'version":"1"', b'version":"2"')
    for contents, message in [
        (newer, "format version 2, and this release reads version 1"),
        (safetensors.numpy.save({"w": np.ones(6)}), "no format version"),
        (pickle.dumps({"w": np.ones(6)}), "read_pickle"),
        ((2**62).to_bytes(8, "little") + b"{}", "truncated, corrupted or not a checkpoint"),
    ]:
        (tmp_path / "run").write_bytes(contents)
        with pytest.raises(ht.CheckpointError, match=message):
            holding(0).load(tmp_path, "run")
    with pytest.raises(FileNotFoundError, match="absent"):
        holding(0).load(tmp_path, "absent")


def save_in_child(folder, sabotage):
    script = f"""
import os, resource, signal, sys, numpy as np, hetu_bn as ht, hetu_bn.checkpoint
executor = ht.Executor([ht.Variable("w", np.full(100_000, 2))], backends=["numpy"])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
die = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
fill_disk = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
{sabotage}
executor.save(sys.argv[1], "run")
"""
    command = [sys.executable, "-c", script, folder]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@posix
@pytest.mark.parametrize(
    "sabotage, killer",
    [
        ("fill_disk(); signal.signal(signal.SIGXFSZ, signal.SIG_DFL)", "SIGXFSZ"),  # mid-write
        ("os.fsync = die", "SIGKILL"),
    ],
)
def test_a_kill_during_a_save_leaves_the_previous_file(sabotage, killer, whole, tmp_path):
    assert save_in_child(tmp_path, sabotage).returncode == -getattr(signal, killer)
    assert (tmp_path / "run").read_bytes() == whole
    (partial,) = tmp_path.glob(".*.partial")
    assert partial.stat().st_size >= 200_000
    holding(3).save(tmp_path, "run")
    assert os.listdir(tmp_path) == ["run"]


@posix
def test_a_full_disk_leaves_the_previous_file_and_nothing_else(whole, tmp_path):
    assert f"OSError: [Errno {errno.EFBIG}]" in save_in_child(tmp_path, "fill_disk()").stderr
    assert (tmp_path / "run").read_bytes() == whole
    assert os.listdir(tmp_path) == ["run"]


def test_a_save_leaves_alone_another_that_is_under_way(tmp_path, monkeypatch):
    def save_meanwhile(descriptor):
        monkeypatch.undo()
        holding(1).save(tmp_path, "run")

    monkeypatch.setattr(os, "fsync", save_meanwhile)
    holding(2).save(tmp_path, "run")
    assert ht.checkpoint.read(tmp_path / "run")["b"] == [2]


@posix
def test_saving_again_keeps_links_and_permissions(whole, tmp_path):
    (tmp_path / "run").chmod(0o600)
    (tmp_path / "latest").symlink_to("run")
    holding(2).save(tmp_path, "latest")
    assert ht.checkpoint.read(tmp_path / "run")["b"] == [2]
    assert (tmp_path / "run").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [2**60], "data_offsets": [0, 2**62]},
        {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [0.5, 2], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
        {"dtype": "F8", "shape": [4], "data_offsets": [0, 4]},
        [],
    ],
)
def test_a_header_that_does_not_fit_the_file_is_refused(entry, tmp_path):
    header = json.dumps({"__metadata__": {"hetu_bn.version": "1"}, "w": entry}).encode()
    (tmp_path / "run").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(ht.CheckpointError, match="truncated, corrupted or not a checkpoint"):
        holding(0).load(tmp_path, "run")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
@pytest.mark.parametrize("action", ["save", "load"])
def test_a_lack_of_memory_is_a_memory_error_that_loses_nothing(action, tmp_path):
    script = f"""
import os, resource, numpy as np, hetu_bn as ht
def holding(value):
    return ht.Executor([ht.init.constant((10_000_000,), value) for _ in "ab"], backends=["numpy"])
def values(state):
    return {{float(bound(array)) for array in state.values() for bound in (np.min, np.max)}}
folder, executor, outcomes = {str(tmp_path)!r}, holding(2), []
holding(1).save(folder, "run")
for megabytes in 1, 20, 60, 100:
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 2**20, -1))
    try:
        executor.{action}(folder, "run")
    except MemoryError:
        outcomes.append("refused")
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    outcomes.append(values(executor.state_dict()) | values(ht.checkpoint.read(folder + "/run")))
    assert os.listdir(folder) == ["run"]
assert outcomes == ["refused", {{1, 2}}] * 3 + [{{{2 if action == "save" else 1}}}], outcomes
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
