"""Data-parallel training, in real MPI jobs."""

import re
import select
import subprocess
import sys

import numpy as np
import pytest
from mpi_support import ROOT, launch, needs_mpi
from ranks.checks import CHECKS, needs_missing_tool
from support import run, slots

import hetu_bn as ht
from hetu_bn.dist import mpi

SCRIPTS = ROOT / "tests" / "ranks"


@pytest.fixture(scope="module", params=[2, 3], ids="{} ranks".format)
def job(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    # The limit leaves time for every rank to compile its kernels.
    return (
        request.param,
        directory,
        *launch(request.param, SCRIPTS / "checks.py", directory, limit=600),
    )


@pytest.mark.slow
@needs_mpi
@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(job, name):
    if reason := needs_missing_tool(name):
        pytest.skip(reason)
    ranks, directory, _, output = job
    assert all((directory / f"{name} passed on rank {r}").exists() for r in range(ranks)), output


@pytest.mark.slow
@needs_mpi
def test_a_job_that_succeeds_ends_quietly(job):
    assert job[2:] == (0, "")


@needs_mpi
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("is_killed", "signal 9|Killed"),
        ("raises", "Rank 1 of 3.*ValueError: a bad sample"),
        ("raises_before_joining", "FileNotFoundError: no data on this host"),
        ("exits", "out of disk.*rank 1 is about to exit"),
        ("finishes_early", "rank 0 is about to exchange batch norm.*rank 1 is about to exit"),
        ("swallows_an_error_between_collectives", "Rank 1 of 3.*LabelError"),
        ("builds_another_graph", r"same graph.*rank 0 .*\(2\).*scale.*rank 1 .*\(3\)"),
    ],
)
def test_a_rank_that_fails_ends_the_job(how, message):
    status, output = launch(3, SCRIPTS / "failures.py", how, limit=60)
    assert status != 0
    assert re.search(message, output, re.DOTALL), output


ABORTS = """
from hetu_bn.dist import mpi
mpi._FLUSH_SECONDS = {}
print("the last loss")
mpi.world().abort(ValueError("a bad sample"))
"""


def aborting_rank(patience, stream):
    """A rank that has written its last words to `stream`, a pipe that nobody has read yet."""
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, stream: subprocess.PIPE}
    command = [sys.executable, "-c", ABORTS.format(patience)]
    rank = subprocess.Popen(command, cwd=ROOT, text=True, **pipes)
    assert select.select([getattr(rank, stream)], [], [], 60)[0]
    return rank


@needs_mpi
@pytest.mark.parametrize(("stream", "words"), [("stdout", "last loss"), ("stderr", "bad sample")])
def test_a_rank_does_not_abort_before_a_slow_launcher_has_read_its_output(stream, words):
    with aborting_rank(100, stream) as rank:
        with pytest.raises(subprocess.TimeoutExpired):
            rank.wait(1.5)
        assert words in "".join(filter(None, rank.communicate(timeout=60)))
    assert rank.returncode == 1


@needs_mpi
def test_a_rank_aborts_even_if_the_launcher_never_reads():
    with aborting_rank(0.1, "stderr") as rank:
        assert rank.wait(60) == 1


@pytest.mark.slow
@needs_mpi
def test_the_example_learns_and_saves(tmp_path):
    script = ROOT / "examples" / "train_distributed.py"
    status, output = launch(2, script, "--epochs", 2, "--save", tmp_path)
    assert status == 0, output
    assert float(output.split()[-1]) > 0.9
    assert "stem_bn_running_var" in ht.checkpoint.read(tmp_path / "digits")


ONE_RANK = """
import hetu_bn as ht
w = ht.Variable("w", [3.0])
executor = ht.Executor([ht.optim.SGDOptimizer(1).minimize(w * w)], comm_mode="AllReduce")
executor.run()
print(executor.rank, executor.local_rank, executor.config.nrank, executor.state_dict()["w"])
assert "MPI" not in str(executor.plan())
"""


@needs_mpi
def test_one_rank_needs_no_mpiexec():
    assert launch(None, "-c", ONE_RANK) == (0, "0 0 1 [-3.]\n")


@needs_mpi
def test_the_mpiexec_of_another_library_is_noticed(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    status, output = launch(None, "-c", ONE_RANK)
    assert status != 0 and "started 4 ranks, but MPI sees this one alone" in output


def test_without_mpi4py_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    monkeypatch.setattr(mpi, "world", mpi.world.__wrapped__)
    with pytest.raises(ht.DistributedError, match="pip install mpi4py.*mpich"):
        ht.Executor([ht.init.ones((1,))], comm_mode="AllReduce")


def test_outside_a_job_there_are_no_ranks_and_sync_changes_nothing():
    (x,), feeds = slots(np.random.default_rng(0).standard_normal((5, 2)))
    results = []
    for sync in (False, True):
        nodes = [ht.dist.all_reduce_op(ht.batch_normalization_op(x, None, None, sync=sync), sync)]
        for _ in range(3):
            nodes += ht.gradients(ht.tanh_op(nodes[-1]), [x])
        values, executor = run(nodes, feeds)
        results.append(values)
    np.testing.assert_allclose(*results, rtol=1e-12)
    assert (executor.rank, executor.local_rank, executor.config.nrank) == (None, None, None)


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"comm_mode": "PS"}, ht.UnsupportedError, "parameter server"),
        ({"comm_mode": "Hybrid"}, ht.UnsupportedError, "parameter server"),
        ({"comm_mode": "ring"}, ht.GraphError, 'comm_mode must be "AllReduce"'),
        ({"dist_strategy": "allreduce"}, ht.GraphTypeError, "ht.dist.DataParallel"),
        ({"pipeline": "gpipe"}, ht.UnsupportedError, "pipeline parallelism"),
        ({"use_sparse_pull": True}, ht.UnsupportedError, "parameter server"),
        ({"num_thread": None}, TypeError, "unexpected keyword argument 'num_thread'"),
    ],
)
def test_what_only_hetu_has_is_refused_by_name(keywords, kind, message):
    with pytest.raises(kind, match=message):
        ht.Executor([ht.init.ones((1,))], **keywords)


def test_hetu_features_that_are_switched_off_pass():
    (value,), _ = run([ht.init.ones((1,))], pipeline=None, use_preduce=False, comm_mode=None)
    assert value == 1


def test_other_strategies_and_bad_nodes_are_refused():
    with pytest.raises(ht.UnsupportedError, match="parameter server"):
        ht.dist.DataParallel("ps")
    with pytest.raises(ht.UnsupportedError, match="no model parallelism"):
        ht.dist.MegatronLM()
    with pytest.raises(ht.GraphTypeError, match="float or integer"):
        ht.dist.all_reduce_op(ht.placeholder_op("flags", dtype=bool))
    with pytest.raises(ht.GraphTypeError, match="must be a node"):
        ht.dist.all_reduce_op(np.ones(2))
