"""`help()` explains every public name, and docs/api.md lists every op and layer."""

import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import hetu_bn as ht

DOCS = Path(__file__).parents[1] / "docs"
# An op's NumPy reference, which `Builtin` describes.
UNDOCUMENTED = {"evaluate"}


def has_docstring(kind, name):
    """Its own, or that of the method that it overrides."""
    return any(vars(base)[name].__doc__ for base in kind.__mro__ if name in vars(base))


def test_every_exported_name_has_a_docstring():
    exported = [getattr(module, name) for module in (ht, ht.layers) for name in module.__all__]
    assert [each for each in exported if not each.__doc__] == []


def test_every_method_of_an_op_or_a_layer_has_a_docstring():
    lacking = []
    for package in ht.ops, ht.layers:
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for title, kind in vars(importlib.import_module(found.name)).items():
                if not inspect.isclass(kind) or kind.__module__ != found.name or title[0] == "_":
                    continue
                for name, member in vars(kind).items():
                    is_method = (
                        inspect.isfunction(member) and member.__qualname__ == f"{title}.{name}"
                    )
                    is_property = isinstance(member, property | functools.cached_property)
                    is_public = name[0] != "_" and name not in UNDOCUMENTED
                    if (is_method or is_property) and is_public and not has_docstring(kind, name):
                        lacking.append(f"{title}.{name}")
    assert lacking == []


def test_the_manual_lists_every_op_and_layer():
    pages = ("api.md", "batch-norm.md", "migrating.md")
    listed = set(re.findall(r"\w+", "".join((DOCS / page).read_text("utf-8") for page in pages)))
    names = {name for name in ht.__all__ if name.endswith("_op")} | set(ht.layers.__all__)
    assert names - listed == set()
