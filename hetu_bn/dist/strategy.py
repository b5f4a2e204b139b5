"""How a user asks for data-parallel training."""

from hetu_bn.core.errors import UnsupportedError
from hetu_bn.ops.base.arguments import bad_argument


def _require_all_reduce(argument: str, value: object) -> None:
    if not isinstance(value, str) or value.lower() not in ("allreduce", "ps", "hybrid", "parallax"):
        raise bad_argument(argument, '"AllReduce"', value)
    if value.lower() != "allreduce":
        raise UnsupportedError(
            f"{argument}={value!r} needs Hetu's parameter server, which hetu_bn does not have; "
            'use "AllReduce"'
        )


class DataParallel:
    """Data-parallel training: each rank holds the whole model, and trains on a share of the data.

    `Executor(..., dist_strategy=DataParallel())` is the same as `comm_mode="AllReduce"`.

    Args:
        aggregate: None or "allreduce". Hetu's parameter servers raise `UnsupportedError`.
    """

    def __init__(self, aggregate: str | None = None) -> None:
        _require_all_reduce("aggregate", "allreduce" if aggregate is None else aggregate)
        self.aggregate = "allreduce"


def asks_for_ranks(comm_mode: object, dist_strategy: object) -> bool:
    """Whether these arguments of `Executor` ask for data-parallel training. Raises on bad ones."""
    if comm_mode is not None:
        _require_all_reduce("comm_mode", comm_mode)
    if dist_strategy is not None and not isinstance(dist_strategy, DataParallel):
        expected = "ht.dist.DataParallel (hetu_bn has no model or pipeline parallelism)"
        raise bad_argument("dist_strategy", expected, dist_strategy, wrong_type=True)
    return comm_mode is not None or dist_strategy is not None
