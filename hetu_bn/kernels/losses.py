"""Softmax and the cross-entropies. A channel is one sample, and its elements are the classes."""

import math

from hetu_bn.kernels.ir import Expr, exp, floor, log1p, parameter, reduce, select, total


def _shifted(logits: Expr) -> Expr:
    """Less the largest. A logit of +inf takes all of the probability."""
    top = reduce("max", logits)
    return select(logits.eq(top) & (top > 0), 0, logits - top)


def softmax(logits: Expr) -> Expr:
    powers = exp(_shifted(logits))
    return powers / total(powers).astype(logits.dtype)


def _log_sum(shifted: Expr) -> Expr:
    """Summed without the top class's 1, or a loss near 0 would round to 0."""
    top = shifted.eq(0)
    return log1p(total(select(top, 0, exp(shifted))) + (total(top) - 1))


def log_softmax(logits: Expr) -> Expr:
    shifted = _shifted(logits)
    return shifted - _log_sum(shifted).astype(logits.dtype)


def cross_entropy(logits: Expr, labels: Expr) -> Expr:
    """A class whose label is 0 adds nothing, whatever its logit."""
    shifted = _shifted(logits)
    return total(select(labels, labels.wide * (_log_sum(shifted) - shifted.wide), 0))


def cross_entropy_gradient(logits: Expr, labels: Expr, grad: Expr) -> Expr:
    powers, weight = exp(_shifted(logits)), total(labels)
    expected = select(weight, powers.wide * (weight / total(powers)), 0)
    return (expected - labels.wide) * grad.wide


def binary_cross_entropy(logits: Expr, targets: Expr) -> Expr:
    """An infinite logit on the target's side costs nothing."""
    slope = select(logits > 0, 1 - targets, -targets)
    return select(slope, slope * logits, 0) + log1p(exp(-abs(logits)))


def one_hot(label: Expr, index: Expr, classes: int, ignored: int | None) -> tuple[Expr, Expr]:
    """Whether the label is this class, and whether it is any class or the ignored one."""
    skipped = label.eq(parameter(math.nan if ignored is None else ignored))
    is_class = (label >= 0) & (label < parameter(classes)) & floor(label).eq(label)
    return label.eq(index) & ~skipped, is_class | skipped
