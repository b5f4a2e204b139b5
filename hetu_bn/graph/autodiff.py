"""Reverse-mode differentiation. Gradients are ordinary nodes, so this applies to them too."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hetu_bn.core.dtypes import FLOATS
from hetu_bn.core.errors import GraphError
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op, builders
from hetu_bn.graph.traversal import as_nodes, topo_sort
from hetu_bn.graph.variables import VariableOp


class AliasOp(Builtin):
    """Another name for values within a graph. The gradient by it is the gradient by them."""

    def originals(self) -> Sequence[Op]:
        """The nodes that it stands for."""
        raise NotImplementedError

    def join(self, grads: Sequence[Op]) -> Op:
        """Its gradient, from one for each of the originals."""
        raise NotImplementedError


class Derivation(NamedTuple):
    """How `gradients` came by a variable's gradient."""

    variable: VariableOp
    outputs: tuple[Op, ...]
    seeds: tuple[Op, ...]
    reached: bool  # if not, the gradient is zeros that stand for none


def derivation(node: Op) -> Derivation | None:
    """None unless `gradients` returned this node for a variable."""
    found: Derivation | None = vars(node).get("_derivation")
    return found


def gradients(
    output_node: Op | Sequence[Op],
    node_list: Sequence[Op],
    insert_grad: Op | Sequence[Op | None] | None = None,
) -> list[Op]:
    """Builds a node for the gradient of `output_node` with respect to each node of `node_list`.

    The results are ordinary nodes, which can be differentiated again. A node that the output does
    not depend on gets zeros.

    A run that holds the gradient of a batch norm or of dropout computes in training mode, unless
    it is given `inference=True`. One that asks only for an input's gradient changes no statistics.

    Args:
        output_node: A node or a list of them. All of their elements are added up.
        insert_grad: The output's own gradient, which weighs its elements in that sum: a node, or
            a list with a node or None for each output. By default, ones.

    >>> x = ht.Variable("x", [1, 2])
    >>> (slope,) = ht.gradients(x**3, [x])
    >>> (curvature,) = ht.gradients(slope, [x])
    >>> [value.asnumpy().tolist() for value in ht.Executor([slope, curvature]).run()]
    [[3.0, 12.0], [6.0, 12.0]]
    """
    outputs = as_nodes(output_node, "output_node")
    targets = as_nodes(node_list, "node_list")
    given = list(insert_grad) if isinstance(insert_grad, list | tuple) else [insert_grad]
    if insert_grad is None:
        given *= len(outputs)
    if len(given) != len(outputs):
        raise GraphError(f"insert_grad must have {len(outputs)} entries, got {len(given)}")
    for node in (*outputs, *targets):
        if not node.dtypes:
            raise node.error(GraphError, "it has no value, so it has no gradient")
    if any(isinstance(node, AliasOp) for node in targets):
        groups = [node.originals() if isinstance(node, AliasOp) else [node] for node in targets]
        found = iter(gradients(outputs, [node for group in groups for node in group], insert_grad))
        return [
            node.join([next(found) for _ in group]) if isinstance(node, AliasOp) else next(found)
            for node, group in zip(targets, groups, strict=True)
        ]
    seeds = []
    for output, seed in zip(outputs, given, strict=True):
        with output.deriving("gradient"):
            seeds.append(builders["seed"](output, seed))
    results, source = [], (tuple(outputs), tuple(seeds))
    for node, grad in zip(targets, backpropagate(outputs, seeds, targets), strict=True):
        results.append(_zeros(node) if grad is None else grad)
        if isinstance(node, VariableOp):
            known = derivation(results[-1])  # the terms of a sum may share one gradient
            if known is None or not known.variable.trainable:
                vars(results[-1])["_derivation"] = Derivation(node, *source, grad is not None)
    return results


def _zeros(node: Op) -> Op:
    with node.deriving("gradient"):
        return builders["zeros"](node)


def backpropagate(
    outputs: Sequence[Op],
    seeds: Sequence[Op | None],
    targets: Sequence[Op],
    stop: Callable[[Op], bool] | None = None,
) -> list[Op | None]:
    """Like `gradients`, with None for a target that the outputs do not depend on."""
    # Ids grow as nodes are made. The planner runs nodes in that order too, so going through them
    # backwards lets each activation die as early as it can.
    order = sorted(topo_sort(outputs, stop), key=lambda node: node.id)
    on_path = set(targets)
    for node in order:
        if not on_path.isdisjoint(node.value_inputs):
            on_path.add(node)
    grads: dict[tuple[Op, int], Op] = {}

    def accumulate(node: Op, index: int, grad: Op | None) -> None:
        if grad is not None and node.dtypes[index] in FLOATS:
            if grad.dtype != node.dtypes[index]:
                grad = builders["cast"](grad, node.dtypes[index])
            grads[node, index] = grads[node, index] + grad if (node, index) in grads else grad

    for output, seed in zip(outputs, seeds, strict=True):
        with output.deriving("gradient"):
            accumulate(output, 0, seed)
    for node in reversed(order):
        # A hook, such as one from PyTorch, replaces the whole gradient by its node.
        if (hook := vars(node).get("gradient_hook")) and (node, 0) in grads:
            with node.deriving("gradient"):
                accumulate(node, 0, hook(grads.pop((node, 0))))
        incoming = [grads.get((node, index)) for index in range(len(node.dtypes))]
        wanted = [
            source in on_path and i not in node.shape_inputs for i, source in enumerate(node.inputs)
        ]
        if not any(wanted) or all(grad is None for grad in incoming):
            continue
        with node.deriving("gradient"):
            outgoing = _pull_back(node, incoming, wanted)
            for source, grad, want in zip(node.inputs, outgoing, wanted, strict=True):
                if want:
                    accumulate(source, node.output_index, grad)
    return [grads.get((node, 0)) for node in targets]


def _pull_back(node: Op, grads: list[Op | None], wanted: list[bool]) -> Sequence[Op | None]:
    result: object = node.pullback(grads, wanted)
    if result is None:
        return [None] * len(node.inputs)
    if (
        not isinstance(result, list | tuple)
        or len(result) != len(node.inputs)
        or not all(grad is None or isinstance(grad, Op) for grad in result)
    ):
        expected = f"a list with a node or None for each of its {len(node.inputs)} inputs"
        raise node.error(GraphError, f"gradient() must return {expected}, got {result!r}")
    return result


def pull_back_through(
    function: Callable[[list[Op]], Sequence[Op | None]],
    inputs: Sequence[Op],
    grads: Sequence[Op | None],
    wanted: Sequence[bool],
) -> list[Op | None]:
    """The pullback of a fused op, from a `function` that says what it is in simpler ops."""
    # Stand-ins make these partial derivatives even where one input depends on another.
    stand_ins = [builders["identity"](node) for node in inputs]
    pairs = [
        (output, grad)
        for output, grad in zip(function(stand_ins), grads, strict=False)
        if output is not None and grad is not None
    ]
    targets = [node for node, want in zip(stand_ins, wanted, strict=True) if want]
    outputs, seeds = [output for output, _ in pairs], [grad for _, grad in pairs]
    found = iter(backpropagate(outputs, seeds, targets, set(stand_ins).__contains__))
    return [next(found) if want else None for want in wanted]
