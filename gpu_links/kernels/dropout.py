"""Dropout masks, drawn on the device."""

from typing import Any

from gpu_links.cuda import Call
from gpu_links.kernels.launch import THREADS, blocks, launch, options, struct

_FILE = "dropout.cu"


def draw_mask(mask: Any, key: Any, keep_prob: float) -> Call:
    """Fills a dense `mask` with 0 or 1/keep_prob. `key` holds one int64."""
    job = {"key": key, "mask": mask, "size": mask.size, "keep_prob": keep_prob}
    grid = (max(1, min(blocks(mask.size, 4 * THREADS), 2**16)),)
    compiled = options(_FILE, mask.dtype.name, 1, {})
    return launch(_FILE, "draw_mask", compiled, grid, THREADS, struct(_FILE, "Job", job), keep=job)
