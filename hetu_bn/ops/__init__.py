"""The built-in ops, one file per family: shape rule, gradient, NumPy reference, `*_op` function."""

from hetu_bn.ops import methods as methods
from hetu_bn.ops import operators as operators
