"""Starts real MPI jobs, on this machine and under a time limit."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MPIEXEC = shutil.which(
    "mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.getenv('PATH')}"
)
needs_mpi = pytest.mark.skipif(
    MPIEXEC is None or importlib.util.find_spec("mpi4py") is None,
    reason='needs pip install ".[mpi]" mpich',
)


def launch(ranks, *arguments, limit=120, cwd=None):
    """Runs Python with these arguments; without mpiexec if `ranks` is None. A hang fails."""
    paths = os.pathsep.join(str(ROOT / part) for part in ("", "examples", "tests"))
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_WAIT_POLICY": "passive"}
    environment.pop("OMP_NUM_THREADS", None)
    launcher = [] if ranks is None else [MPIEXEC, "-n", str(ranks)]
    command = [*launcher, sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, cwd=cwd, text=True, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            job.terminate()  # mpiexec passes it on to the ranks
            pytest.fail(f"the job hung for {limit} s:\n{job.communicate(timeout=20)[0]}")
    return job.returncode, output
