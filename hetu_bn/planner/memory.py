"""Places values in one arena per device, reusing the memory of those that are dead."""

import functools
from collections.abc import Sequence

import numpy as np

from hetu_bn.backends.steps import Step, Value
from hetu_bn.core.devices import aligned, open_device
from hetu_bn.core.errors import OutOfMemoryError
from hetu_bn.core.placement import Context
from hetu_bn.planner.packing import Block, pack
from hetu_bn.planner.plan import Plan

# Copying this much in or out costs less than binding kernels to a new array for each run.
_SMALL_BYTES = 16384


def is_small(value: Value) -> bool:
    return value.nbytes <= _SMALL_BYTES


@functools.cache
def _capacity(device: Context) -> int:
    return open_device(device).capacity()


def require_fits(largest: Value, total: int | None = None) -> None:
    needed, capacity = total or largest.nbytes, _capacity(largest.device)
    if needed > capacity:
        raise largest.node.error(
            OutOfMemoryError,
            f"the plan needs {needed:,} bytes of memory, but {largest.device} has {capacity:,}; "
            f"its largest value is this one, of shape {largest.shape}",
        )


def place(plan: Plan) -> None:
    kept = {value.root for value in plan.kept_values()}
    # What only other preparing steps read need not outlive them.
    lasting = kept | {value.root for step in plan.steps for value in step.inputs}
    for step in plan.prepare:
        for value in step.outputs:
            value.storage = "prepared" if value in lasting else "arena"
    for value in filter(is_small, plan.feeds.values()):
        value.storage = "arena"
    steps = [*plan.prepare, *plan.steps]
    blocks = _blocks(plan, steps, kept)
    made = [value for step in steps for value in step.results if value.base is None]
    for device in dict.fromkeys(value.device for value in (*blocks, *made)):
        own = {value: block for value, block in blocks.items() if value.device == device}
        size, offsets = pack(list(dict.fromkeys(own.values())))
        plan.arena_bytes[device] = size
        for value, block in own.items():
            value.offset = offsets[block]
        if here := [value for value in made if value.device == device]:
            total = size + sum(value.nbytes for value in here if value.storage != "arena")
            require_fits(max(here, key=lambda value: value.nbytes), total)
            plan.peak_bytes += total


def _blocks(plan: Plan, steps: Sequence[Step], kept: set[Value]) -> dict[Value, Block]:
    """The block of each value in an arena. One that overwrites another shares its block."""
    last_use = {value.root: step for step in steps for value in (*step.results, *step.inputs)}

    def new(value: Value, time: int) -> Block:
        return Block(aligned(value.nbytes), time, len(steps))

    blocks = {value: new(value, 0) for value in plan.feeds.values() if value.storage == "arena"}
    for time, step in enumerate(steps):
        assert step.kernel is not None
        dying = {
            value.root: None
            for value in (*step.inputs, *step.results)
            if plan.options.optimize
            and value.root.storage == "arena"
            and last_use[value.root] is step
            and value.root not in kept
        }
        for index, value in enumerate(step.outputs):
            if not step.needed[index] or value.base is not None or value.storage != "arena":
                continue
            if (donor := _donor(step, index, dying)) is not None:
                blocks[value] = blocks[donor]
                del dying[donor]
            else:
                blocks[value] = new(value, time)
        if nbytes := step.kernel.scratch_bytes:
            step.scratch = Value((nbytes,), np.dtype(np.uint8), step.device, step.op, (0,))
            blocks[step.scratch] = new(step.scratch, time)
            dying[step.scratch] = None
        for value in dying:
            blocks[value].last = time
    return blocks


def _donor(step: Step, index: int, dying: dict[Value, None]) -> Value | None:
    """An input whose memory this output can take: each element is read where it is then written."""
    assert step.kernel is not None
    out, allowed = step.outputs[index], step.kernel.overwrites.get(index, ())
    for candidate in allowed:
        root = step.inputs[candidate].root
        if root in dying and all(
            position in allowed
            and (value.shape, value.dtype) == (out.shape, out.dtype)
            and value.has_layout(out.layout)
            for position, value in enumerate(step.inputs)
            if value.root is root
        ):
            return root
    return None
