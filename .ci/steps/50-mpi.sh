# The distributed tests start real jobs, and skip where mpi4py or mpiexec is missing.
.venv/bin/python -m pip install --quiet --editable ".[mpi]" mpich==5.0.2
timeout 60 .venv/bin/mpiexec -n 2 .venv/bin/python -c "import hetu_bn as ht; assert ht.dist.nrank() == 2"
