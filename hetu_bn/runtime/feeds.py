"""A run's inputs: the user's feeds, and the values that loaders and optimizers draw."""

from collections.abc import Mapping, Sequence
from typing import Any

from hetu_bn.core.casting import cast_on_the_host
from hetu_bn.core.devices import open_device
from hetu_bn.core.errors import FeedError
from hetu_bn.core.placement import Context, device_of
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Draw, DrawnOp, Leaf, PlaceholderOp, VariableOp
from hetu_bn.ndarray import unwrapped
from hetu_bn.runtime.dataloader import DataloaderOp

_FEEDABLE = PlaceholderOp, DrawnOp


def require_slots(feed_dict: object) -> Mapping[Op, Any]:
    """Returns `feed_dict` if all of its keys can be fed, and raises `FeedError` if not."""
    if not isinstance(feed_dict, (dict, Mapping)):  # the second test alone is slow
        raise FeedError(f"expected a dict with nodes as keys, got {type(feed_dict).__name__}")
    for node in feed_dict:
        if not isinstance(node, _FEEDABLE):
            if not isinstance(node, Op):
                raise FeedError(f"the keys of feed_dict must be nodes, got {node!r}")
            problem = "only a feed slot or a data loader can be fed; load_dict sets variables"
            raise node.error(FeedError, problem)
    return feed_dict


class Inputs:
    """The placeholders, data loaders and learning rates that a list of nodes reads."""

    def __init__(self, order: Sequence[Op], default: Context) -> None:
        self.slots = [n for n in order if isinstance(n, Leaf) and not isinstance(n, VariableOp)]
        self.loaders = [n for n in self.slots if isinstance(n, DataloaderOp)]
        self._forms = [(n, open_device(device_of(n.ctx or default)), n.dtype) for n in self.slots]

    def gather(self, feed_dict: Mapping[Op, Any], run: Draw) -> dict[Op, Any]:
        """An array for each slot that has one. The planner reports those that are missed."""
        feeds: dict[Op, Any] = {}
        for node, device, dtype in self._forms:
            if node in feed_dict:
                value = feed_dict[node]
            elif isinstance(node, DrawnOp):
                value = node.draw(run)
            else:
                continue
            try:
                feeds[node] = device.accept(cast_on_the_host(unwrapped(value), dtype), dtype)
            except ValueError as error:
                raise node.error(FeedError, str(error)) from error.__cause__
        return feeds
