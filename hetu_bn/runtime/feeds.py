"""A run's inputs: the user's feeds, and the values that loaders and optimizers draw."""

from collections.abc import Mapping, Sequence
from typing import Any

from hetu_bn.dataloader import DataloaderOp, in_step
from hetu_bn.errors import FeedError
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Draw, DrawnOp, Leaf, PlaceholderOp
from hetu_bn.ndarray import accept
from hetu_bn.placement import Context, device_of

_FEEDABLE = PlaceholderOp, DrawnOp


def require_slots(feed_dict: object) -> Mapping[Op, Any]:
    if not isinstance(feed_dict, Mapping):
        raise FeedError(f"expected a dict with nodes as keys, got {type(feed_dict).__name__}")
    for node in feed_dict:
        if not isinstance(node, _FEEDABLE):
            if not isinstance(node, Op):
                raise FeedError(f"the keys of feed_dict must be nodes, got {node!r}")
            problem = "only a feed slot or a data loader can be fed; load_dict sets variables"
            raise node.error(FeedError, problem)
    return feed_dict


def gather(
    slots: Sequence[Leaf], feed_dict: Mapping[Op, Any], run: Draw, device: Context
) -> dict[Op, Any]:
    """An array for each slot that has one. The planner reports those that are missed."""
    feeds: dict[Op, Any] = {}
    if loaders := [n for n in slots if isinstance(n, DataloaderOp) and n not in feed_dict]:
        run = in_step(loaders, run)
    for node in slots:
        if node in feed_dict:
            value = feed_dict[node]
        elif isinstance(node, DrawnOp):
            value = node.draw(run)
        else:
            continue
        try:
            feeds[node] = accept(value, device_of(node.ctx or device), node.dtype)
        except ValueError as error:
            raise node.error(FeedError, str(error)) from None
    return feeds
