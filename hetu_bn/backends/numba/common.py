"""The back end, with the rules that every generator has."""

import functools

from cpu_links.calls import chain
from cpu_links.jit.launch import Launch
from hetu_bn.backends.shared.argmax import argmax
from hetu_bn.backends.shared.generated import Generator
from hetu_bn.ops.math.reduction import ArgmaxOp

GENERATOR = Generator(lambda program, tasks, o: Launch(program, tasks, o.threads), chain)
BACKEND = GENERATOR.backend("numba", "cpu")
BACKEND.rule(ArgmaxOp)(functools.partial(argmax, GENERATOR))
