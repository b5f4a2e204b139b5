"""The built-in ops, one file per family. Importing it gives `Op` its operators and methods."""

from hetu_bn.ops import methods as methods
from hetu_bn.ops import operators as operators
