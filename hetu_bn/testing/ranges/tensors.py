"""Ranges for reductions, products, and the ops that move values."""

import itertools
import math
import operator
from typing import Any

import hetu_bn as ht
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.ops.math.sorting import ArgsortOp
from hetu_bn.ops.shape.scatter import scatter
from hetu_bn.ops.shape.take import with_size
from hetu_bn.testing.draws import Drawing, Fill, Signature, either
from hetu_bn.testing.ranges.common import (
    FLAG,
    Cases,
    anything,
    axes,
    axis,
    broadcasting,
    indices,
    rank,
    shape,
    side_by_side,
    whole,
    with_axes,
)
from hetu_bn.testing.ranges.elementwise import unnamed


def _nonempty(d: Drawing) -> Op:
    return d.tensor(shape(d, (2, 1, 3, 4, 5), least=1), d.element_type())


def _argsort(x: Op, axis: int, descending: bool) -> Op:
    return ArgsortOp(x, axis=axis % len(x.shape or ()), descending=descending)


def _permutation(d: Drawing) -> Any:
    return d.pick("perm", [None, *map(list, itertools.permutations(range(rank(d))))][:25])


def _new_shape(d: Drawing) -> Shape:
    return [(-1,), shape(d)[::-1], (1, *shape(d))][d.pick("new shape", [0, 1, 2])]


def _begin(d: Drawing) -> list[int]:
    return [min(d.pick(f"begin {i}", [1, 0, 3, 16]), size) for i, size in enumerate(shape(d))]


def _extent(d: Drawing) -> list[int]:
    rest = [size - start for size, start in zip(shape(d), _begin(d), strict=True)]
    return [min(d.pick(f"extent {i}", [2, -1, 1, 16], [0]), size) for i, size in enumerate(rest)]


def _pieces(d: Drawing) -> list[Op]:
    full = shape(d, (2, 1, 3, 4, 5))
    lengths = [full[axis(d)], d.size("second piece", 3), 1, *[2] * 30]
    shapes = [with_size(full, axis(d) % len(full), length) for length in lengths]
    return [
        d.tensor(each, d.element_type()) for each in shapes[: d.pick("pieces", [2, 1, 3], [33])]
    ]


def _paddings(d: Drawing) -> list[tuple[int, int]]:
    count = min(d.pick("padded axes", [2, 1, 3, 5]), rank(d))
    sides = [(1, 2), (0, 0), (0, 1), (2, 0), (1, 1), (4, 9)]
    return [d.pick(f"padding {i}", sides) for i in range(count)]


def _key(d: Drawing) -> tuple[Any, ...]:
    entries = {
        "::-2": slice(None, None, -2),
        ":": slice(None),
        "1:": slice(1, None),
        "::3": slice(None, None, 3),
        "-1": -1,
        "None": None,
    }
    return tuple(entries[d.pick(f"key {i}", list(entries))] for i in range(rank(d)))


def _array_key(d: Drawing) -> tuple[Any, ...]:
    along, size = axis(d) % rank(d), shape(d)[axis(d)]
    return (*[slice(None)] * along, indices(d, _lookups(d), whole(-size, size)))


def _lookups(d: Drawing) -> Shape:
    return (d.size("lookups", 9), 2)[: d.pick("index rank", [1, 2, 0])]


def _gathered(d: Drawing) -> Op:
    fewer = d.pick("fewer", FLAG)
    others = tuple(max(size - fewer, 1) for size in shape(d))
    wanted = with_size(others, axis(d) % rank(d), d.size("lookups", 9))
    return indices(d, wanted, whole(0, shape(d)[axis(d)]))


def _places(d: Drawing) -> Fill:
    """Which of several writes to one place stays is left open, so only sums have repeats."""
    size = math.prod(shape(d))
    if d.arguments["accumulate"]:
        return whole(0, size)
    if d.size("lookups", 9) > size:
        raise ht.ShapeError("there are more writes than places")
    return lambda rng, shape: rng.permutation(size)[: shape[0]]


def table(d: Drawing) -> Shape:
    """The shape of an embedding."""
    return d.size("rows", 33, least=1), d.size("features", 7)


def rows(d: Drawing) -> Op:
    """Positions in an embedding."""
    return indices(d, _lookups(d), whole(0, table(d)[0]))


def factor(side: str, batched: bool = False) -> Any:
    """The range of the factor "A" or "B" of a matrix product."""

    def make(d: Drawing) -> Op:
        (m, n), k = product(d), d.size("k", 7)
        matrix = (m, k) if side == "A" else (k, n)
        leading: Shape = ()
        if batched:
            full = (d.size("batch", 2), 3)[: d.pick("batch axes", [1, 2, 0])]
            leading = side_by_side(d, full)["AB".index(side)]
        step = -1 if d.pick(f"trans_{side}", FLAG) else 1
        return d.tensor((*leading, *matrix[::step]), d.element_type())

    return make


def product(d: Drawing) -> Shape:
    """The shape of a matrix product."""
    return d.size("m", 5), d.size("n", 3)


def _bias(d: Drawing) -> Op:
    return d.tensor(broadcasting(d, product(d)), d.element_type())


_TRANSPOSES = {"trans_A": FLAG, "trans_B": FLAG}
MATMUL = Signature(ht.matmul_op, node_A=factor("A"), node_B=factor("B"), **_TRANSPOSES)

CASES: Cases = {
    **{
        f"reduce_{name}": Signature(
            getattr(ht, f"reduce_{name}_op"), node=with_axes, axes=axes, keepdims=FLAG
        )
        for name in ("sum", "mean", "mul", "min")
    },
    "reduce_max": Signature(Op.max, self=_nonempty, axis=axes, keepdims=FLAG),
    "argmax": either(
        method=Signature(Op.argmax, self=_nonempty, axis=axis),
        function=Signature(ht.argmax_op, node=_nonempty, dim=axis),
    ),
    "cumsum": Signature(Op.cumsum, self=with_axes, axis=axis),
    "scatter": Signature(
        scatter,
        x=_nonempty,
        accumulate=FLAG,
        positions=lambda d: d.tensor((d.size("lookups", 9),), "int64", _places(d)),
        values=lambda d: d.tensor(d.arguments["positions"].shape, d.element_type()),
    ),
    "argsort": Signature(_argsort, x=with_axes, axis=axis, descending=FLAG),
    "broadcast": Signature(
        ht.broadcastto_op,
        node_A=lambda d: d.tensor(broadcasting(d, shape(d)[1:]), d.element_type()),
        node_B=lambda d: d.tensor(shape(d), fill=whole(0, 1)),
    ),
    "reshape": Signature(ht.array_reshape_op, node=anything, output_shape=_new_shape),
    "transpose": Signature(ht.transpose_op, node_A=anything, perm=_permutation),
    "slice": Signature(ht.slice_op, node=with_axes, begin=_begin, size=_extent),
    "concatenate": Signature(ht.concatenate_op, node_list=_pieces, axis=axis),
    "pad": Signature(
        ht.pad_op,
        node_A=with_axes,
        paddings=_paddings,
        mode=["CONSTANT", "REFLECT", "EDGE"],
        constant_values=[0, 4, -1],
    ),
    "index": unnamed(operator.getitem, with_axes, _key),
    "index_by_node": unnamed(operator.getitem, _nonempty, _array_key),
    "embedding": Signature(
        ht.embedding_lookup_op, embedding=lambda d: d.tensor(table(d), d.element_type()), index=rows
    ),
    "gather": Signature(ht.gather_op, node=_nonempty, dim=axis, index=_gathered),
    "one_hot": Signature(
        ht.one_hot_op,
        num_classes=lambda d: d.size("classes", 4, least=1),
        node=lambda d: indices(d, _lookups(d), whole(0, d.arguments["num_classes"])),
    ),
    "matmul": MATMUL,
    "linear": Signature(
        ht.linear_op, node_A=factor("A"), node_B=factor("B"), bias=_bias, **_TRANSPOSES
    ),
    "batch_matmul": Signature(
        ht.batch_matmul_op, node_A=factor("A", True), node_B=factor("B", True), **_TRANSPOSES
    ),
}
