"""The back end, with the rules that every generator has."""

from collections.abc import Mapping, Sequence
from typing import Any

from cpu_links.jit.launch import Launch
from cpu_links.jit.table import Table
from hetu_bn.backends.shared.generated import Generator
from hetu_bn.backends.steps import Layout, Offer, Options, Order, Step
from hetu_bn.core.devices import Call
from hetu_bn.graph.node import Op

GENERATOR = Generator(lambda p, tasks, o: Launch(p, tasks, o.threads), Table.calling)
BACKEND = GENERATOR.backend("numba", "cpu")


def fused(op: Op, step: Step, options: Options) -> Offer:
    """The rules for convolutions and products take their epilogues too."""
    rule = BACKEND.rule_for(Step(op, [], [], step.device, [])) or GENERATOR.described
    return rule(op, step, options)


BACKEND.fused = fused


def offer(
    kernel: Any, layouts: Mapping[int, Layout], order: Order, donors: Sequence[int] = ()
) -> Offer:
    """For a convolution or a product, whose epilogue may write over the inputs in `donors`."""

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        call: Call = kernel.bind([*inputs, *outputs], scratch)
        return call

    # Never the first two, which later tiles still read.
    overwrites = {0: [index for index in donors if index > 1 and kernel.writes_once]}
    return Offer(bind, kernel.implementation, layouts, {0: order}, kernel.scratch_bytes, overwrites)
