"""Adds gradient averaging and the ranks' handshake to the plan of a data-parallel run.

Ranks may have different shapes, and so different steps. The order of the collectives follows the
nodes alone, so that it is the same on all of them.
"""

import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hetu_bn.backends.steps import Step, Value, plain
from hetu_bn.core.dtypes import widened
from hetu_bn.core.placement import HOST
from hetu_bn.graph.names import name_of
from hetu_bn.ops.base.basic import ConstantOp
from hetu_bn.ops.math.arithmetic import AddOp
from hetu_bn.ops.norm.batch_norm.inplace import CheckInvertibleOp
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormOp
from hetu_bn.ops.state.collective import AgreeOp, AllReduceStartOp, AllReduceWaitOp, CollectiveOp
from hetu_bn.ops.state.optimizer import ClippedUpdateOp, SquaredNormsOp, UpdateOp
from hetu_bn.ops.state.sampling import RandomValuesOp
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import Rewriter

# A bucket closes at a quarter of the gradients, so that most are under way before backward ends;
# but not so small that latency outweighs the bytes, nor so large that the last one takes long.
_SMALLEST_BUCKET, _LARGEST_BUCKET = 2**18, 25 * 2**20
_KEYS_PER_RANK = 2**40  # a random key grows by one in each run


class _Gradient(NamedTuple):
    node_id: int
    place: int  # among the update's inputs
    parameter: str


def distribute(plan: Plan) -> None:
    """Averages the gradients over the ranks, and gives each rank its own random numbers.

    It comes before the rewriting passes, which then see the new steps as readers.
    """
    _keep_input_under_computed_parameters(plan)
    graph = Rewriter(plan)
    _average_gradients(graph)
    _separate_draws(graph)
    graph.finish()


def _average_gradients(graph: Rewriter) -> None:
    steps = graph.plan.steps
    computing = [step for step in steps if not step.writes]  # they come first
    owners = [step.nodes[0].id for step in computing]  # rising, since lowering goes by id
    buckets = [(update, bucket) for update in graph.each(UpdateOp) for bucket in _buckets(update)]
    waits: dict[Step, list[Step]] = {update: [] for update, _ in buckets}
    for update, bucket in sorted(buckets, key=lambda pair: pair[1][-1].node_id):
        start, wait = _average(update, bucket)
        graph.insert_before(steps[bisect.bisect_right(owners, bucket[-1].node_id)], start)
        waits[update].append(wait)
    norms = {step.op: step for step in graph.each(SquaredNormsOp)}
    for update, arrivals in waits.items():
        reader = steps[len(computing)]
        if isinstance(op := update.op, ClippedUpdateOp):  # clipping sees the averages
            reader = norms[op.norms]
            reader.inputs = [update.inputs[index] for index in op.gradient_inputs]
        graph.insert_before(reader, *arrivals)


def _buckets(update: Step) -> Iterator[list[_Gradient]]:
    op = update.op
    assert isinstance(op, UpdateOp)
    pairs = zip(op.gradient_inputs, op.per_parameter(op.inputs), strict=True)
    gradients = sorted(_Gradient(op.inputs[i].id, i, name_of(state[0])) for i, state in pairs)
    total = sum(update.inputs[index].nbytes for index in op.gradient_inputs)
    limit = min(max(total // 4, _SMALLEST_BUCKET), _LARGEST_BUCKET)
    bucket, nbytes = [], 0
    for gradient in gradients:
        bucket.append(gradient)
        nbytes += update.inputs[gradient.place].nbytes
        if nbytes >= limit or gradient is gradients[-1]:
            yield bucket
            bucket, nbytes = [], 0


def _average(update: Step, bucket: Sequence[_Gradient]) -> tuple[Step, Step]:
    own = [update.inputs[gradient.place] for gradient in bucket]
    averaged = [value.sibling(plain(value.shape), update.device) for value in own]
    for gradient, value in zip(bucket, averaged, strict=True):
        update.inputs[gradient.place] = value
    size = sum(value.size for value in own)
    flat = Value((size,), widened(own[0].dtype), update.device, update.op, (0,))
    name = bucket[0].parameter + (f" and {len(bucket) - 1} more" if bucket[1:] else "")
    with update.op.deriving():
        start = AllReduceStartOp(name=name, subject=f"the gradients of {name}")
        wait = AllReduceWaitOp(name=name)
    device = update.device
    return Step(start, own, [flat], device, []), Step(wait, [flat], averaged, device, [])


def _separate_draws(graph: Rewriter) -> None:
    """Each rank draws numbers of its own, while the stored key stays the same on all."""
    offset = np.array([graph.plan.options.rank * _KEYS_PER_RANK], np.int64)
    for step in graph.each(RandomValuesOp):
        key = step.inputs[0]
        with step.op.deriving():
            constant = ConstantOp(value=offset)
            add = AddOp(step.op.value_inputs[0], constant)
        distance, own_key = key.sibling(key.layout), key.sibling(key.layout)
        step.inputs[0] = own_key
        graph.insert_before(
            step,
            Step(constant, [], [distance], key.device, []),
            Step(add, [key, distance], [own_key], key.device, []),
        )


def _keep_input_under_computed_parameters(plan: Plan) -> None:
    """The guard of `inplace=True` restarts a run, so `announce` must be able to put it first."""
    layers = set(plan.options.keep_input)
    for step in plan.steps:
        if isinstance(op := step.op, BatchNormOp) and op.inplace and op.layer is not None:
            given = op.by_role(step.inputs)
            if any(given[role].producer for role in ("scale", "bias") if role in given):
                layers.add(op.layer)
    plan.options = dataclasses.replace(plan.options, keep_input=frozenset(layers))


def announce(plan: Plan) -> None:
    """Chooses MPI or NCCL for each collective, and puts the handshake before the first."""
    collectives = [step for step in plan.steps if isinstance(step.op, CollectiveOp)]
    if not collectives:
        return
    for step in collectives:
        if "nccl" not in plan.options.backends or step.device != plan.options.device:
            step.device = HOST
            for value in step.outputs:
                value.device = HOST
    agenda = tuple(_describe(s) for s in collectives if not isinstance(s.op, AllReduceWaitOp))
    with collectives[0].op.deriving():
        agree = AgreeOp(name="handshake", agenda=agenda)
    plan.steps.insert(plan.steps.index(collectives[0]), Step(agree, [], [], HOST, []))
    plan.steps.sort(key=lambda step: not isinstance(step.op, CheckInvertibleOp))


def _describe(step: Step) -> str:
    assert isinstance(step.op, CollectiveOp)
    value, library = step.outputs[0], "MPI" if step.device == HOST else "NCCL"
    return f"exchange {step.op.subject}, {value.dtype} {value.shape}, over {library}"
