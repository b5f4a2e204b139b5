"""What the kernels must know of a CPU: its vectors, and the tiles that fill its registers."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace

from llvmlite import binding

# As in Numba, NUMBA_CPU_NAME=generic asks for code that any CPU of this family runs.
CPU = os.getenv("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
FEATURES = os.getenv("NUMBA_CPU_FEATURES", "" if os.getenv("NUMBA_CPU_NAME") else None)
if FEATURES is None:
    FEATURES = binding.get_host_cpu_features().flatten()
IS_X86 = platform.machine() in ("x86_64", "AMD64")
IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
HAS_AVX512 = "+avx512f" in FEATURES
CONVERTS_HALVES = "+f16c" in FEATURES or IS_ARM


@dataclass(frozen=True, eq=False)
class Target:
    """Sizes only, so the kernels of any target run on any CPU."""

    lanes: int  # float32 values in a register
    # By the vectors in a row of a tile: as many rows as leave registers for one row of factors.
    heights: Mapping[int, int]
    # The same for Winograd, whose rows lie evenly apart and so need no register for an address.
    winograd_heights: Mapping[int, int]
    # A narrow tile takes more loads for each product. This is the cost, counted in extra vectors.
    handicaps: Mapping[int, float]
    streams: bool  # whether a large result is best written past the cache
    cache_bytes: int = 300_000  # of a core's own cache, for what is used over and over


AVX512 = Target(16, {4: 6, 3: 8, 5: 5, 2: 8, 1: 8}, {1: 8, 2: 12, 3: 8}, {1: 0.5, 2: 0.1}, True)
AVX2 = Target(8, {2: 6, 3: 4, 1: 8}, {1: 8, 2: 6, 3: 4}, {1: 0.5}, IS_X86)
# As many registers as AVX-512 has. Arm's cores notice by themselves when whole lines are written.
NEON = replace(AVX512, lanes=4, streams=False)

current = NEON if IS_ARM else AVX512 if HAS_AVX512 else AVX2
