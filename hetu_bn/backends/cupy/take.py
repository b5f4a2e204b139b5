"""Indexing, gathering, resizing and embedding on a GPU."""

from gpu_links.kernels import take
from hetu_bn.backends.cupy.common import BACKEND, GENERATOR
from hetu_bn.backends.shared.take import TakeRules

_RULES = TakeRules(GENERATOR, lambda move, extents, arrays, _: take.bind(move, extents, arrays))
_RULES.add_to(BACKEND)
