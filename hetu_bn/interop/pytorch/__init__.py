"""PyTorch modules in, and their weights back out. docs/pytorch.md is the manual.

`tracing` runs `torch.export` once for each mode, under a `watcher` that leaves `notes` of what such
a trace would lose. `replay` and `recorder` make each trace a list of pure calls, `importer` merges
the two lists into one graph, and `aten` is the table of ops. `conversion` leads through all that.
`compile` is the back end of `torch.compile`, on the same `recorder` and table.
"""

from typing import TYPE_CHECKING, Any

from hetu_bn.core.errors import UnsupportedError

if TYPE_CHECKING:
    from hetu_bn.interop.pytorch.model import TorchModel

_RELEASES = "2.13", "2.14"


def from_torch(
    module: Any,
    example_inputs: tuple[Any, ...],
    *,
    freeze_batch_norm: bool = False,
    dynamic_shapes: Any = None,
) -> "TorchModel":
    """Turns a PyTorch module into a graph that starts from a copy of its weights.

    The graph follows each run's mode, as the module does after `train()` and `eval()`. But a part
    in `eval()` of a module that is training keeps its mode. The module is left as it was.

    Args:
        module: A `torch.nn.Module` that `torch.export` can trace.
        example_inputs: The arguments of its `forward`.
        freeze_batch_norm: Always use the running statistics, and never update them.
        dynamic_shapes: The free axes, as for `torch.export`. By default the batch, and each other
            axis that is longer than 1, is free wherever the module allows.

    Returns:
        A model with `.inputs` to feed, `.outputs` to fetch or to build a loss on, `.nodes` by
        their `state_dict` names, and `.copy_to(module, executor)` to hand the weights back.
        `model(*nodes)` applies it to other nodes, with the same variables.

    Raises:
        UnsupportedError: It names what cannot be converted, and the place in the module.

    Example:
        model = ht.from_torch(module, (torch.zeros(2, 3, 224, 224),))
        executor = ht.Executor(model.outputs)
        (logits,) = executor.run(feed_dict={model.inputs[0]: images})
    """
    require_release("from_torch")
    from hetu_bn.interop.pytorch.conversion import convert

    return convert(module, example_inputs, bool(freeze_batch_norm), dynamic_shapes)


def require_release(feature: str) -> None:
    """Tracing rests on parts of PyTorch that change from one release to the next."""
    import torch

    if ".".join(torch.__version__.split(".")[:2]) not in _RELEASES:
        raise UnsupportedError(
            f"{feature} needs PyTorch {' or '.join(_RELEASES)}, got {torch.__version__}"
        )
