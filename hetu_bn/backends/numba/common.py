"""The back end, with the rules that every generator has."""

from cpu_links.calls import chain
from cpu_links.jit.launch import Launch
from hetu_bn.backends.generated import Generator

GENERATOR = Generator(lambda program, tasks, o: Launch(program, tasks, o.threads), chain)
BACKEND = GENERATOR.backend("numba", "cpu")
