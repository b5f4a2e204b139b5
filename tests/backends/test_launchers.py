"""A process that its launcher has not connected to the others must not train alone."""

from mpi_support import launch, needs_mpi

pytestmark = needs_mpi
COUNT = "import hetu_bn as ht; print('ranks:', ht.dist.nrank())"


def test_plain_srun_is_noticed(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    status, output = launch(None, "-c", COUNT)
    assert status == 1 and "srun started 2 tasks" in output and "srun --mpi=" in output


def test_a_step_of_one_task_runs(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    status, output = launch(None, "-c", COUNT)
    assert status == 0 and "ranks: 1" in output


def test_mpiexec_inside_a_slurm_step_decides(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    status, output = launch(1, "-c", COUNT)
    assert status == 0 and "ranks: 1" in output
