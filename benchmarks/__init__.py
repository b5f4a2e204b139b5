"""Benchmarks. Run them from the project's root, as `python -m benchmarks.<name>`."""

import sys
from pathlib import Path

# The networks under test are the examples'.
sys.path.append(str(Path(__file__).parents[1] / "examples"))
