"""From an op that applies one formula to many tensors, to programs for a kernel generator."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from hetu_bn.backends.steps import Step
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Level
from hetu_bn.kernels.loops import Operand, Task
from hetu_bn.kernels.program import Program, Store
from hetu_bn.ops.base.foreach import ForEachOp, Job


def programs(op: ForEachOp, step: Step) -> Iterator[tuple[Program, Sequence[Task]]]:
    """A program for each pass and combination of types. All arrays must be contiguous."""
    for formula, jobs in op.passes():
        by_types: defaultdict[tuple[str, ...], list[Job]] = defaultdict(list)
        for job in jobs:
            inputs = (step.inputs[i] for i in (*job.tensors, *(i for i, _ in job.numbers)))
            by_types[tuple(value.dtype.name for value in inputs)].append(job)
        for types, alike in by_types.items():
            tensors, scalars, _, element = alike[0]
            levels = [Level.ELEMENT] * len(tensors) + [Level.CHANNEL] * len(scalars)
            results = formula([*map(ir.load, range(len(types)), types, levels)])
            level = Level.ELEMENT if element is None else Level.CHANNEL
            stores = [Store(i, value, level) for i, value in enumerate(results, len(types))]
            yield Program(stores), [_task(job, step) for job in alike]


def _task(job: Job, step: Step) -> Task:
    operands = [Operand(i, (step.inputs[i].dtype.itemsize,)) for i in job.tensors]
    operands += [Operand(i, (0,), at * step.inputs[i].dtype.itemsize) for i, at in job.numbers]
    for index in job.outputs:
        array, size = len(step.inputs) + index, step.outputs[index].dtype.itemsize
        whole = job.element is None
        operands.append(Operand(array, (size if whole else 0,), (job.element or 0) * size))
    return Task((step.inputs[job.tensors[0]].size,), (0,), (0,), operands)
