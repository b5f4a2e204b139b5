"""Results stay right when OpenMP would grant fewer threads than were asked for."""

import math
import os
import subprocess
import sys

import pytest

from cpu_links import cores, openmp

PRELUDE = """
import ctypes
import numpy as np
import hetu_bn as ht
from cpu_links import openmp

omp, rng = openmp.runtime(), np.random.default_rng(0)
shapes = (256, 256), (8, 16, 12, 12), (16, 16, 3, 3)
a, x, w = (ht.Variable("v", rng.normal(size=shape)) for shape in shapes)
y = ht.batch_normalization_op(ht.conv2d_op(x, w, 1), None, None)
nodes = [a @ a, y, *ht.gradients(y * x, [x, w])]
exact = ht.Executor(nodes, backends=["numpy"]).run(convert_to_numpy_ret_vals=True)
executor = ht.Executor(nodes, backends=["onednn"], num_threads=5)


def is_right():
    before = omp.omp_get_max_threads(), omp.omp_get_dynamic()
    results = executor.run(convert_to_numpy_ret_vals=True)
    assert before == (omp.omp_get_max_threads(), omp.omp_get_dynamic())
    assert {s.backend for s in executor.plan().steps if "Conv" in s.op_type} == {"onednn"}
    return all(np.allclose(got, want, atol=1e-2) for got, want in zip(results, exact))
"""


def child(code, **env):
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, env=os.environ | env, text=True, capture_output=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "env",
    [
        {"OMP_THREAD_LIMIT": "1"},
        {"OMP_THREAD_LIMIT": "3"},
        {"OMP_DYNAMIC": "true"},
        {"OMP_DYNAMIC": "true", "OMP_NUM_THREADS": "5"},
        {"OMP_MAX_ACTIVE_LEVELS": "0"},
    ],
    ids=str,
)
def test_settings_that_shrink_the_team(env):
    child(PRELUDE + "assert is_right() and is_right()", **env)


def test_a_run_inside_a_parallel_region():
    inside = """
seen = [is_right()]
body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
    lambda _: omp.omp_get_thread_num() or seen.append(omp.omp_in_parallel() and is_right())
)
omp.GOMP_parallel(body, None, 2, 0)
assert seen == [True, True] and is_right()
"""
    child(PRELUDE + inside)


@pytest.mark.parametrize(
    "groups, files, quota",
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            3,
        ),
    ],
)
def test_reading_the_cpu_quota(tmp_path, groups, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.quota(tmp_path) == quota


def test_the_quota_limits_only_the_default(monkeypatch):
    monkeypatch.setattr(cores, "quota", lambda: 2.5)
    monkeypatch.setattr(cores, "physical", lambda: 4)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with openmp.sharing(8):
        assert (openmp.usable_threads(), openmp.usable_threads(6)) == (3, 6)
        monkeypatch.setenv("OMP_NUM_THREADS", "8")
        assert openmp.usable_threads() == 8


@pytest.mark.slow
def test_a_onednn_without_openmp_gives_a_warning():
    child("""
import pytest
import hetu_bn as ht
from cpu_links.onednn import library

assert library.uses_openmp()
library.uses_openmp = lambda: False
with pytest.warns(ht.BackendWarning, match="not built on OpenMP"):
    ht.Executor([ht.init.ones((2,)) + 1])
""")
