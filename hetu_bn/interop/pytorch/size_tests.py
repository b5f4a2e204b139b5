"""Watches who tests a free size during a trace, and spares guards for tests that choose a layout.

PyTorch keeps a guard for each test. Many only ask whether an axis has size 1, to pick strides, of
which a graph has none. Their guards would rule out a batch of 1 for no reason.
"""

import itertools
import os
import re
import sys
import traceback
from typing import Any

import sympy
import torch

_PYTORCH = os.path.join(os.path.dirname(torch.__file__), "")
_SYMBOLS = torch.__file__, os.path.join(_PYTORCH, "fx", "experimental", "sym")
# Code that tests sizes on the module's behalf: PyTorch's layers, and ours.
_LAYERS = os.path.join(_PYTORCH, "nn", ""), os.path.dirname(__file__)
_HELPERS = os.path.join(_PYTORCH, "_prims_common", "")
_ABOUT_LAYOUT = re.compile("contiguous|and_dense|channels_last|physical_perm")
_OF_VIEWS = "_compute_stride", "_collapse_view_helper"


class SizeTests:
    """Takes over the tests of one trace's shape environment, which no other trace uses.

    Attributes:
        branches: What the module's own code has found true. Any output may depend on that.
    """

    def __init__(self, fake_mode: Any) -> None:
        self.branches: dict[Any, None] = {}
        self._evaluate = fake_mode.shape_env.evaluate_sym_node
        fake_mode.shape_env.evaluate_sym_node = self._test
        fake_mode.cache_enabled = False  # its keys and entries test every stride

    def _test(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), 16)
        stack = [frame.f_code for frame, _ in frames]
        depth = [code.co_filename.startswith(_SYMBOLS) for code in stack].index(False)
        # Python goes through the classes in torch/__init__.py, and C++ straight to their nodes.
        by_python = stack[depth - 1].co_filename == torch.__file__
        helpers = itertools.takewhile(lambda c: c.co_filename.startswith(_HELPERS), stack[depth:])
        if node.is_bool() and node.hint is not None:
            is_for_layout = any(_ABOUT_LAYOUT.search(code.co_name) for code in helpers)
            picks_strides = not by_python or stack[depth].co_name in _OF_VIEWS
            if is_for_layout or (picks_strides and _is_not_one(_fact(node, node.hint))):
                return node.hint
        answer = self._evaluate(node, *args, **kwargs)
        if by_python and not stack[depth].co_filename.startswith((_PYTORCH, *_LAYERS)):
            self.branches[_fact(node, answer)] = None
        return answer


def _fact(node: Any, answer: Any) -> Any:
    if not node.is_bool():
        return sympy.Eq(node.expr, answer)
    return node.expr if answer else sympy.Not(node.expr)


def _is_not_one(fact: Any) -> bool:
    """Whether all that it says is that some size is not 1."""
    fact = fact.reversed if isinstance(fact, sympy.Lt | sympy.Le) else fact
    if not isinstance(fact, sympy.Ne | sympy.Gt) or 0 in fact.args:
        return isinstance(fact, sympy.Ge) and fact.rhs == 2
    # Of two strides, one is the other times some sizes.
    top, bottom = sympy.cancel(fact.lhs / fact.rhs).as_numer_denom()
    return bool(bottom == 1 or (top == 1 and isinstance(fact, sympy.Ne)))
