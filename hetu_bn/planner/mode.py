"""Whether a run computes as in training, and whether it may change the model as it does."""

from collections.abc import Sequence

from hetu_bn.graph.autodiff import derivation
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.ops.base.structure import SelectOp
from hetu_bn.ops.base.writes import EffectOp


def is_training(order: Sequence[Op], inference: bool | None) -> bool:
    """Whether a run of these nodes uses the batch's statistics, and dropout."""
    return any(node.implies_training for node in order) if inference is None else not inference


def only_inspects(order: Sequence[Op], inference: bool | None) -> bool:
    """Whether the run takes gradients of a model without training it, as for a saliency map.

    Such a run leaves alone the state that layers keep, such as running statistics.
    """
    if inference is False or not any(node.implies_training for node in order):
        return False
    return not any(isinstance(node, EffectOp) or _is_a_weights_gradient(node) for node in order)


def _is_a_weights_gradient(node: Op) -> bool:
    if (found := derivation(node)) is not None:
        return found.variable.trainable
    if isinstance(node, SelectOp) and node.is_gradient:
        return isinstance(weight := node.inputs[1], VariableOp) and weight.trainable
    return False
