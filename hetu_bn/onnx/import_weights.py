"""Finds the weights that a model keeps in `Constant` nodes, as Paddle's exporter does."""

from typing import Any

# The inputs of each op that are weights.
_LAYERS = {"Conv": (1, 2), "ConvTranspose": (1, 2), "Gemm": (1, 2), "MatMul": (1,), "PRelu": (1,)}
_NORMS = {f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS")}
_REARRANGING = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def inline_weights(graph: Any, has_others: bool) -> set[str]:
    """The names of the constants that serve as weights, at once or after a change of shape.

    A model that has other weights, as initializers, spells a norm without a scale and a bias with
    constant ones and zeros, so there a norm's constants stay constants.
    """
    origin: dict[str, str] = {}  # of a constant, and of what merely rearranges one
    unbiased: set[str] = set()  # results to which a bias may yet be added
    found: set[str] = set()
    for node in graph.node:
        inputs, result = list(node.input), next(iter(node.output), "")
        used = [inputs[i] for i in _LAYERS.get(node.op_type, ()) if i < len(inputs)]
        if node.op_type == "Constant":
            origin[result] = result
        elif node.op_type in _REARRANGING and inputs and inputs[0] in origin:
            origin[result] = origin[inputs[0]]
        elif node.op_type in _NORMS and not has_others:
            used = inputs[1:3]
        elif node.op_type == "Add" and not unbiased.isdisjoint(inputs):
            used = inputs
        elif node.op_type == "Gather" and not has_others and not set(inputs[1:]) & set(origin):
            used = inputs[:1]  # an embedding
        if (
            node.op_type in _LAYERS
            and len(used) == 1
            and used[0] in origin
            and node.op_type != "PRelu"
        ):
            unbiased.add(result)
        found.update(origin[name] for name in used if name in origin)
    return found
