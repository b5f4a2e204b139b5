"""Names for devices. Making one touches no hardware."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from hetu_bn.errors import DeviceError


@dataclass(frozen=True)
class Context:
    kind: str
    device_id: int = 0

    def __post_init__(self) -> None:
        if not hasattr(self.device_id, "__index__") or self.device_id < 0:
            raise DeviceError(f"dev_id must be an integer, 0 or more, got {self.device_id!r}")

    def __repr__(self) -> str:
        return f"{self.kind}:{self.device_id}"


Ctx = Context | str | None
_current: ContextVar[Context | None] = ContextVar("device", default=None)


def cpu(dev_id: int = 0) -> Context:
    return Context("cpu", dev_id)


def gpu(dev_id: int = 0) -> Context:
    return Context("gpu", dev_id)


HOST = cpu()


def is_gpu_ctx(ctx: Ctx) -> bool:
    return ctx is not None and as_context(ctx).kind == "gpu"


def as_context(ctx: object) -> Context:
    if isinstance(ctx, Context):
        return ctx
    if isinstance(ctx, str) and (match := re.fullmatch(r"(cpu|gpu)(?::(\d+))?", ctx.lower())):
        return Context(match[1], int(match[2] or 0))
    raise DeviceError(f"ctx must be ht.cpu(), ht.gpu(0) or text such as 'gpu:0', got {ctx!r}")


def device_of(ctx: Context) -> Context:
    """Every CPU context is the same memory."""
    return HOST if ctx.kind == "cpu" else ctx


def get_current_context() -> Context | None:
    return _current.get()


@contextmanager
def context(ctx: Ctx) -> Iterator[Context | None]:
    """Nodes and executors made inside default to this device."""
    token = _current.set(None if ctx is None else as_context(ctx))
    try:
        yield _current.get()
    finally:
        _current.reset(token)
