"""Imports run one way."""

import ast
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A module may import those in its own row and the rows above. The longest name that fits counts.
LAYERS = [
    {"kernels", "core.first_use"},
    {"core"},
    {"checkpoint", "graph"},
    {"ops"},
    {"ndarray", "random", "init", "lr", "data"},
    {"backends"},
    {"dist"},
    {"planner"},
    {"runtime"},
    {"optim", "interop"},
    {"layers", "onnx", "debug", "extend"},
    {"__init__", "__main__", "testing"},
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


def layer(module):
    """A name that no row lists is one of those that the package itself exports."""
    rows = {f"hetu_bn.{name}": rank for rank, row in enumerate(LAYERS) for name in row}
    fitting = [name for name in rows if within(module, name)]
    return rows[max(fitting, key=len, default="hetu_bn.__init__")]


def test_the_link_packages_stand_alone():
    for package, other in [("cpu_links", "gpu_links"), ("gpu_links", "cpu_links")]:
        ours = [item for item in imports(package) if item[1].startswith(("hetu_bn", other))]
        allowed = [f"hetu_bn.{name}" for name in LAYERS[0]]
        assert [item for item in ours if not any(within(item[1], a) for a in allowed)] == []


def test_kernel_descriptions_need_only_numpy():
    allowed = ["hetu_bn.kernels", "numpy", *sys.stdlib_module_names]
    found = imports("hetu_bn/kernels")
    assert [item for item in found if not any(within(item[1], name) for name in allowed)] == []


def test_every_folder_and_file_has_a_layer():
    found = {path.stem for path in (ROOT / "hetu_bn").iterdir() if path.suffix in ("", ".py")}
    assert found - {"__pycache__"} == {name for row in LAYERS for name in row if "." not in name}


def test_layers():
    wrong = []
    for path, module in imports("hetu_bn"):
        own = ".".join(path.with_suffix("").parts)
        if module == "hetu_bn.__version__":
            continue
        uses_links = module.startswith(("cpu_links", "gpu_links")) and path.parts[1] != "backends"
        if uses_links or (within(module, "hetu_bn") and layer(module) > layer(own)):
            wrong.append((str(path), module))
    assert wrong == []


def test_only_the_rewrites_know_ops_by_name():
    found = [*imports("hetu_bn/planner"), *imports("hetu_bn/runtime")]
    ops = [(p, m) for p, m in found if within(m, "hetu_bn.ops") and "rewrites" not in p.parts]
    assert ops
    assert [item for item in ops if not within(item[1], "hetu_bn.ops.base")] == []
