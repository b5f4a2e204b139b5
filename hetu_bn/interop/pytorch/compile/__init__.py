"""The back end of `torch.compile`. docs/compile.md is the manual.

`partition` goes through Dynamo's graph, has `recording` say what each node does, and replaces
each run of nodes that we can compute by a `segment`. For each set of shapes, `nodes` turns a
segment's calls into a graph of ours, and `program` runs that under PyTorch's autograd.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from hetu_bn.backends import registry
from hetu_bn.core.errors import BackendWarning
from hetu_bn.interop.pytorch import require_release
from hetu_bn.interop.pytorch.compile.report import compile_report

__all__ = ["backend", "compile_report"]
# The most graphs of one function, after which PyTorch runs it eagerly. It captures one for each
# mode, for batches of 1, up to 15 and more, and for planes of one pixel, which soon makes 8.
_PYTORCHS_LIMIT, _OUR_LIMIT = 8, 64


def backend(module: Any, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """What `torch.compile(..., backend="hetu_bn")` calls with each graph that it has captured."""
    require_release("the back end of torch.compile")
    registry.warn_about_missing({"cpu"})
    if settings:
        problem = f"hetu_bn ignores the {' and '.join(settings)} given to torch.compile"
        warnings.warn(problem, BackendWarning, stacklevel=1)
    from torch._dynamo import config

    from hetu_bn.interop.pytorch.compile.partition import partition

    config.skip_nnmodule_hook_guards = False  # or a hook that is added later is never called
    if config.recompile_limit == _PYTORCHS_LIMIT:
        config.recompile_limit = _OUR_LIMIT
    forward: Callable[..., Any] = partition(module).forward
    return forward
