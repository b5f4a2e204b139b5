"""Data-parallel training over MPI. See docs/distributed.md."""

from hetu_bn.core.errors import UnsupportedNameError as _UnsupportedNameError
from hetu_bn.dist.mpi import world as _world
from hetu_bn.dist.strategy import DataParallel
from hetu_bn.ops.state.collective import all_reduce_op

__all__ = ["DataParallel", "all_reduce_op", "local_rank", "nrank", "rank"]


def rank() -> int:
    """This process's number in the job, from 0. The first call waits for all ranks to join."""
    return _world().rank


def local_rank() -> int:
    """This process's number among the ranks on its machine, from 0."""
    return _world().local_rank


def nrank() -> int:
    """The number of ranks in the job."""
    return _world().size


def __getattr__(name: str) -> object:
    splits_a_model = name.startswith(("ModelParallel", "OneWeirdTrick", "Megatron"))
    if splits_a_model or name.endswith("Searching"):
        raise _UnsupportedNameError(
            f"hetu_bn.dist.{name}: hetu_bn has no model parallelism, pipelines or strategy "
            "search; use DataParallel"
        )
    raise AttributeError(f"module 'hetu_bn.dist' has no attribute {name!r}")
