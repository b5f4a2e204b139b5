"""Indexing, gathering, resizing and embedding on a GPU."""

from gpu_links.kernels import take
from hetu_bn.backends.cupy.common import BACKEND, GENERATOR
from hetu_bn.backends.shared.take import TakeRules

TakeRules(GENERATOR, lambda move, extents, arrays, _: take.bind(move, extents, arrays)).add_to(
    BACKEND
)
