"""Checkpoints, as `Executor.save` and `Executor.load` use them. See docs/checkpoints.md."""

from hetu_bn.checkpoint.file import FORMAT_VERSION, read
from hetu_bn.checkpoint.state import load as load
from hetu_bn.checkpoint.state import save as save

__all__ = ["FORMAT_VERSION", "read"]
