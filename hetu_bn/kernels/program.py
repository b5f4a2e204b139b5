"""A kernel's stores, put in stages.

Stage d first computes the per-channel values that need d reductions. It then makes one pass over
the elements, for the stores and reductions that can be done by then.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr, Level


class Store(NamedTuple):
    operand: int
    value: Expr
    level: Level = Level.ELEMENT


@dataclass(eq=False)
class Stage:
    channel_stores: list[Store] = field(default_factory=list)
    # The per-channel values computed here that this pass, or anything later, uses.
    saved: list[Expr] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    reductions: list[Expr] = field(default_factory=list)
    # What the pass starts from: loads and values that earlier passes stored, with their operands,
    # and values that are the same for all of a channel.
    loads: dict[Expr, int] = field(default_factory=dict)
    coefficients: list[Expr] = field(default_factory=list)

    @property
    def pass_roots(self) -> list[Expr]:
        return [*(store.value for store in self.stores), *(r.args[0] for r in self.reductions)]

    @property
    def channel_roots(self) -> list[Expr]:
        return [*(store.value for store in self.channel_stores), *self.saved]


class Program:
    """Operands are numbered, and each is either loaded or stored."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.nodes = ir.walk(store.value for store in stores)
        self.stages = [Stage() for _ in range(1 + max(node.depth for node in self.nodes))]
        self.parameters = [node for node in self.nodes if node.op == "parameter"]
        self.reductions = [node for node in self.nodes if node.op == "reduce"]
        self.types = {node.data: node.dtype for node in self.nodes if node.op == "load"}
        for store in stores:
            self.types[store.operand], stage = store.value.dtype, self.stages[store.value.depth]
            (stage.stores if store.level == Level.ELEMENT else stage.channel_stores).append(store)
        self.operand_count = max(self.types) + 1
        for reduction in self.reductions:
            self.stages[reduction.depth - 1].reductions.append(reduction)
        self._keep_costly_values()
        self._put_off_cheap_stores(stores)
        self._find_pass_inputs()
        self._find_saved_values()
        self.saved = [value for stage in self.stages for value in stage.saved]

        numbers = {node: index for index, node in enumerate(self.nodes)}
        # Equal for programs that differ at most in their parameters' values.
        self.key = repr(
            [
                (n.op, n.dtype, n.level.value, n.op == "parameter" or n.data)
                + tuple(numbers[arg] for arg in n.args)
                for n in self.nodes
            ]
            + [(store.operand, numbers[store.value], store.level.value) for store in stores]
        )

    @property
    def element_operands(self) -> list[int]:
        """Those that some pass reads or writes."""
        stored = (store.operand for stage in self.stages for store in stage.stores)
        return sorted({*stored, *(i for stage in self.stages for i in stage.loads.values())})

    def may_share(self, stored: int, loaded: int) -> bool:
        """Whether two operands that lie alike may be one array. In a pass, loads come first."""
        stages = list(enumerate(self.stages))
        writes = [d for d, stage in stages if any(s.operand == stored for s in stage.stores)]
        reads = [d for d, stage in stages if loaded in stage.loads.values()]
        if any(n.op == "load" and (n.data, n.level) == (loaded, Level.CHANNEL) for n in self.nodes):
            reads.append(1)  # a GPU reads a channel's first element again after the first pass
        return bool(writes) and writes[0] >= max(reads, default=0)

    def _keep_costly_values(self) -> None:
        """What the last pass would have to compute again waits in one of that pass's outputs."""
        *earlier, last = self.stages
        stored = {store.value for stage in earlier for store in stage.stores}

        def at_hand(node: Expr) -> bool:
            return node.level < Level.ELEMENT or node in stored

        free = list(last.stores)
        for stage in reversed(earlier):
            computed = set(ir.walk(stage.pass_roots, at_hand))
            for node in reversed(ir.walk(last.pass_roots, at_hand)):
                room = next((s for s in free if s.value.dtype == node.dtype), None)
                if room is None or node not in computed:
                    continue
                work = (n for n in ir.walk([node], at_hand) if not at_hand(n))
                if any(n.op in ir.TRANSCENDENTAL for n in work):
                    free.remove(room)
                    stage.stores.append(Store(room.operand, node))
                    stored.add(node)
                    break

    def _put_off_cheap_stores(self, stores: Sequence[Store]) -> None:
        """What follows from the last pass's loads is stored there, and so may write over one."""
        *earlier, last = self.stages
        for stage in earlier:
            for store in [each for each in stage.stores if each in stores]:
                others = {s.value for each in earlier for s in each.stores if s is not store}

                def work(roots: Sequence[Expr], others: set[Expr] = others) -> list[Expr]:
                    found = ir.walk(roots, lambda n: n.level < Level.ELEMENT or n in others)
                    return [node for node in found if node.level == Level.ELEMENT]

                own, anyway = work([store.value]), work(last.pass_roots)
                # With several loads, the last pass reads less by loading the stored value instead.
                loads = [node for node in own if node.op == "load" or node in others]
                is_cheap = not any(node.op in ir.TRANSCENDENTAL for node in own)
                if is_cheap and len(loads) == 1 and loads[0] in anyway:
                    stage.stores.remove(store)
                    last.stores.append(store)

    def _find_pass_inputs(self) -> None:
        stored: dict[Expr, int] = {}
        for stage in self.stages:
            for node in ir.walk(stage.pass_roots, lambda n: n.level < Level.ELEMENT or n in stored):
                if node.level < Level.ELEMENT:
                    if node.op != "constant":
                        stage.coefficients.append(node)
                elif node in stored or node.op == "load":
                    stage.loads[node] = stored.get(node, node.data)
            elements = (store for store in stage.stores if store.value.level == Level.ELEMENT)
            stored.update((store.value, store.operand) for store in elements)

    def _find_saved_values(self) -> None:
        wanted = {value: None for stage in self.stages for value in stage.coefficients}
        for depth, stage in reversed(list(enumerate(self.stages))):
            stage.saved = [v for v in wanted if v.level == Level.CHANNEL and v.depth == depth]

            def is_given(node: Expr, depth: int = depth) -> bool:
                return node.depth < depth or node.op == "reduce"

            inputs = ir.walk(stage.channel_roots, is_given)
            wanted.update((node, None) for node in inputs if node.depth < depth)
