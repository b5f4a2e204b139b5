"""Runs the examples in docstrings, and the ```python blocks of README.md and docs/*.md.

A page's blocks share one namespace.
"""

import doctest
import importlib
import re
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn.backends import registry

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs" / "tutorial.md"  # test_tutorial.py runs it
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {TUTORIAL})]
OPTIONAL = {"cupy", "jax", "matplotlib", "mpi4py", "onnx", "onnxruntime", "tensorboard", "torch"}
WITH_EXAMPLES = [p for p in sorted(ROOT.glob("hetu_bn/**/*.py")) if ">>> " in p.read_text("utf-8")]
FENCED = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Each block compiled with the page's own line numbers, so that errors point into the page."""
    text = page.read_text(encoding="utf-8")
    for match in FENCED.finditer(text):
        if match[2] == "python":
            padding = "\n" * text.count("\n", 0, match.start(3))
            yield compile(padding + textwrap.dedent(match[3]), str(page), "exec")


def missing_library(error):
    """The optional library whose absence caused this error, if that is what did."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and (error.name or "").split(".")[0] in OPTIONAL:
            return error.name
        if isinstance(error, ht.HetuError) and "Graphviz is not installed" in str(error):
            return "Graphviz"
        error = error.__cause__ or error.__context__
    return None


def run_page(page, monkeypatch):
    module = types.ModuleType("docs_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    # What a page sets for the whole process ends with the page.
    monkeypatch.setattr(ht.random, "_seed", None)
    monkeypatch.setattr(registry, "_loaded", dict(registry._loaded))
    for block in python_blocks(page):
        try:
            exec(block, module.__dict__)
        except Exception as error:
            if library := missing_library(error):
                pytest.skip(f"{page.name} needs {library}")
            raise


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, monkeypatch)


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_examples_in_docstrings_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ht.random, "_seed", None)
    monkeypatch.setattr(registry, "_loaded", dict(registry._loaded))
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    try:
        module = importlib.import_module(name)
    except Exception as error:
        if library := missing_library(error):
            pytest.skip(f"{name} needs {library}")
        raise
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testmod(module, extraglobs={"ht": ht, "np": np}, optionflags=flags)
    assert result.attempted and not result.failed


def test_a_broken_block_fails_at_its_line_in_the_page(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\na = 0\n```\n```py\nnot run\n```\n- x\n  ```python\n  1 / a\n  ```\n"
    )
    with pytest.raises(ZeroDivisionError) as caught:
        run_page(page, monkeypatch)
    assert caught.traceback[-1].lineno + 1 == 9


def test_only_an_optional_library_excuses_a_page(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    monkeypatch.setitem(sys.modules, "onnx", None)
    page.write_text("```python\nimport onnx\n```\n")
    with pytest.raises(pytest.skip.Exception, match="needs onnx"):
        run_page(page, monkeypatch)
    page.write_text("```python\nimport hetu_bn.misspelt\n```\n")
    with pytest.raises(ModuleNotFoundError):
        run_page(page, monkeypatch)
