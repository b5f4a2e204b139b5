"""The planner's passes, in order. Each takes time linear in the graph."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator, Mapping, Sequence

from hetu_bn.backends.steps import Options
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.planner.batch import batch
from hetu_bn.planner.fallbacks import warn_about_fallbacks
from hetu_bn.planner.fuse import fuse
from hetu_bn.planner.lower import lower
from hetu_bn.planner.memory import place
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrites.distribute import announce, distribute
from hetu_bn.planner.rewrites.fold import fold_batch_norms
from hetu_bn.planner.rewrites.inplace import recover_inputs
from hetu_bn.planner.rewrites.simplify import simplify
from hetu_bn.planner.rewrites.sparse import update_used_rows
from hetu_bn.planner.rewrites.sync import split_batch_norms
from hetu_bn.planner.rewrites.widen import widen
from hetu_bn.planner.select import select


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Pauses the garbage collector, which would take a third of the time and find nothing."""
    if not gc.isenabled():  # whoever turned it off, perhaps in another thread, turns it on again
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


@_no_collections()
def make_plan(
    fetches: Sequence[Op], shapes: Mapping[Op, Shape], inference: bool | None, options: Options
) -> Plan:
    plan = lower(fetches, shapes, inference, options)
    plan.options = dataclasses.replace(options, prepares=options.optimize and not plan.writes)
    if options.ranks > 1:
        distribute(plan)
    if options.optimize:
        update_used_rows(plan)
        recover_inputs(plan)
    if options.ranks > 1:
        split_batch_norms(plan)
    if options.optimize:
        simplify(plan)
        fold_batch_norms(plan)
    widen(plan)
    if options.optimize:
        fuse(plan)
    if options.ranks > 1:
        announce(plan)
    select(plan)
    if options.optimize and not options.staged:
        batch(plan)
    place(plan)
    warn_about_fallbacks(plan.steps)
    plan.options.memo.clear()
    return plan
