"""Interrupts, threads, forks, missing libraries and very long graphs."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from classifier import classifier, same_state
from support import quick_first

import hetu_bn as ht

ROOT = Path(__file__).parents[2]


def in_new_process(code):
    paths = [str(ROOT / folder) for folder in ("", "tests", "examples")]
    script = f"import sys; sys.path[:0] = {paths!r}\n{textwrap.dedent(code)}"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("backends", quick_first([None, ["numpy"]], 1))
def test_an_interrupt_at_any_line_leaves_all_old_or_all_new(backends):
    x = ht.placeholder_op("x")
    y = ht.batch_normalization_op(x @ ht.init.he_normal((3, 2)), ht.init.ones((2,)), None)
    executor = ht.Executor([ht.optim.AdamOptimizer().minimize(y**3)], backends=backends)
    feeds = {x: np.random.default_rng(0).standard_normal((5, 3))}
    old = executor.state_dict()
    executor.run(feed_dict=feeds)
    new = executor.state_dict()
    outcomes = set()
    for lines in range(1, 10_000):
        executor.load_dict(old)
        left = lines

        def interrupt(frame, event, _):
            nonlocal left
            left -= event == "line"
            if left == 0 and event == "line":
                raise KeyboardInterrupt
            return interrupt if "hetu_bn" in frame.f_globals["__name__"] else None

        tracer = sys.gettrace()
        try:
            sys.settrace(interrupt)
            executor.run(feed_dict=feeds)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        if left > 0:
            break
        state = executor.state_dict()
        outcomes.add((same_state(state, old), same_state(state, new)))
        executor.run(feed_dict=feeds)  # it is still usable
    assert outcomes == {(True, False), (False, True)}
    assert same_state(executor.state_dict(), new)


def test_threads_take_turns():
    (shared, feeds), (alone, own_feeds) = classifier(), classifier()
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(shared.run, name, None, feeds) for name in ["train", "test"] * 6]
        runs += [pool.submit(alone.run, "train", None, own_feeds) for _ in range(6)]
    assert all(np.isfinite(done.result()[0].asnumpy()).all() for done in runs)
    assert same_state(shared.state_dict(), alone.state_dict())


def test_a_forked_child_computes_what_its_parent_does():
    output = in_new_process("""
        import os
        from classifier import classifier
        executor, feeds = classifier(num_threads=2)
        executor.run("train", feed_dict=feeds)
        child = os.fork()
        losses = [float(executor.run("train", feed_dict=feeds)[0]) for _ in range(2)]
        assert {"numba"} == {step.backend for step in executor.plan("train").steps}
        if child:
            assert os.waitpid(child, 0)[1] == 0
        print(losses[-1], flush=True)
    """)
    child, parent = map(float, output.split())
    assert child == pytest.approx(parent, rel=1e-4)


def test_without_onednn_and_llvm_one_warning_says_how_to_install_them():
    output = in_new_process("""
        import os, warnings
        os.environ["HETU_BN_ONEDNN"] = "no-such-library"
        sys.modules["llvmlite"] = None
        import pytest, hetu_bn as ht
        from classifier import classifier
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                executor, feeds = classifier()
                executor.run("train", feed_dict=feeds)
        assert {step.backend for step in executor.plan("train").steps} == {"numpy"}
        (warning,) = caught
        print(warning.message)
        with pytest.raises(ht.BackendError, match="pip install onednn-cpu-gomp"):
            classifier(backends=["onednn"])
    """)
    assert "pip install llvmlite" in output and "pip install onednn-cpu-gomp" in output


def test_import_loads_no_heavy_library():
    loaded = in_new_process("import hetu_bn; print(*sys.modules)").split()
    assert not {"llvmlite", "cupy", "cpu_links", "gpu_links", "onnx", "mpi4py"} & set(loaded)


def chain(length):
    x = node = ht.placeholder_op("x", dtype=np.float64)
    for index in range(length):
        node = node + x if index % 2 else ht.relu_op(node)
    return x, node


def test_planning_work_is_linear():
    def calls(length):
        x, node = chain(length)
        executor, count = ht.Executor([node, *ht.gradients(node, [x])]), 0

        def tally(*_):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        executor.plan(feed_shapes={x: (3,)})
        sys.setprofile(None)
        return count

    calls(10)
    assert calls(1000) < 10.5 * calls(100)


@pytest.mark.slow
def test_a_chain_of_100_000_nodes():
    x, node = chain(100_000)
    executor = ht.Executor([node])
    assert float(executor.run(feed_dict={x: [1]})[0]) == 50_001
    assert executor.plan().peak_bytes <= 2 * 256  # two values, each padded
