"""Runs `torch.export` on a module in one mode, and leaves the module as it was."""

import builtins
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import _config as symbolic_shapes
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree as pytree

from hetu_bn.core.errors import UnsupportedError
from hetu_bn.interop.pytorch.calls import tensors_in
from hetu_bn.interop.pytorch.free_axes import Axes
from hetu_bn.interop.pytorch.free_sizes import FreeSizes
from hetu_bn.interop.pytorch.model import state_of
from hetu_bn.interop.pytorch.notes import Notes, Unconvertible
from hetu_bn.interop.pytorch.snapshot import RANDOM, Snapshot
from hetu_bn.interop.pytorch.watcher import SEED, Aids, Watcher

ROOT = "module"  # what the paths in a program start with


@dataclasses.dataclass
class ExportedModule:
    """What `torch.export` makes of a module in one mode, with all that it leaves out."""

    training: bool
    axes: Axes
    notes: Notes
    exported: Any = None
    sizes: FreeSizes = dataclasses.field(init=False)
    # The parameters that require a gradient once the call is over.
    trained: set[str] = dataclasses.field(default_factory=set)
    kept: str = ""  # what in Python may make a second call differ from the first

    def refusal(self, problem: str) -> UnsupportedError:
        """The error for a problem with this trace."""
        mode = "training" if self.training else "inference"
        return UnsupportedError(f"the module cannot be traced in {mode} mode: {problem}")


def export(
    module: Any, inputs: tuple[Any, ...], axes: Axes, training: bool, frozen: bool, aids: Aids
) -> ExportedModule:
    """Traces the module with these axes free. With `frozen`, its batch norms are in `eval()`."""
    free = torch.export.ShapesCollection()
    for example, own in zip(tensors_in(inputs), axes, strict=True):
        free[example] = dict.fromkeys(own, torch.export.Dim.AUTO)
    while True:
        had, program = dataclasses.replace(aids), ExportedModule(training, axes, Notes(module))
        try:
            with _in_mode(module, training, frozen), _traceable(aids):
                root = _root(module, program, aids)
                program.exported = torch.export.export(
                    root, inputs, dynamic_shapes=free, strict=False
                )
        except Exception as error:
            if aids == had:
                raise program.refusal(program.notes.explain(error)) from error
        if aids == had:  # or the watcher has asked for one more
            return program


def is_final(error: UnsupportedError) -> bool:
    """Whether `export` would fail like this with any sizes."""
    return isinstance(error.__cause__, Unconvertible | GuardOnDataDependentSymNode)


def _root(module: Any, program: ExportedModule, aids: Aids) -> Any:
    """A module that calls this one under a watcher, and then the code that it has for gradients."""
    # While it is traced, the module has stand-ins for its tensors, which lack the hooks.
    hooks = {name: x._backward_hooks for name, x in _unique_state(module).items()}
    for name, x in module.named_parameters():
        if x._post_accumulate_grad_hooks:
            raise Unconvertible(f"{name!r} has a hook that runs after its gradient is accumulated")

    def forward(*inputs: Any) -> Sequence[Any]:
        program.sizes = FreeSizes(tensors_in(inputs), program.axes)
        watcher = Watcher(program.notes, aids, checks_values=program.training)
        return _watch(module, inputs, hooks, watcher, program)

    # The inputs are named after the arguments.
    vars(forward)["__signature__"] = inspect.signature(module.forward)
    root = torch.nn.Module()
    root.add_module(ROOT, module)
    root.forward = forward
    return root


def _unique_state(module: Any) -> dict[str, Any]:
    """Each tensor of the `state_dict`, under the first of its names."""
    first = {id(x): name for name, x in reversed(state_of(module).items())}
    return {name: x for name, x in state_of(module).items() if first[id(x)] == name}


def _watch(
    module: Any, inputs: Any, hooks: dict[str, Any], watcher: Watcher, program: ExportedModule
) -> Sequence[Any]:
    state, before = _unique_state(module), Snapshot(module)
    watcher.names = {id(x): name for name, x in state.items()}
    try:
        outputs = _forward(module, inputs, state, watcher)
        program.trained = {n for n, x in module.named_parameters() if x.requires_grad}
        program.kept = before.changed() or ("a clock or a new generator" if before.may_vary else "")
        if program.kept or watcher.own.pieces or any(hooks.values()):
            after = Snapshot(module)
            _backward(state, hooks, watcher, after)
            if program.kept:
                # A cache is harmless, and a counter is not. A second call tells which it is.
                _forward(module, inputs, state, watcher)
                _require_settled(after.moved())
                # The first call again, to compare with: PyTorch knows more of the sizes by now.
                before.restore()
                _forward(module, inputs, state, watcher)
    finally:
        before.restore()
    return outputs


def _forward(module: Any, inputs: Any, state: dict[str, Any], watcher: Watcher) -> Sequence[Any]:
    def own(x: Any) -> Any:
        """A copy, which the module may write to."""
        if watcher.aids.input_gradients and x.is_floating_point():
            x.requires_grad_()
        return x.clone()

    flags = [x.requires_grad for x in state.values()]
    watcher.notes.add("start", [*state.values()], names=list(state), flags=flags)
    with watcher:
        result = module(*pytree.tree_map_only(torch.Tensor, own, inputs))
    watcher.catch_up()
    outputs = list(_outputs(result))
    tensors = [*(x for _, x in outputs), *_final_state(module, state)]
    watcher.notes.add("finish", tensors, names=[name for name, _ in outputs])
    return tuple(x for _, x in outputs)


def _outputs(result: Any, path: Sequence[str] = ()) -> Iterator[tuple[str, Any]]:
    """The tensors, each named by the keys and fields that lead to it, if there are any."""
    if isinstance(result, torch.Tensor):
        yield "_".join(path), result
    elif not pytree.tree_is_leaf(result):
        for (key,), part in pytree.tree_flatten_with_path(result, lambda x: x is not result)[0]:
            is_index = isinstance(key, pytree.SequenceKey)
            name = str(key.idx if is_index else getattr(key, "name", None) or key.key)
            yield from _outputs(part, path if is_index and not path else [*path, name])
    elif dataclasses.is_dataclass(result) or isinstance(result, dict):
        yield from _outputs(dict(result if isinstance(result, dict) else vars(result)), path)
    elif tensors_in(getattr(result, "__dict__", None)):
        raise Unconvertible(
            f"it returns a {type(result).__name__}; return its tensors in a tuple or dict"
        )


def _final_state(module: Any, state: dict[str, Any]) -> Iterator[Any]:
    """The tensors that the module has by now. A buffer that it has assigned gets its own back."""
    now = state_of(module)
    for name, x in state.items():
        if (new := now.get(name)) is not x:
            path, _, own_name = name.rpartition(".")
            buffers = module.get_submodule(path)._buffers
            if own_name not in buffers or new is None or new.shape != x.shape:
                raise Unconvertible(f"it replaces {name!r} by something else than new values")
            buffers[own_name] = x
        yield new


def _backward(
    state: dict[str, Any], hooks: dict[str, Any], watcher: Watcher, snapshot: Snapshot
) -> None:
    def finish() -> None:
        watcher.catch_up()
        _require_settled(snapshot.moved(growth=False))

    for name, x in state.items():
        if hooks[name]:
            note = watcher.notes.add("parameter_hook", name=name, place=f"a hook on {name!r}")
            watcher.own.add_hooks(note, x, hooks[name])
    with watcher:
        watcher.own.trace(finish)
    snapshot.restore()


def _require_settled(place: str) -> None:
    """`place` is that of Python state that has moved, if any has."""
    if place.startswith(RANDOM):
        raise Unconvertible(f"it draws from {place}, and one draw would stick; use torch.rand")
    if place:
        raise Unconvertible(
            f"each call changes {place}, which a graph cannot do; keep it in a buffer"
        )


@contextmanager
def _in_mode(module: Any, training: bool, frozen: bool) -> Iterator[None]:
    # A module's own `train` may set attributes, add hooks and freeze parameters.
    snapshot = Snapshot(module)
    generators = {rng: rng.get_state() for rng in (torch.default_generator, *snapshot.generators)}
    try:
        _set_mode(module, training)
        for layer in module.modules():
            if isinstance(layer, _BatchNorm):
                layer.training &= not frozen
                if layer.momentum is None:  # or it reads its counter, which no trace can follow
                    layer.momentum = 0.0
        for rng in generators:
            rng.manual_seed(SEED)
        yield
    finally:
        snapshot.restore()
        for rng, state in generators.items():
            rng.set_state(state)


def _set_mode(module: Any, training: bool) -> None:
    """As `module.train(training)`, but a part in `eval()` of a module that is training stays so."""
    kept = [
        (part, part.training)
        for parent in module.modules()
        for part in parent.children()
        if training and module.training and part.training != parent.training
    ]
    has_own = any(type(part).train is not torch.nn.Module.train for part in module.modules())
    weights = {name: x.detach().clone() for name, x in state_of(module).items() if has_own}
    module.train()  # which makes a module drop what it has cached for inference
    module.train(training)
    for part, mode in kept:
        part.train(mode)
    state = state_of(module)
    changed = [n for n, x in weights.items() if not x.isclose(state[n], 0, 0, True).all()]
    for name in changed:
        state[name].detach().copy_(weights[name])
    if changed:
        raise Unconvertible(f"its `train` method changes {changed[0]!r}")


@contextmanager
def _traceable(aids: Aids) -> Iterator[None]:
    """PyTorch's defaults, whatever blocks the caller is in, and sizes that stay free."""
    length = len

    def free_len(x: Any) -> Any:
        return x.shape[0] if type(x) is torch._subclasses.FakeTensor and x.ndim else length(x)

    with ExitStack() as stack:
        if aids.free_len:  # Python makes an int of what `__len__` returns, so there is no other way
            stack.enter_context(mock.patch.object(builtins, "len", free_len))
        # Or code that tests for a size of 1 would leave no guard.
        stack.enter_context(symbolic_shapes.patch(backed_size_oblivious=True))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        yield
