"""Unary and binary maps, and copies between formats."""

from cpu_links.onednn.library import Algorithm, Arg, Handle, Prop, engine
from cpu_links.onednn.memory import Desc
from cpu_links.onednn.primitive import Primitive, attributes, describe


def unary(algorithm: Algorithm, desc: Desc, alpha: float = 0.0, beta: float = 0.0) -> Primitive:
    """Binds source, result."""
    descriptor = describe(
        "eltwise_forward", Prop.FORWARD_TRAINING, algorithm, desc, desc, alpha, beta
    )
    return Primitive(descriptor, [Arg.SRC, Arg.DST])


def unary_backward(algorithm: Algorithm, desc: Desc, alpha: float = 0.0) -> Primitive:
    """Binds the forward source, the result's gradient, the source's gradient."""
    hint = unary(algorithm, desc, alpha).descriptor
    descriptor = describe("eltwise_backward", algorithm, desc, desc, desc, alpha, 0.0, hint)
    return Primitive(descriptor, [Arg.SRC, Arg.DIFF_DST, Arg.DIFF_SRC])


def binary(algorithm: Algorithm, left: Desc, right: Desc) -> Primitive:
    """Binds left, right (which may broadcast), and a result in the left's format."""
    return Primitive(
        describe("binary", algorithm, left, right, left), [Arg.SRC, Arg.SRC_1, Arg.DST]
    )


def reorder(source: Desc, result: Desc) -> Primitive:
    """Binds source, result."""
    args = source, engine(), result, engine(), attributes()
    descriptor = Handle("primitive_desc", "reorder_primitive_desc_create", *args)
    return Primitive(descriptor, [Arg.SRC, Arg.DST])
