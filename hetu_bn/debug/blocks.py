"""Finds the repeated blocks of a network, so that a picture can collapse them like name scopes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from hetu_bn.debug.graphs import activations, is_feed
from hetu_bn.graph.names import Names
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ops.base.writes import KeepUpdatesOp, LatestOp, WriteInModeOp

Scope = tuple[str, ...]
Piece = list[Op]

READABLE = 60  # the most boxes that one can take in at a glance
_LONGEST_PERIOD = 4  # in blocks


def _cut(chain: Sequence[Op]) -> list[Piece]:
    """Splits after each node through which all data flows. A residual branch stays in one piece."""
    last_read = {source: i for i, node in enumerate(chain) for source in node.value_inputs}
    pieces: list[Piece] = [[]]
    reach = 0
    for i, node in enumerate(chain):
        pieces[-1].append(node)
        if reach <= i:
            pieces.append([])
        # A mask that all blocks read, or a U-Net's skip, does not make one block of them all.
        if last_read.get(node, i) - i <= len(chain) // 3:
            reach = max(reach, last_read.get(node, i))
    return [piece for piece in pieces if piece]


def _kind(piece: Piece) -> tuple[str, ...]:
    return tuple(node.op_type for node in piece)


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Joins a single node to the piece before it, where that kind of piece always has it next."""
    while True:
        kinds = list(map(_kind, pieces))
        counts = Counter(kinds)
        habits = (
            (a, b)
            for (a, b), count in Counter(pairwise(kinds)).items()
            # One exception is allowed, as the last layer of a network often is.
            if len(b) == 1 and b[0] != a[0] and count >= max(counts[a] - 1, min(counts[a], 2))
            if count > 1 or len(a) > 2
        )
        if (habit := next(habits, None)) is None:
            return pieces
        merged = [pieces[0]]
        for pair, piece in zip(pairwise(kinds), pieces[1:], strict=True):
            merged.append(merged.pop() + piece if pair == habit else piece)
        pieces = merged


def _runs(kinds: Sequence[object]) -> Iterator[range]:
    """Splits the positions into stretches that repeat a pattern, and single ones between them."""
    start = 0
    while start < len(kinds):
        longest = 1
        for period in range(1, _LONGEST_PERIOD + 1):
            end = start + period
            while end < len(kinds) and kinds[end] == kinds[end - period]:
                end += 1
            if (repeats := (end - start) // period) > 1:
                longest = max(longest, repeats * period)
        yield range(start, start + longest)
        start += longest


def _name_blocks(chain: Sequence[Op], names: Names) -> Iterator[tuple[Op, Scope]]:
    pieces = _joined(_cut(chain))
    kinds = list(map(_kind, pieces))
    counts = Counter(kinds)
    number = 0
    for run in _runs(kinds):
        # A block that stands alone counts too, unless it is much of the network.
        blocks = [
            pieces[i]
            for i in run
            if len(kinds[i]) > 1 and (counts[kinds[i]] > 1 or 3 < len(kinds[i]) <= len(chain) // 4)
        ]
        outer = (f"blocks{number + 1}-{number + len(blocks)}",) if len(blocks) > 1 else ()
        if outer or len(run) > READABLE // 4:  # a long run may hold no block, only single nodes
            scope = outer or (f"{names[pieces[run[0]][0]]}...",)
            yield from ((node, scope) for i in run for node in pieces[i])
        for block in blocks:
            number += 1
            yield from ((node, (*outer, f"block{number}")) for node in block)


class Scopes:
    """Each node's name scope, with the repeated blocks of a crowded scope as further levels."""

    def __init__(self, order: Sequence[Op], names: Names) -> None:
        """`order` lists the nodes as they were created."""
        sizes = Counter(node.origin.scope for node in order if not isinstance(node, VariableOp))
        chains = defaultdict(list)
        for node in (fed := dict.fromkeys(activations(order))):
            chains[node.origin.scope].append(node)
        self._blocks: dict[int, Scope] = {}  # by id, which the planner's variants of a node keep
        for scope, chain in chains.items():
            if sizes[scope] > READABLE:
                self._blocks.update((node.id, block) for node, block in _name_blocks(chain, names))
        # Weights, and what is computed from them alone, go with their first reader.
        self._hosts: dict[Op, Op] = {}
        for node in reversed(order):
            if node.origin.part == "forward" and not node.output_index:
                self._adopt_inputs(node, fed)
        for node in order:  # a module's update of its buffers goes with the values that it takes
            if isinstance(node, WriteInModeOp | KeepUpdatesOp):
                self._hosts[node] = self.host(node.inputs[-1])

    def _adopt_inputs(self, node: Op, fed: Collection[Op]) -> None:
        host, scope = self.host(node), node.origin.scope
        for source in node.value_inputs:
            if source in fed or is_feed(source) or source.output_index:
                continue
            # Without feeds, whole networks are computed from variables, and stay as they are.
            is_near = host in fed and source.origin.scope in (scope, ())
            belongs = is_near or isinstance(source, LatestOp)
            if isinstance(source, VariableOp) or belongs:
                self._hosts[source] = host

    def host(self, node: Op) -> Op:
        """The node that this one is drawn with: for a weight, the first that applies it."""
        return self._hosts.get(node, node)

    def __getitem__(self, node: Op) -> Scope:
        # A gradient, an update or a further output goes with the node that it comes from.
        host = self.host(node if node.origin.source is None else node.origin.source)
        return (*host.origin.scope, *self._blocks.get(host.id, ()))
