"""The files that `Executor.save` writes and `Executor.load` reads. See docs/checkpoints.md."""

from hetu_bn.checkpoint.file import FORMAT_VERSION, read

__all__ = ["FORMAT_VERSION", "read"]
