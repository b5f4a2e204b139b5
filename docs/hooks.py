"""What mkdocs.yml cannot say: MkDocs' hooks, and a Griffe extension for the reference."""

import importlib
import inspect
import logging
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
# The pages that lie at the repository's root, with their names on the site.
ROOT_PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
    "CHANGELOG.md": "CHANGELOG.md",
}
LINK = re.compile(r"\[([^\[\]]+)\]\(([\w./-]+)(#[^)]*)?\)")
EXAMPLE = re.compile(r"^( *)>>> .*(\n.+)*", re.MULTILINE)
SKETCH = re.compile(r"^(Example:\n)(    (?!```).*(\n    .*)*)", re.MULTILINE)  # one without >>>
NAMES = re.compile(r"(?<=\n    )\w+(, \w+)+:")
log = logging.getLogger("mkdocs.hooks")  # a warning here fails a strict build


def on_files(files: Any, config: Any) -> None:
    """Adds the root's pages."""
    for source, name in ROOT_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / source)))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Links are written for the repository. One to a file that the site lacks becomes its path."""
    folder = Path(page.file.abs_src_path).parent
    up = "../" * page.file.src_uri.count("/")

    def relinked(link: re.Match[str]) -> str:
        text, target, anchor = link.groups("")
        if not (path := (folder / target).resolve()).exists():
            return link[0]  # for MkDocs to report
        name = path.relative_to(ROOT.resolve()).as_posix()
        if name in ROOT_PAGES or name.startswith("docs/"):
            return f"[{text}]({up}{ROOT_PAGES.get(name, name.removeprefix('docs/'))}{anchor})"
        return f"`{name}`" if name in text else f"{text} (`{name}`)"

    # GitHub wants a bar in a table's code escaped, and MkDocs would show the backslash.
    return LINK.sub(relinked, markdown).replace(r"`\|`", "`|`")


def on_post_build(config: Any) -> None:
    """Checks that the reference has every exported name."""
    pages = "".join(p.read_text("utf-8") for p in Path(config.site_dir).glob("reference/*.html"))
    package = importlib.import_module("hetu_bn")
    for module in package, *(getattr(package, name) for name in package._SUBMODULES):
        for name in getattr(module, "__all__", ()):
            if f'id="{module.__name__}.{name}"' not in pages:
                log.warning(f"no page of docs/reference has {module.__name__}.{name}")


class Docstrings(griffe.Extension):
    """Lets the reference show what `help()` shows."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Makes Markdown of what a docstring writes for a terminal."""
        if obj.docstring is not None:
            text = EXAMPLE.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)
            text = SKETCH.sub(r"\1    ```python\n\2\n    ```", text)
            text = re.sub(r"\bdocs/([\w-]+\.md)", r"[\g<0>](../\1)", text)
            # Griffe would take the second name of "stride, padding:" for the type of the first.
            obj.docstring.value = NAMES.sub(lambda names: names[0].replace(", ", ",\xa0"), text)

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        """Shows a node's `shape` and its like as the properties that they are."""
        for name, member in list(cls.functions.items()):
            if any(str(each.value) == "_replaceable" for each in member.decorators):
                cls.set_member(name, griffe.Attribute(name, docstring=member.docstring))
                cls[name].labels.add("property")

    def on_module_members(self, *, mod: griffe.Module, **_: Any) -> None:
        """Documents the functions that a module makes by a call, and second names."""
        if mod.path == "hetu_bn":
            mod.docstring = None  # several pages show a part of the package
        if mod.path not in ("hetu_bn", "hetu_bn.init", "hetu_bn.graph.variables"):
            return
        for name, member in list(mod.members.items()):
            if member.is_alias or not member.is_attribute or name.startswith("_"):
                continue
            value = griffe.dynamic_import(member.path)
            if getattr(value, "__name__", name) != name:
                member.docstring = griffe.Docstring(f"Another name for `{value.__name__}`.")
            elif inspect.isfunction(value):
                made = griffe.Function(name, parameters=_parameters(value))
                made.docstring = griffe.Docstring(value.__doc__, parent=made)
                mod.set_member(name, made)


def _parameters(function: Any) -> griffe.Parameters:
    return griffe.Parameters(
        *(
            griffe.Parameter(
                name,
                kind=griffe.ParameterKind[each.kind.name.lower()],
                default=None
                if each.default is each.empty
                else getattr(each.default, "__name__", repr(each.default)),
            )
            for name, each in inspect.signature(function).parameters.items()
        )
    )
