"""What the cuDNN rules share."""

from collections.abc import Callable
from typing import Any

from gpu_links.cudnn.library import CuDNNError, Unsupported
from hetu_bn.backends.base import Backend, Declined, Rule, require
from hetu_bn.backends.cupy.common import require_bfloat16_support
from hetu_bn.backends.steps import Offer, Options, Order, Step, plain
from hetu_bn.core.devices import open_device
from hetu_bn.core.errors import BackendError, OutOfMemoryError
from hetu_bn.core.shapes import Shape
from hetu_bn.ops.nn import window

BACKEND = Backend("cudnn", "gpu")


def rule(*op_classes: type) -> Callable[[Rule], Rule]:
    """Registers a rule that declines what cuDNN refuses. Any other failure is an error."""

    def register(function: Rule) -> Rule:
        def on_its_device(op: Any, step: Step, options: Options) -> Offer:
            try:
                with open_device(step.device).current():
                    require_bfloat16_support(step)
                    return function(op, step, options)
            except Unsupported as refusal:
                raise Declined(str(refusal)) from None
            except CuDNNError as error:
                raise op.error(BackendError, str(error)) from error
            except MemoryError as error:
                problem = f"{step.device} is out of memory: {error}"
                raise op.error(OutOfMemoryError, problem) from error

        return BACKEND.rule(*op_classes)(on_its_device)

    return register


def element_of(step: Step) -> str:
    """The name of the type that all of the step's tensors have. It declines mixed types."""
    dtypes = {value.dtype.name for value in (*step.inputs, *step.outputs)}
    require(len(dtypes) == 1, f"the types differ: {', '.join(sorted(dtypes))}")
    return dtypes.pop()


def image_order(shape: Shape, channels_last: bool) -> Order:
    """The order in memory of an image's axes."""
    return window.channels_last(len(shape)) if channels_last and len(shape) > 2 else plain(shape)


def image_layouts(step: Step, channels_last: bool) -> tuple[dict[int, Order], dict[int, Order]]:
    """One layout for all of the step's inputs and outputs that have spatial axes."""
    inputs, outputs = (
        {index: image_order(value.shape, channels_last) for index, value in enumerate(values)}
        for values in (step.inputs, step.outputs)
    )
    return inputs, outputs
