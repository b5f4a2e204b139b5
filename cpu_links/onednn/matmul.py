"""Matrix products, batched or not. A transposed operand is just another descriptor."""

from cpu_links.onednn.library import Arg
from cpu_links.onednn.memory import Desc
from cpu_links.onednn.primitive import Primitive, attributes, describe


def matmul(
    left: Desc, right: Desc, bias: Desc | None, result: Desc, accumulate: bool = False
) -> Primitive:
    """Binds left, right, bias if there is one, result."""
    args = [Arg.SRC, Arg.WEIGHTS, *([] if bias is None else [Arg.BIAS]), Arg.DST]
    return Primitive(
        describe("matmul", left, right, bias, result, attrs=attributes(accumulate)), args
    )
