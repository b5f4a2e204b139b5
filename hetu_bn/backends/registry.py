"""The known back ends, each loaded on first use, and the choice among them for a step."""

import contextlib
import importlib
import math
import platform
import warnings
from collections.abc import Iterator, Sequence

from hetu_bn.backends import copies
from hetu_bn.backends.base import Backend, Declined
from hetu_bn.backends.steps import NO_KERNEL, NOT_INSTALLED, Offer, Options, Refusal, Step, in_words
from hetu_bn.core.errors import BackendError, BackendWarning
from hetu_bn.core.placement import Context
from hetu_bn.ops.base.described import DescribedOp

# In order of preference. Each names a module here that has BACKEND, or raises an ImportError that
# says how to install what it lacks.
DEFAULTS = {"cupy": "gpu", "cudnn": "gpu", "numba": "cpu", "onednn": "cpu", "numpy": "cpu"}
_loaded: dict[str, Backend | ImportError] = {}
_warned: set[str] = set()


def register_backend(backend: Backend) -> None:
    """Makes a back end of your own available to `Executor(backends=...)` under its name."""
    if backend.name in DEFAULTS:
        raise BackendError(f"the name {backend.name!r} belongs to a built-in back end")
    _loaded[backend.name] = backend


def load(name: str) -> Backend | ImportError:
    if name not in _loaded:
        if name not in DEFAULTS:
            known = ", ".join(dict.fromkeys([*DEFAULTS, *_loaded]))
            raise BackendError(f"unknown back end {name!r}; expected one of {known}")
        try:
            _loaded[name] = importlib.import_module(f"hetu_bn.backends.{name}").BACKEND
        except ImportError as error:
            _loaded[name] = error
    return _loaded[name]


def is_loaded(name: str) -> bool:
    return isinstance(load(name), Backend)


def named_backends(names: Sequence[str] | str) -> tuple[str, ...]:
    """The user's choice, with NumPy last to take whatever they decline."""
    chosen = [names] if isinstance(names, str) else list(names)
    for name in chosen:
        if isinstance(error := load(name), ImportError):
            raise BackendError(f"back end {name!r} is not available: {error}") from error
    return tuple(dict.fromkeys([*chosen, "numpy"]))


def warn_about_missing(device_kinds: set[str]) -> None:
    """One warning for all the default back ends of these devices that cannot load."""
    names = [name for name, kind in DEFAULTS.items() if kind in device_kinds]
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        names = [name for name in names if name != "onednn"]  # pip installs it only there
    missing = [
        name for name in names if isinstance(load(name), ImportError) and name not in _warned
    ]
    if missing:
        _warned.update(missing)
        reasons = ". ".join(str(load(name)) for name in missing)
        warnings.warn(f"Running on slower back ends. {reasons}", BackendWarning, stacklevel=4)


class NoKernel(BackendError):
    """No back end for the step's device takes it."""

    refusals: Sequence[Refusal] = ()  # one from each back end that was asked


def _candidates(device: Context, names: Sequence[str]) -> Iterator[tuple[str, Backend | None]]:
    """In order of preference, with None for one that is not installed."""
    if device.kind not in DEFAULTS.values():
        # A device from another package: the back ends named for it, or else all that it has.
        own = {
            name: backend
            for name, backend in _loaded.items()
            if isinstance(backend, Backend) and backend.device_kind == device.kind
        }
        yield from [(name, own[name]) for name in names if name in own] or own.items()
        yield copies.BACKEND.name, copies.BACKEND
        return
    on_gpu = device.kind == "gpu"
    # Whichever back ends were named, a built-in op stays on its GPU.
    for name in dict.fromkeys([*names, "cupy"] if on_gpu else names):
        if DEFAULTS.get(name, device.kind) == device.kind:
            backend = load(name)
            if isinstance(backend, ImportError):
                yield name, None
            elif backend.device_kind == device.kind:
                yield name, backend
    if on_gpu and is_loaded("cupy"):
        yield "cupy", importlib.import_module("hetu_bn.backends.cupy").REFERENCE


def _why_no_rule(backend: Backend, step: Step, options: Options) -> str:
    """A later back end may have fused an op that this one declined. That reason tells more."""
    for part in step.parts:
        if rule := backend.rule_for(part):
            try:
                rule(part.op, part, options)
            except Declined as declined:
                if str(declined) != NO_KERNEL:
                    return str(declined)
    return NO_KERNEL


def choose(step: Step, options: Options) -> tuple[Offer, str, list[Refusal]]:
    """The first back end's kernel, that back end's name, and why those before it declined."""
    refusals = []
    for name, backend in _candidates(step.device, options.backends):
        if backend is None:
            refusals.append(Refusal(name, NOT_INSTALLED))
        elif (rule := backend.rule_for(step)) is None:
            refusals.append(Refusal(name, _why_no_rule(backend, step, options)))
        else:
            try:
                return rule(step.op, step, options), name, refusals
            except Declined as declined:
                refusals.append(Refusal(name, str(declined)))
    error = step.op.error(NoKernel, in_words(refusals) or f"no back end runs on {step.device}")
    error.refusals = refusals
    raise error


def first_choice(step: Step, options: Options) -> Backend | None:
    """The back end that `choose` would take, found without making a generated kernel."""
    for _, backend in _candidates(step.device, options.backends):
        if backend is not None and (rule := backend.rule_for(step)):
            with contextlib.suppress(Declined):
                if not (backend.generates and isinstance(step.op, DescribedOp)):
                    rule(step.op, step, options)
                return backend
    return None


def rank(step: Step, options: Options) -> float:
    """How far down the order of preference this step has to go."""
    try:
        return len(choose(step, options)[2])
    except NoKernel:
        return math.inf
