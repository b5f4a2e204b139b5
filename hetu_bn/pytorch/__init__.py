"""PyTorch modules in, and their weights back out. docs/pytorch.md is the manual.

`tracing` runs `torch.export` once for each mode, `recorder` makes each trace a list of pure calls,
`importer` merges the two lists into one graph, and `aten` is the table of ops.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hetu_bn.pytorch.model import TorchModel


def from_torch(
    module: Any, example_inputs: tuple[Any, ...], *, freeze_batch_norm: bool = False
) -> "TorchModel":
    """Turns a PyTorch module into a graph that starts from a copy of its weights.

    The graph follows each run's mode, as the module does after `train()` and `eval()`. The module
    itself is left as it was.

    Args:
        module: A `torch.nn.Module` that `torch.export` can trace.
        example_inputs: The arguments of its `forward`. Their first axis, the batch, may have any
            size later on; the other axes keep their sizes.
        freeze_batch_norm: Always use the running statistics, and never update them.

    Returns:
        A model with `.inputs` to feed, `.outputs` to fetch or to build a loss on, `.nodes` by
        their `state_dict` names, and `.copy_to(module, executor)` to hand the weights back.

    Raises:
        UnsupportedError: It names each op that cannot be converted, and the module that calls it.

    Example:
        model = ht.from_torch(module, (torch.zeros(2, 3, 224, 224),))
        executor = ht.Executor(model.outputs)
        (logits,) = executor.run(feed_dict={model.inputs[0]: images})
    """
    from hetu_bn.pytorch.importer import convert  # which imports PyTorch

    return convert(module, example_inputs, bool(freeze_batch_norm))
