"""Decides which of a model's tensors are variables, which of those train, and who shares them.

ONNX does not say. Exporters store equal tensors once, be they two fresh norms' scales or a weight
and a constant, and Paddle's keeps weights in `Constant` nodes. So we go by the exporter's notes,
and else by the role in which a node reads a tensor.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from hetu_bn.core.dtypes import FLOATS, Array
from hetu_bn.core.shapes import Shape
from hetu_bn.onnx.import_notes import CONSTANT, ExporterNotes

_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_NORMS = {f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS")}
_REARRANGING = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


class Weight(NamedTuple):
    """A variable to be."""

    tensor: str  # the file's name for its first values
    trainable: bool
    optional: bool  # whether checkpoints may lack it, since it was a constant to earlier releases


class _Use(NamedTuple):
    """A node's input that is a stored tensor, at once or after a change of shape."""

    node: int
    position: int
    tensor: str
    role: str  # "weight", "scale", "bias", or "" for any other
    layer: Hashable  # uses that agree on it share a variable, unless the notes know better
    is_weight: bool  # whether the role makes a weight even of a `Constant` node


def find_weights(
    model: Any, arrays: Mapping[str, Array]
) -> tuple[dict[str, Weight], list[list[str]]]:
    """The variables by name, and each node's inputs, given the initializers and constants.

    Where several variables come from one tensor, all but one get new names, also in the inputs.
    """
    graph, notes = model.graph, ExporterNotes(model)
    shapes = {name: array.shape for name, array in arrays.items() if array.dtype in FLOATS}
    initializers = {tensor.name for tensor in graph.initializer} & set(shapes)
    has_weights = any(shapes[name] for name in initializers)
    for node in graph.node:
        # PyTorch's older exporter writes equal weights once and copies them. They train apart.
        if node.op_type == "Identity" and node.input and node.input[0] in shapes:
            shapes.update(dict.fromkeys(node.output, shapes[node.input[0]]))
            initializers.update(node.output if node.input[0] in initializers else ())
    uses = defaultdict(list)
    for use in _uses(graph, shapes, notes, has_weights):
        uses[use.tensor].append(use)

    inputs = [list(node.input) for node in graph.node]
    taken = {name for node in graph.node for name in (*node.input, *node.output)} | set(arrays)
    weights = {}
    for tensor, shape in shapes.items():
        if tensor not in initializers and not any(use.is_weight for use in uses[tensor]):
            continue
        owners = _owners(graph, tensor, uses[tensor], shapes, notes)
        if not shape and tensor not in owners:  # a number, unless it is a parameter by name
            continue
        trains = notes.is_parameter(tensor) if tensor in initializers else None
        if trains is None or (math.prod(shape) == 1 and tensor in owners):
            trains = math.prod(shape) != 1 or any(use.role for use in uses[tensor])
        readers = {graph.node[use.node].op_type for use in uses[tensor]}
        optional = tensor not in initializers or not shape or readers <= {"Clip", "Pow"}
        for rank, (owner, own_uses) in enumerate(owners.items()):
            is_named = isinstance(owner, str) and owner != CONSTANT
            name = tensor if not rank else str(owner) if is_named else f"{tensor}#{rank}"
            while rank and name in taken:
                name += "#"
            taken.add(name)
            for use in own_uses:
                inputs[use.node][use.position] = name
            weights[name] = Weight(tensor, is_named or (trains and owner != CONSTANT), optional)
    return weights, inputs


def _owners(
    graph: Any, tensor: str, uses: list[_Use], shapes: Mapping[str, Shape], notes: ExporterNotes
) -> dict[Hashable, list[_Use]]:
    """The nodes that read a tensor, by parameter name or layer. The first keep the file's name."""
    owners: dict[Hashable, list[_Use]] = defaultdict(list)
    for use in uses:
        if (node := graph.node[use.node]).input[use.position] == tensor:
            is_only = sum(name in shapes for name in node.input) == 1
            named = notes.parameter(node, use.role, is_only)
            if not shapes[tensor] and not notes.is_parameter(tensor):
                named = None  # a number that the exporter added
            owners[named or (use.layer if notes.merges else None)].append(use)
    ranked = sorted(owners, key=lambda owner: (owner != tensor, owner == CONSTANT))
    return {owner: owners[owner] for owner in ranked or [None]}


def _uses(
    graph: Any, shapes: Mapping[str, Shape], notes: ExporterNotes, has_weights: bool
) -> Iterator[_Use]:
    """`has_weights` is whether any initializer is one.

    Such a model spells a norm that has no scale and no bias with `Constant` ones and zeros.
    """
    origin = {name: name for name in shapes}  # also of what merely rearranges a stored tensor
    unbiased: dict[str, Any] = {}  # the layer of each result to which a bias may yet be added
    normalized: set[str] = set()  # results that a scale or a bias may follow, as in group norm
    constants = {name for node in graph.node if node.op_type == "Constant" for name in node.output}
    for index, node in enumerate(graph.node):
        kind, inputs = node.op_type, list(node.input)
        module = notes.module(node)
        own = (index if module is None else module,)
        layer = next((unbiased[name] for name in inputs if name in unbiased), None)
        follows_norm = not normalized.isdisjoint(inputs)
        for position, name in enumerate(inputs):
            if name not in origin or kind == "Identity":
                continue
            shape, role, is_weight = shapes[origin[name]], "", False
            key: Hashable = None
            is_vector = 1 < math.prod(shape) == max(shape, default=1)
            if kind in _LAYERS and position:
                role, is_weight = "weight" if position == 1 else "bias", True
                key = None if position == 1 else (inputs[1],)
            elif kind == "BatchNormalization" and position > 2:
                continue  # each has statistics of its own
            elif (kind in _NORMS or kind == "PRelu") and position:
                role, key = "scale" if position == 1 else "bias", (*own, position)
                is_weight = kind == "PRelu" or not has_weights
            elif kind == "Add" and layer:
                is_weight = layer.input[1] in constants
                if math.prod(shape) != 1 or _has_one_channel(layer, shapes, origin):
                    role, key = "bias", (layer.input[1],) if is_vector else None
            elif kind in ("Add", "Mul") and is_vector and (follows_norm or notes.has_trace):
                role, key = "bias" if kind == "Add" else "scale", (*own, kind)
            elif kind == "Gather" and not position:  # an embedding
                is_weight = not has_weights and constants.isdisjoint(inputs[1:])
            yield _Use(index, position, origin[name], role, key, is_weight)
        result, source = next(iter(node.output), ""), next(iter(inputs), "")
        if kind in _REARRANGING and source in origin:
            origin.setdefault(result, origin[source])
        if kind in _REARRANGING and source in constants:
            constants.add(result)
        if kind in _LAYERS and len(inputs) == 2 and inputs[1] in origin:
            unbiased[result] = node
        if kind == "InstanceNormalization" or (follows_norm and kind in ("Reshape", "Mul")):
            normalized.add(result)


def _has_one_channel(layer: Any, shapes: Mapping[str, Shape], origin: Mapping[str, str]) -> bool:
    """Whether a single number that is added to this layer's result can be its bias."""
    shape = shapes[origin[layer.input[1]]]
    if layer.op_type in ("Conv", "ConvTranspose"):
        return shape[layer.op_type == "ConvTranspose" :][:1] == (1,)
    is_plain = layer.op_type == "MatMul" and layer.input[1] in shapes
    return len(shape) < 2 or 1 in (shape[-1:] if is_plain else shape)
