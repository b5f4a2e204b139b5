"""`from_torch` from end to end: finds the most sizes that can be free, and builds the model."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from hetu_bn.core.errors import UnsupportedError
from hetu_bn.interop.pytorch import free_axes
from hetu_bn.interop.pytorch.calls import Trace, tensors_in
from hetu_bn.interop.pytorch.importer import Import
from hetu_bn.interop.pytorch.model import TorchModel, require_module, require_values
from hetu_bn.interop.pytorch.replay import replay
from hetu_bn.interop.pytorch.tracing import ExportedModule, export, is_final
from hetu_bn.interop.pytorch.watcher import Aids
from hetu_bn.ops.base.arguments import bad_argument


def convert(module: Any, examples: Any, frozen: bool, dynamic_shapes: Any) -> TorchModel:
    """What `from_torch` does."""
    require_module(module)
    examples = (examples,) if isinstance(examples, torch.Tensor) else examples
    if not isinstance(examples, tuple | list) or not tensors_in(examples):
        raise bad_argument("example_inputs", "a tuple of tensors", type(examples), True)
    require_values(module, tensors_in(examples))
    choices = free_axes.choices(module, tuple(examples), dynamic_shapes)
    model, refusal = _Conversion(module, frozen, choices).model(tuple(examples))
    if dynamic_shapes is None and (shape := model.inputs[0].shape) and shape[0] is not None:
        problem = f"PyTorch's trace of this module takes only batches of {shape[0]}"
        warnings.warn(problem, stacklevel=3)
    if refusal:
        warnings.warn(f"only inference will run, since {refusal}", stacklevel=3)
    return model


class _Conversion:
    def __init__(self, module: Any, frozen: bool, choices: Sequence[free_axes.Axes]) -> None:
        self.module, self.frozen, self.choices, self.aids = module, frozen, choices, Aids()

    def model(self, examples: tuple[Any, ...]) -> tuple[TorchModel, str]:
        """The model, and why it cannot be trained, if it cannot."""
        pairs = zip(tensors_in(examples), self.choices[0], strict=True)
        if all(not x.ndim or (len(x) == 1 and 0 in axes) for x, axes in pairs):
            # One sample is too few for batch norm to train on.
            choices = [axes for axes in self.choices if _batches(axes) == _batches(self.choices[0])]
            with suppress(UnsupportedError):
                programs, refusal = self._programs(_copies(examples, 2), choices)
                model = self._built(programs, refusal)
                if programs[1].sizes.allows_one_sample():
                    return model, refusal
        programs, refusal = self._programs(_copies(examples, 1), self.choices)
        return self._built(programs, refusal), refusal

    def _programs(
        self, examples: tuple[Any, ...], choices: Sequence[free_axes.Axes]
    ) -> tuple[list[ExportedModule], str]:
        """For training and for inference. With a refusal, both are that for inference."""
        fallback, failure = None, None
        for axes in choices:
            inference = None
            try:
                inference = export(self.module, examples, axes, False, self.frozen, self.aids)
                training = export(self.module, examples, axes, True, self.frozen, self.aids)
                return [training, inference], ""
            except UnsupportedError as error:
                failure = error
                if inference and not fallback:  # a model for inference alone is still useful
                    fallback = [inference, inference], str(error)
                if is_final(error):
                    break
        if not fallback:
            assert failure
            raise failure
        return fallback

    def _built(self, programs: list[ExportedModule], refusal: str) -> TorchModel:
        """Where one of our ops needs a fixed size, it gets it, and the others stay free."""
        sizes = programs[0].sizes
        while True:
            traces = _settled(programs)
            for index, axes in enumerate(sizes.axes):
                for axis, dim in axes.items():
                    if free_axes.insists(dim) and (index, axis) not in sizes.free():
                        name = traces[0].inputs[index].arguments["name"]
                        size = traces[0].inputs[index].results[0].shape[axis]
                        problem = f"axis {axis} of {name!r} cannot be free: the module needs {size}"
                        raise UnsupportedError(problem)
            graph = Import(self.module, programs[0], traces, self.frozen)
            if not graph.problems:
                return graph.model(refusal)
            places = [sizes.places[s] for s in graph.troubled if s in sizes.places]
            places = [(i, axis) for i, axis in places if not free_axes.insists(sizes.axes[i][axis])]
            if not places:
                raise UnsupportedError(f"the module cannot be converted:{graph.problems}")
            # Fix the axis that users miss least: channels, then the last axes, and the batch last.
            channels = [(i, axis) for i, axis in places if axis == 1 and len(sizes.shapes[i]) > 3]
            sizes.fix([max(channels or places, key=lambda at: at[::-1])])


def _batches(axes: free_axes.Axes) -> list[bool]:
    return [0 in each for each in axes]


def _settled(programs: Sequence[ExportedModule]) -> list[Trace]:
    """The traces, once an axis that is fixed in either is so in both. A replay may fix more."""
    while True:
        all_sizes = [program.sizes for program in programs]
        free = set.intersection(*(sizes.free() - sizes.pinned() for sizes in all_sizes))
        for sizes in all_sizes:
            sizes.fix(sizes.free() - free)
        names = [sizes.renamed() for sizes in all_sizes]
        traces = [replay(program, programs[0].trained) for program in programs]
        if all(
            sizes.free() == free and not sizes.pinned() and sizes.renamed() == renamed
            for sizes, renamed in zip(all_sizes, names, strict=True)
        ):
            return traces


def _copies(examples: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    """Examples of our own, each `count` times along its first axis."""

    def own(x: Any) -> Any:
        with torch.inference_mode(False):
            return torch.cat([x.detach()] * count) if count > 1 and x.ndim else x.detach().clone()

    return tuple(pytree.tree_map_only(torch.Tensor, own, examples))
