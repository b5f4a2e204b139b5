"""Where blocks lie in an arena, and how much of it is wasted."""

import itertools

import numpy as np
import pytest

import hetu_bn as ht
from benchmarks.contestants.ours import graph
from benchmarks.works import GROUPS
from hetu_bn.planner import memory
from hetu_bn.planner.packing import Block, pack


def fullest_step(blocks):
    return max(sum(b.nbytes for b in blocks if b.first <= at.first <= b.last) for at in blocks)


@pytest.mark.parametrize("seed", range(50))
def test_blocks_in_use_together_never_overlap(seed):
    rng, blocks = np.random.default_rng(seed), []
    for first in rng.integers(30, size=rng.integers(1, 60)).tolist():
        life = int(rng.choice([0, 1, 2, 7, 30]))
        blocks.append(Block(64 * int(rng.choice([0, 1, 1, 3, 8, 100])), first, first + life))
    size, offsets = pack(blocks)
    assert size == max(offsets[block] + block.nbytes for block in blocks) >= fullest_step(blocks)
    assert all(offset >= 0 and offset % 64 == 0 for offset in offsets.values())
    for a, b in itertools.combinations(blocks, 2):
        if max(a.first, b.first) <= min(a.last, b.last):
            assert max(offsets[a], offsets[b]) >= min(offsets[a] + a.nbytes, offsets[b] + b.nbytes)


def test_no_blocks_take_no_room():
    assert pack([]) == (0, {})


def test_a_growing_chain_leaves_no_gap_at_its_peak():
    chain = [Block(64 * (step + 1), step, step + 1) for step in range(9)]
    assert pack(chain)[0] == 64 * (8 + 9)


@pytest.mark.parametrize("work", GROUPS["training"][1:3], ids=str)
def test_a_training_step_wastes_little_of_its_arena(work, monkeypatch):
    seen = []
    monkeypatch.setattr(memory, "pack", lambda blocks: seen.append(blocks) or pack(blocks))
    nodes, feeds = graph(work)
    shapes = {node: array.shape for node, array in feeds.items()}
    plan = ht.Executor(nodes, num_threads=2).plan(feed_shapes=shapes)
    assert sum(plan.arena_bytes.values()) < 1.03 * fullest_step(seen[-1])
