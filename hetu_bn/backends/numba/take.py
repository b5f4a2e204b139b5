"""Indexing, gathering, resizing and embedding on the CPU."""

from cpu_links.jit import take
from hetu_bn.backends.numba.common import BACKEND, GENERATOR
from hetu_bn.backends.shared.take import TakeRules

TakeRules(
    GENERATOR, lambda move, extents, arrays, o: take.bind(move, extents, arrays, o.threads)
).add_to(BACKEND)
