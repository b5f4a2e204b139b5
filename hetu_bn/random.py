"""The seed that executors take when they are given none."""

import secrets

from hetu_bn.ops.base.arguments import integer

__all__ = ["set_random_seed"]

_seed: int | None = None


def set_random_seed(seed: int) -> None:
    """Fixes initial values, batch order and dropout masks for the executors made from now on."""
    global _seed
    _seed = integer("seed", seed, 0)


def executor_seed(seed: int | None) -> int:
    """The given seed, else that of `set_random_seed`, else a new one."""
    if seed is not None:
        return integer("seed", seed, 0)
    return secrets.randbits(63) if _seed is None else _seed
