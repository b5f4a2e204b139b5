"""Names for devices. Making one touches no hardware."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from hetu_bn.core.errors import DeviceError

KINDS = {"cpu", "gpu"}  # `register_device` adds to these


@dataclass(frozen=True)
class Context:
    """A device's name, such as `gpu:0`: its kind, and its number among those of that kind."""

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
    """Names the CPU, for use as a `ctx` argument. Every `dev_id` means the same memory."""
    return Context("cpu", dev_id)


def gpu(dev_id: int = 0) -> Context:
    """Names the NVIDIA GPU with this number, for use as a `ctx` argument.

    The text "gpu:0" means the same as `gpu(0)`. If there is no such GPU, the executor or array
    that first uses it raises `DeviceError`.
    """
    return Context("gpu", dev_id)


HOST = cpu()


def is_gpu_ctx(ctx: Ctx) -> bool:
    """Whether `ctx` names an NVIDIA GPU. False for None."""
    return ctx is not None and as_context(ctx).kind == "gpu"


def as_context(ctx: object) -> Context:
    """A device, from itself or from text such as "gpu:0"."""
    if isinstance(ctx, Context):
        return ctx
    match = re.fullmatch(r"(\w+)(?::(\d+))?", ctx.lower()) if isinstance(ctx, str) else None
    if match and match[1] in KINDS:
        return Context(match[1], int(match[2] or 0))
    problem = f"ctx must be ht.cpu(), ht.gpu(0) or text such as 'gpu:0', got {ctx!r}"
    if match:
        problem += f"; the kinds of device are {', '.join(sorted(KINDS))}"
    raise DeviceError(problem)


def device_of(ctx: Context) -> Context:
    """Every CPU context is the same memory."""
    return HOST if ctx.kind == "cpu" else ctx


def get_current_context() -> Context | None:
    """The device of the innermost `with ht.context(...)` block, or None outside any."""
    return _current.get()


@contextmanager
def context(ctx: Ctx) -> Iterator[Context | None]:
    """Nodes and executors made inside default to this device.

    Example:
        >>> with ht.context("cpu:0"):
        ...     x = ht.placeholder_op("x")
        >>> x.ctx
        cpu:0
    """
    token = _current.set(None if ctx is None else as_context(ctx))
    try:
        yield _current.get()
    finally:
        _current.reset(token)
