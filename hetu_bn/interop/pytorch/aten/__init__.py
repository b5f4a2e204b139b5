"""The table from PyTorch's ATen ops to ours.

A rule gets the op's arguments in the order of its schema, less those about devices, layouts and
types. Tensors are nodes, and an elementwise op's already have the type that it computes in. The
importer casts the result. An op that is missing here is decomposed, if PyTorch knows how.
"""

from hetu_bn.interop.pytorch.aten import (
    elementwise,
    layers,
    losses,
    pooling,
    random,
    reductions,
    shapes,
)
from hetu_bn.interop.pytorch.aten.rules import Rule, WithResults

ELEMENTWISE = {name for names in elementwise.RULES for name in names.split()}
# By an op's name, or by that and one of its overloads. An in-place op has its twin's rule.
RULES: dict[str, Rule | WithResults] = {
    name: rule
    for part in (elementwise, layers, losses, pooling, random, reductions, shapes)
    for names, rule in part.RULES.items()
    for name in names.split()
}
