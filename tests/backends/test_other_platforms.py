"""Where pip has no oneDNN and there is no OpenMP, as on Arm and on a plain Mac."""

import os
import platform

import numpy as np
import pytest

import hetu_bn as ht
from benchmarks.contestants.ours import graph
from benchmarks.works import GROUPS
from cpu_links import cores, openmp
from hetu_bn.backends import registry


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(openmp, "runtime", lambda: None)
    monkeypatch.setattr(registry, "_warned", set())
    monkeypatch.setitem(registry._loaded, "onednn", ImportError("no oneDNN"))


@pytest.mark.parametrize("work", [*GROUPS["training"][4:], *GROUPS["inference-2"]], ids=str)
def test_a_network_needs_no_numpy_step_and_gets_no_warning(work):
    nodes, feeds = graph(work)
    plan = ht.Executor(nodes).plan(feed_shapes={node: x.shape for node, x in feeds.items()})
    assert {step.backend for step in plan.steps} == {"numba"}


def test_a_run_uses_every_core(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cores, "physical", lambda: 5)
    monkeypatch.setattr(cores, "quota", lambda: 8)
    executor = ht.Executor([ht.init.ones((600, 600)) * 3])
    assert (np.asarray(executor.run()[0]) == 3).all() and executor.plan().options.threads == 5
    monkeypatch.setenv("OMP_NUM_THREADS", "3,1")
    assert openmp.usable_threads() == 3


def test_hardware_threads_of_one_core_count_once(tmp_path, monkeypatch):
    for cpu in range(8):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    for allowed, count in (range(8), 4), ({0, 4, 1}, 2), ({0, 1, 2}, 3), ({20, 21}, 2):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, cpus=allowed: cpus, raising=False)
        assert cores.physical(tmp_path) == count
