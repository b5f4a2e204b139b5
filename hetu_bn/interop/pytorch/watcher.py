"""Sees each call that a module makes to PyTorch, and notes what a trace alone would get wrong."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import active_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from hetu_bn.interop.pytorch.backward import OwnGradients
from hetu_bn.interop.pytorch.calls import tensors_in
from hetu_bn.interop.pytorch.notes import Notes, Unconvertible

# Every generator has this seed during a trace, so any other is one that `forward` has set.
SEED = 0x68657475
_Tensor = torch.Tensor
_POOL_ARGUMENTS = "input", "kernel_size"
_POOL_DEFAULTS = {"padding": 0, "dilation": 1, "divisor_override": None, "return_indices": False}
# For each kind of pooling: its number of axes, and its adaptive twin.
_POOLS = {
    getattr(functional, f"{kind}_pool{n}d"): (n, getattr(functional, f"adaptive_{kind}_pool{n}d"))
    for kind in ("avg", "max")
    for n in (1, 2, 3)
}


@dataclass
class Aids:
    """Workarounds that few modules need. A trace that needs one sets its flag and starts again."""

    free_len: bool = False  # `len(tensor)` gives a free size
    input_gradients: bool = False  # the inputs require gradients, so that autograd records all


class Watcher(TorchFunctionMode):
    """Active while the module runs under `torch.export`."""

    def __init__(self, notes: Notes, aids: Aids, checks_values: bool) -> None:
        super().__init__()
        self.notes, self.aids, self.own = notes, aids, OwnGradients(notes)
        self.checks_values = checks_values  # whether each run may check a test for NaN
        self.names: dict[int, str] = {}  # of the module's own tensors, by their ids
        self._tracks = True
        self._draws, self._truths = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        self._handlers: dict[Any, Callable[..., Any]] = {
            _Tensor.data.__get__: _Tensor.detach,
            _Tensor.data.__set__: self._set_data,
            _Tensor.requires_grad.__get__: self._requires_grad,
            _Tensor.requires_grad.__set__: self._set_requires_grad,
            _Tensor.requires_grad_: self._set_requires_grad,
            _Tensor.grad_fn.__get__: self.own.reveal_node,
            _Tensor.register_hook: self._register_hook,
            _Tensor.__len__: self._len,
            _Tensor.__bool__: self._bool,
            _Tensor.squeeze: _squeeze,
            _Tensor.squeeze_: _squeeze_in_place,
            torch.squeeze: _squeeze,
            torch.cdist: _cdist,
            torch._C._set_grad_enabled: _set_grad_enabled,
            **{pool: functools.partial(_pool, pool, whole) for pool, whole in _POOLS.items()},
            **dict.fromkeys(
                [_Tensor.backward, torch.autograd.backward, torch.autograd.grad], _differentiate
            ),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        # PyTorch's own handlers of ops, which C++ may call, run with their mode taken off.
        if get_proxy_mode() is None or active_fake_mode() is None:
            return func(*args, **kwargs)
        self.catch_up()
        # PyTorch turns forward-mode gradients off in a Function's `forward` and in inference mode.
        in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if in_function:
            self._ask("input_gradients")
        # The generator is dropped, since PyTorch would fix the sizes of a draw that has one.
        if (kwargs.pop("generator", None) or torch.default_generator).initial_seed() != SEED:
            raise Unconvertible(
                "it seeds a random generator, but a graph draws from the executor's seed"
            )
        self.own.before_call(tensors_in((args, kwargs)), in_function)
        result = self._handlers.get(func, func)(*args, **kwargs)
        self._foresee(getattr(func, "__name__", ""), args, result)
        self.own.after_call(tensors_in(result), in_function)
        return result

    def catch_up(self) -> None:
        """Notes what has happened since the last call."""
        self.own.find_functions()
        tracks = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        if tracks != self._tracks:
            self._tracks = tracks
            self.notes.add("grad_mode", tracks=tracks)

    def _ask(self, aid: str) -> None:
        if not getattr(self.aids, aid):
            setattr(self.aids, aid, True)
            raise Unconvertible(f"the trace must start again, with {aid}")

    def _len(self, x: Any) -> Any:
        if x.ndim and isinstance(x.shape[0], torch.SymInt):
            self._ask("free_len")
        return x.__len__()

    def _set_data(self, x: Any, values: Any) -> None:
        if x.shape != values.shape or x.dtype != values.dtype:
            raise Unconvertible("it gives a tensor `.data` of another shape or type")
        self.notes.add("data", [x, values], name=self.names.get(id(x)))

    def _requires_grad(self, x: Any) -> bool:
        """As in `if x.requires_grad: x.register_hook(...)`. Any input may be asked for one."""
        if not x.requires_grad and x.is_floating_point() and id(x) not in self.names:
            self._ask("input_gradients")
        return bool(x.requires_grad)

    def _set_requires_grad(self, x: Any, requires_grad: bool = True) -> Any:
        if x.requires_grad != requires_grad:
            x.requires_grad_(requires_grad)
            if id(x) in self.names:
                self.notes.add("requires_grad", [x], name=self.names[id(x)], flag=requires_grad)
        return x

    def _register_hook(self, x: Any, hook: Any) -> Any:
        if id(x) in self.names:
            raise Unconvertible(
                "`forward` adds a hook to a parameter; register it once, beforehand"
            )
        if not x.requires_grad:
            self._ask("input_gradients")
        return self.own.add_hook(x, hook)

    def _foresee(self, name: str, args: Any, result: Any) -> None:
        """Follows two tests of values, at which a trace would stop, that transformers make.

        `torch.rand([]) < 0` is a LayerDrop of 0, and is false. `isfinite(x).all()` and the like
        guard against overflow, and find none as a rule.
        """
        x = args[0] if args and torch.is_tensor(args[0]) else None
        if name == "rand":
            self._draws[result] = True
        elif name in ("isfinite", "isinf", "isnan"):
            self._truths[result] = name == "isfinite"
        elif name in ("all", "any") and x is not None and x in self._truths:
            self._truths[result] = self._truths[x]
        elif name in ("lt", "__lt__") and x is not None and x in self._draws:
            if isinstance(args[-1], int | float) and args[-1] <= 0:
                self._truths[result], self._draws[result] = False, True
        elif result is x and x is not None and name.endswith("_"):  # it is no longer that tensor
            self._draws.pop(x, None), self._truths.pop(x, None)

    def _bool(self, x: Any) -> bool:
        if x not in self._truths:
            return bool(x)
        if x not in self._draws:
            if not self.checks_values:
                raise Unconvertible("it branches on a test for NaN or infinity; use `torch.where`")
            self.notes.add("check", [x], truth=self._truths[x], place=self.notes.here())
        return bool(self._truths[x])


def _set_grad_enabled(flag: bool) -> None:
    """Out of sight of `torch.export`, which would cut the trace into pieces there."""
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(flag)


def _differentiate(*args: Any, **kwargs: Any) -> None:
    raise Unconvertible(
        "it runs a backward pass itself; use `ht.gradients` on its outputs, "
        "and `checkpoint` only with use_reentrant=False"
    )


def _cdist(x1: Any, x2: Any, p: float = 2.0, compute_mode: str = "") -> Any:
    """`torch.cdist` picks its method by the number of rows, and a trace would hold it to that."""
    mode = 2 if compute_mode == "donot_use_mm_for_euclid_dist" else None
    return torch.ops.aten._cdist_forward(x1, x2, p, mode)


def _pool(pool: Any, whole: tuple[int, Any], *args: Any, **kwargs: Any) -> Any:
    """A window must be fixed, but one that is as large as a free image is global pooling."""
    given = dict(zip(_POOL_ARGUMENTS, args, strict=False)) | kwargs
    (count, adaptive), x, window = whole, given["input"], given["kernel_size"]
    window = list(window) if isinstance(window, list | tuple) else [window]
    is_plain = len(args) <= 3 and all(
        given.get(name, default) == default for name, default in _POOL_DEFAULTS.items()
    )
    is_free = any(isinstance(size, torch.SymInt) for size in window)
    if is_plain and is_free and window * (count // len(window)) == list(x.shape[-count:]):
        return adaptive(x, 1)
    return pool(*args, **kwargs)


def _free_ones(x: Any, dim: Any) -> list[int]:
    """The free axes that `squeeze` drops. Testing each leaves a guard, which `squeeze` does not."""
    given = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = sorted(axis % x.ndim for axis in given if -x.ndim <= axis < x.ndim)
    return [axis for axis in axes if isinstance(x.shape[axis], torch.SymInt) and x.shape[axis] == 1]


def _dims(args: Any, kwargs: dict[str, Any]) -> Any:
    return args if args[1:] else next(iter((*args, *kwargs.values())), None)


def _squeeze(input: Any, *args: Any, **kwargs: Any) -> Any:
    dim = _dims(args, kwargs)
    for axis in _free_ones(input, dim):
        input = input.select(axis, 0).unsqueeze(axis)  # whose size is a plain 1
    return input.squeeze() if dim is None else input.squeeze(dim)


def _squeeze_in_place(x: Any, *args: Any, **kwargs: Any) -> Any:
    if _free_ones(x, _dims(args, kwargs)):
        raise Unconvertible("`squeeze_` drops a free axis of size 1; use `squeeze`")
    return x.squeeze_(*args, **kwargs)
