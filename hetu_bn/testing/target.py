"""The back end or device that the case table is run on."""

from collections.abc import Sequence
from dataclasses import dataclass

from hetu_bn.graph.node import Op
from hetu_bn.ir import Step
from hetu_bn.ops.planned import ReorderOp, TransferOp
from hetu_bn.placement import Context
from hetu_bn.planner.plan import Plan
from hetu_bn.runtime.executor import Executor


@dataclass
class Target:
    """Makes the executors of one case, and remembers whether the back end ran in any of them."""

    backend: str | None  # None for the device's default back ends
    device: Context
    ran: bool = False

    @property
    def backends(self) -> list[str] | None:
        """What `Executor` takes as `backends`."""
        return None if self.backend is None else [self.backend]

    def executor(self, nodes: Sequence[Op]) -> Executor:
        """A seeded executor on the back end and device."""
        return Executor(nodes, ctx=self.device, seed=0, backends=self.backends)

    def covers(self, step: Step) -> bool:
        """Whether the step is one that is being tested."""
        chosen = step.backend == self.backend if self.backend else step.backend != "numpy"
        return chosen and step.device == self.device

    def note(self, plan: Plan) -> bool:
        """Records a plan, and says whether it has a step that is being tested."""
        steps = [step for step in (*plan.prepare, *plan.steps) if self.covers(step)]
        # A copy to or from the device is no sign that it has a kernel for the case.
        self.ran |= any(not isinstance(step.op, ReorderOp | TransferOp) for step in steps)
        return bool(steps)
