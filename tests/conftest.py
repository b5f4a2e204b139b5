"""Puts this folder on the import path, so that tests in its subfolders find `support`."""

import os

# Several workers share the cores, which spinning threads would keep from each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Tables fit the terminal, and tests read their columns. This is their width where there is none.
os.environ["COLUMNS"] = "120"
