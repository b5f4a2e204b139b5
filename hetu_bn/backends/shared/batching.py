"""Generated maps that run the same code on different arrays, as one kernel."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from hetu_bn.backends.shared.generated import Generator, Work
from hetu_bn.backends.steps import Offer, Options, Step
from hetu_bn.kernels.loops import Task
from hetu_bn.kernels.program import Program


@dataclasses.dataclass(kw_only=True)
class MapKernel(Offer):
    """A kernel without reductions, which may share a launch with others that have its `key`."""

    generator: Generator
    program: Program
    tasks: Sequence[Task]

    @property
    def key(self) -> Hashable:
        """Equal for kernels with the same code and the same constants."""
        return self.program.key, repr([number.data for number in self.program.parameters])


class BatchingGenerator(Generator):
    """For a device on which a launch costs more than a small map does."""

    def kernel(self, step: Step, work: Work, options: Options, **details: Any) -> Offer:
        """A `MapKernel` wherever the work allows it."""
        kernel, (program, tasks) = super().kernel(step, work, options, **details), work[0]
        if len(work) > 1 or program.reductions or kernel.atomic:
            return kernel
        return MapKernel(**vars(kernel), generator=self, program=program, tasks=tasks)


def batched(steps: Sequence[Step], options: Options) -> Step:
    """One step for independent steps whose kernels are `MapKernel`s with the same key."""
    whole = dataclasses.replace(
        steps[0],
        inputs=[x for step in steps for x in step.inputs],
        outputs=[y for step in steps for y in step.outputs],
        needed=[flag for step in steps for flag in step.needed],
        nodes=[node for step in steps for node in step.nodes],
        parts=[],
    )
    inputs, outputs, tasks = 0, len(whole.inputs), []
    for step in steps:
        assert isinstance(step.kernel, MapKernel)
        kernel = step.kernel
        places = [*range(inputs, inputs + len(step.inputs))]
        places += range(outputs, outputs + len(step.outputs))
        inputs, outputs = inputs + len(step.inputs), outputs + len(step.outputs)
        for task in kernel.tasks:
            operands = [each._replace(array=places[each.array]) for each in task.operands]
            tasks.append(dataclasses.replace(task, operands=operands))
    name = f"{kernel.implementation}, {len(steps)} at once"
    whole.kernel = kernel.generator.kernel(
        whole, [(kernel.program, tasks)], options, implementation=name
    )
    return whole
