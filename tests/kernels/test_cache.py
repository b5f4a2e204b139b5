"""The kernel cache on disk. Each run is a new process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# Prints how many kernels it had to compile.
PROGRAM = """
import numpy as np, hetu_bn as ht
from llvmlite import binding
compiled, parse = [], binding.parse_assembly
binding.parse_assembly = lambda source: compiled.extend(source[:1]) or parse(source)
x = ht.placeholder_op("x")
executor = ht.Executor([ht.batch_normalization_op(x, None, None, eps=0, training=True)])
assert executor.run(feed_dict={x: [[1], [3]]})[0].asnumpy().tolist() == [[-1], [1]]
assert {step.backend for step in executor.plan().steps} == {"numba"}
print(len(compiled))
"""


def in_new_process(cache, program=PROGRAM, **env):
    """Runs the program with this cache folder, and returns the number that it prints."""
    env = {**os.environ, "NUMBA_CACHE_DIR": str(cache), **env}
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


def test_a_damaged_entry_is_compiled_again_and_replaced(tmp_path):
    count = in_new_process(tmp_path)
    first, *others = entries = sorted(tmp_path.glob("hetu_bn/kernel_*"))
    assert len(entries) == count > 1
    for path in others:
        path.write_bytes(first.read_bytes())  # whole, but another kernel's
    first.write_bytes(first.read_bytes()[:-100])
    assert in_new_process(tmp_path) == count
    assert in_new_process(tmp_path) == 0


@pytest.mark.slow
def test_a_warm_start_writes_no_code_and_an_upgrade_compiles_only_what_changed(tmp_path):
    in_new_process(tmp_path)
    no_writing = "from cpu_links.jit.emitter import Emitter; Emitter.__init__ = None"
    assert in_new_process(tmp_path, no_writing + PROGRAM) == 0
    upgrade = "from cpu_links.jit import compiler; compiler._GENERATOR = 'a new release'"
    assert in_new_process(tmp_path, upgrade + PROGRAM) == 0


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["empty", "flipped bit", "folder"])
def test_other_damage(damage, tmp_path):
    count = in_new_process(tmp_path)
    for path in tmp_path.glob("hetu_bn/*"):
        entry = bytearray(path.read_bytes())
        entry[len(entry) // 2] ^= 1
        path.write_bytes(b"" if damage == "empty" else entry)
        if damage == "folder":
            path.unlink()
            path.mkdir()
    assert in_new_process(tmp_path) == count > 0


@pytest.mark.slow
def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert in_new_process(tmp_path / "file") > 0


@pytest.mark.slow
def test_an_entry_serves_neither_another_generator_nor_another_processor(tmp_path):
    count = in_new_process(tmp_path)
    upgrade = """
from cpu_links.jit.emitter import Emitter
source = Emitter.source
Emitter.source = lambda *args, **options: source(*args, **options) + "; a new release"
from cpu_links.jit import compiler
compiler._GENERATOR = "a new release"
"""
    assert in_new_process(tmp_path, upgrade + PROGRAM) == count > 0
    assert in_new_process(tmp_path, NUMBA_CPU_NAME="generic") == count


@pytest.mark.slow
def test_float16_on_a_processor_that_cannot_convert_it(tmp_path):
    program = """
import numpy as np, cpu_links
x, y = np.float16([[1], [3]]), np.empty((2, 1), np.float16)
cpu_links.batch_norm(x, None, None, y, *np.ones((4, 1)), eps=0)
print(int(y.tolist() == [[-1], [1]]))
"""
    assert in_new_process(tmp_path, program, NUMBA_CPU_NAME="generic") == 1
