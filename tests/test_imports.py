"""Imports run one way."""

import ast
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A module may import those in its own row and the rows above. Unlisted ones come last.
LAYERS = [
    {"kernels", "first_use"},
    {"errors", "dtypes", "placement", "files"},
    {"casting", "checkpoint"},
    {"graph"},
    {"ops"},
    {"devices", "ndarray", "ir", "random", "dataloader"},
    {"backends"},
    {"planner"},
    {"runtime"},
]


def imports(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.relative_to(ROOT), alias.name) for alias in node.names)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                if isinstance(node.args[0], ast.Constant):
                    yield path.relative_to(ROOT), node.args[0].value
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path.relative_to(ROOT), f"{node.module}.{a.name}") for a in node.names)


def within(module, package):
    return f"{module}.".startswith(f"{package}.")


def layer(name):
    return next((rank for rank, row in enumerate(LAYERS) if name in row), len(LAYERS))


def test_the_link_packages_stand_alone():
    for package, other in [("cpu_links", "gpu_links"), ("gpu_links", "cpu_links")]:
        ours = [item for item in imports(package) if item[1].startswith(("hetu_bn", other))]
        allowed = [f"hetu_bn.{name}" for name in LAYERS[0]]
        assert [item for item in ours if not any(within(item[1], a) for a in allowed)] == []


def test_kernel_descriptions_need_only_numpy():
    allowed = ["hetu_bn.kernels", "numpy", *sys.stdlib_module_names]
    found = imports("hetu_bn/kernels")
    assert [item for item in found if not any(within(item[1], name) for name in allowed)] == []


def test_layers():
    wrong = []
    for path, module in imports("hetu_bn"):
        own, (package, *rest) = Path(path.parts[1]).stem, module.split(".")
        uses_links = package.endswith("_links") and own != "backends"
        if uses_links or (package == "hetu_bn" and layer(rest[0] if rest else "") > layer(own)):
            wrong.append((str(path), module))
    assert wrong == []
