"""`python -m hetu_bn`: versions, libraries and hardware, with a remedy for whatever is missing."""

import argparse
import platform
import shutil
import subprocess
import sys

from hetu_bn.backends import probe
from hetu_bn.backends.probe import Finding
from hetu_bn.core.tables import Table
from hetu_bn.debug.dot import INSTALL

_PACKAGES = {
    "hetu_bn": "",
    "numpy": "",
    "ml_dtypes": "",
    "llvmlite": "for fast kernels on the CPU, `pip install llvmlite`",
    "onnx": "for ONNX export and import, `pip install onnx`",
    "tensorboard": "for debug.log_to_tensorboard, `pip install tensorboard`",
    "mpi4py": "for data-parallel training, `pip install mpi4py mpich`",
    "cupy": 'for NVIDIA GPUs, `pip install ".[cuda13]"` or ".[cuda12]" in a clone of hetu_bn',
}


def _graphviz() -> Finding:
    if (program := shutil.which("dot")) is None:
        return Finding("Graphviz", "missing", remedy=f"for debug.draw, {INSTALL}")
    banner = subprocess.run([program, "-V"], capture_output=True, text=True).stderr
    return Finding("Graphviz", banner.partition("version ")[2].split(" ")[0] or "found", program)


def report() -> Table:
    """The table that `python -m hetu_bn` prints."""
    findings = [
        Finding("Python", platform.python_version(), sys.executable),
        *(probe.package(name, remedy) for name, remedy in _PACKAGES.items()),
        *probe.native_libraries(),
        _graphviz(),
        *probe.backends(),
        *probe.hardware(),
    ]
    remedies = [f"{finding.subject}: {finding.remedy}" for finding in findings if finding.remedy]
    notes = ["", *remedies] if remedies else []
    return Table.of(["what", "found", "where"], [finding[:3] for finding in findings], notes=notes)


if __name__ == "__main__":
    argparse.ArgumentParser("python -m hetu_bn", description=__doc__).parse_args()
    print(report())
