"""Finds the repeated blocks of a network, so that a picture can collapse them like name scopes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Leaf, VariableOp

Scope = tuple[str, ...]
Piece = list[Op]

READABLE = 60  # the most boxes that one can take in at a glance
_LONGEST_PERIOD = 4  # in blocks


def activations(order: Sequence[Op]) -> list[Op]:
    """The forward nodes that compute something from a feed, as opposed to from weights alone."""
    fed: dict[Op, None] = {}
    for node in order:
        is_feed = isinstance(node, Leaf) and not isinstance(node, VariableOp)
        if node.origin.part == "forward" and (is_feed or any(n in fed for n in node.value_inputs)):
            fed[node] = None
    return [node for node in fed if not isinstance(node, Leaf) and not node.output_index]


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


def _name_blocks(chain: Sequence[Op]) -> Iterator[tuple[Op, Scope]]:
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
            yield from (
                (n, outer or (f"{pieces[run[0]][0].name}...",)) for i in run for n in pieces[i]
            )
        for block in blocks:
            number += 1
            yield from ((node, (*outer, f"block{number}")) for node in block)


class Scopes:
    """Each node's name scope, with the repeated blocks of a crowded scope as further levels."""

    def __init__(self, order: Sequence[Op]) -> None:
        """`order` lists the nodes as they were created."""
        sizes = Counter(node.origin.scope for node in order)
        chains = defaultdict(list)
        for node in activations(order):
            chains[node.origin.scope].append(node)
        self._blocks: dict[Op, Scope] = {}
        for scope, chain in chains.items():
            if sizes[scope] > READABLE:
                self._blocks.update(_name_blocks(chain))
        # Weights, and what is computed from them alone, go with their first reader.
        fed = {node for chain in chains.values() for node in chain}
        forward = [node for node in order if node.origin.part == "forward"]
        for node in reversed([node for node in forward if not node.output_index]):
            for source in node.inputs:
                is_feed = isinstance(source, Leaf) and not isinstance(source, VariableOp)
                if source not in fed and not is_feed and source.origin.scope == node.origin.scope:
                    self._blocks[source] = self._blocks.get(node, ())
        named = defaultdict(list)
        for node in forward:
            named[node.name].append(node)
            if node.output_index:  # a further output of a node, such as batch norm's statistics
                self._blocks[node] = self._blocks.get(node.inputs[0], ())
        # Names may repeat. Gradients are made from the last node to the first, which tells which.
        latest = order[-1].id if order else 0
        for node in order:
            if candidates := named.get(node.origin.source):
                source = next((n for n in candidates[::-1] if n.id <= latest), candidates[-1])
                self._blocks[node], latest = self._blocks.get(source, ()), source.id

    def __getitem__(self, node: Op) -> Scope:
        return (*node.origin.scope, *self._blocks.get(node, ()))
