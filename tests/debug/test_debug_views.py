"""Tables, pictures and the machine report."""

import contextlib
import functools
import html.parser
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from resnet import resnet
from resnet18 import random_weights, resnet18

import hetu_bn as ht

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
AWKWARD = [
    'a"b',
    "back\\slash\\",
    "\\N \\G \\l",
    "<script>alert(1)</script>",
    "&amp; &#65; &",
    "{a|b}",
    '"]; evil [label="x',
    "名前 é",
]


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")


def block():
    x = ht.placeholder_op("x", shape=(None, 3, 6, 6))
    with ht.name_scope("block"):
        conv = ht.conv2d_op(x, ht.init.he_normal((8, 3, 3, 3), name="filter"), padding=1)
        scale, bias = ht.init.ones((8,), name="scale"), ht.init.zeros((8,), name="bias")
        y = ht.relu_op(ht.batch_normalization_op(conv, scale, bias, name="bn"))
    loss = ht.reduce_mean_op(y * y, None)
    return x, conv, y, loss, ht.optim.SGDOptimizer().minimize(loss)


def rows_of(table):
    """Cuts the lines at the dashes under the header, which fails unless the columns align."""
    header, dashes, *lines = str(table).split("\n")
    spans = [match.span() for match in re.finditer("-+", dashes)]
    titles = [header[a:b].strip() for a, b in spans]
    return [
        {title: line[a:b].strip() for title, (a, b) in zip(titles, spans, strict=True)}
        for line in lines[:-1]
    ]


def texts_of(svg):
    return [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_summary_lists_each_node_with_shape_type_and_parameters():
    x, conv, y, loss, _ = block()
    rows = {row["name"]: row for row in rows_of(ht.debug.summary([loss]))}
    assert rows["filter"]["parameters"] == "216"
    assert rows["bn_running_mean"]["parameters"] == ""
    assert (rows["bn"]["op"], rows["bn"]["dtype"]) == ("BatchNormOp", "float32")
    assert (rows["bn"]["shape"], rows["bn"]["scope"]) == ("(None, 8, 6, 6)", "block")
    assert "padding=(1, 1)" in rows[conv.name]["attributes"]
    assert ht.debug.summary(loss).endswith("232 trainable parameters")
    assert rows_of(ht.debug.summary(y, {x: (5, 3, 6, 6)}))[-1]["shape"] == "(5, 8, 6, 6)"


def test_a_planted_shape_error_names_its_node_and_line():
    x = ht.placeholder_op("x")
    good = ht.matmul_op(x, ht.init.ones((4, 5)))
    planted = ht.matmul_op(good, ht.init.ones((6, 2)))  # the planted line
    out = ht.relu_op(planted)
    assert rows_of(ht.debug.summary(out))[-1]["shape"] == "?"
    assert "ERROR MatMulOp:1" in ht.debug.summary(out, {x: (3, 4)})
    assert "ERROR" in ht.debug.to_dot(out, feed_shapes={x: (None, 4)})
    with pytest.raises(ht.ShapeError, match=r"(?s)^MatMulOp:1: .*# the planted line"):
        ht.Executor([out]).run(feed_dict={x: np.ones((3, 4))})


def faulty_network():
    def dense(x, inputs):
        return ht.relu_op(ht.matmul_op(x, ht.init.ones((inputs, 5))))

    x = ht.placeholder_op("x")
    with ht.name_scope("first"):
        y = dense(x, 4)
    with ht.name_scope("second"):
        y = dense(y, 6)  # the wrong call
    return x, y


def test_a_shape_error_names_the_scope_the_calling_lines_and_a_way_to_look():
    x, y = faulty_network()
    with pytest.raises(ht.ShapeError) as caught:
        ht.Executor([y]).run(feed_dict={x: np.ones((3, 4))})
    text = str(caught.value)
    for part in (
        "(inputs, 5)",
        "# the wrong call",
        "= faulty_network()",
        "'second'",
        "ht.debug.summary(",
    ):
        assert text.count(part) == 1
    assert "pytest" not in text.replace(__file__, "")


def test_views_show_the_shapes_up_to_the_fault():
    x, y = faulty_network()
    table = ht.debug.summary(y, {x: (3, 4)})
    shapes = [row["shape"] for row in rows_of(table)[:7]]
    assert shapes == ["(3, 4)", "(4, 5)", "(3, 5)", "(3, 5)", "(6, 5)", "ERROR", "?"]
    assert "expected equal inner sizes" in table and "# the wrong call" in table
    dot = ht.debug.to_dot(y, feed_shapes={x: (3, 4)}, depth=0)
    (marked,) = (line for line in dot.splitlines() if "ERROR" in line)
    assert y.inputs[0].name in marked and "#ffb3b3" in marked


def test_the_plan_table_shows_what_each_step_does():
    x, conv, y, loss, train = block()
    plan = ht.Executor([loss, train]).plan(feed_shapes={x: (4, 3, 6, 6)})
    rows = rows_of(plan)
    assert [row["op"] for row in rows] == [step.op_type for step in plan.steps]
    assert [row["back end"] for row in rows] == [step.backend for step in plan.steps]
    assert [row["implementation"] for row in rows] == [step.implementation for step in plan.steps]
    convolution, bn = (next(r for r in rows if r["name"] == name) for name in (conv.name, "bn"))
    assert (convolution["parameters"], convolution["bytes"]) == ("216", "4,608")
    assert (convolution["shape"], convolution["dtype"]) == ("(4, 8, 6, 6)", "float32")
    assert bn["layout"] == ("plain" if convolution["back end"] == "numpy" else "channels last")
    assert bn["fused with"] == f"{y.name}, {loss.inputs[0].name}"
    assert str(plan).endswith(f"peak {plan.peak_bytes:,} bytes")


@pytest.mark.parametrize("columns", [60, 80, 100, 120])
@pytest.mark.slow
def test_tables_fit_the_terminal_and_notebooks_get_every_column(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    x = ht.placeholder_op("x" * 300, shape=(2, 3, 8, 8))
    loss = ht.reduce_mean_op(resnet(x, blocks=1), None)
    nodes, feeds = [loss, ht.optim.SGDOptimizer().minimize(loss)], {x: np.ones(x.shape)}
    executor = ht.Executor(nodes, backends=["onednn"])
    plan, health = executor.plan(), ht.debug.batch_norm_health(executor, feed_dict=feeds)
    profile = ht.debug.profile(executor, feed_dict=feeds, runs=1)
    for table in (plan, ht.debug.summary(nodes), profile, health):
        assert max(map(len, str(table).splitlines())) <= columns
    assert "a wider terminal also shows: " in str(plan) and "back end" in str(plan)
    assert all(text in plan._repr_html_() for text in ("parameters", "layout", x.name))


def test_a_table_may_have_no_rows():
    assert "0 steps" in str(ht.Executor([ht.init.ones((2,))]).plan())


def test_tables_keep_one_line_per_node_and_align_wide_characters():
    nodes = [ht.placeholder_op(name) for name in ("two\nlines\x1b[0m", "名前", "abcd")]
    lines = ht.debug.summary(nodes).split("\n")
    assert len(lines) == 6
    assert lines[2].startswith("two\\nlines\\x1b[0m")
    assert lines[3].replace("名前", "abcd") == lines[4]


@pytest.mark.parametrize("name", AWKWARD)
def test_names_stay_text_in_notebooks(name):
    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attrs):
            assert tag in ("table", "tr", "th", "td", "p")

        def handle_data(self, data):
            cells.append(data)

    x = ht.placeholder_op("x", shape=(32, 3))
    node, feeds = ht.batch_normalization_op(x, None, None, name=name), {x: np.ones((32, 3))}
    executor = ht.Executor([node], backends=["numpy"])
    reports = ht.debug.profile(executor, feed_dict=feeds, runs=1), ht.debug.summary(node)
    health = ht.debug.batch_norm_health(executor, feed_dict=feeds)
    for shown in (node, executor.plan(), health, *reports):
        cells = []
        Reader().feed(shown._repr_html_())
        assert name in cells


@needs_graphviz
@pytest.mark.parametrize("depth", [0, 1])
def test_names_stay_text_in_pictures(depth):
    nodes = []
    for name in AWKWARD:
        with ht.name_scope(name):
            nodes.append(ht.relu_op(ht.placeholder_op(name, shape=(2,))))
    nodes.append(ht.relu_op(ht.placeholder_op("\0\n" + "long" * 9000, shape=(2,))))
    for drawn in (nodes, ht.Executor(nodes).plan()):
        texts = texts_of(ht.debug.draw(drawn, depth=depth)._repr_svg_())
        assert [texts.count(name) for name in AWKWARD] == [1 + depth] * len(AWKWARD)


@needs_graphviz
def test_draw_writes_svg_and_png(tmp_path):
    x, conv, y, loss, train = block()
    plan = ht.Executor([loss, train]).plan(feed_shapes={x: (4, 3, 6, 6)})
    ht.debug.draw(plan, tmp_path / "plan.svg")
    texts = texts_of((tmp_path / "plan.svg").read_text())
    assert {"forward", "gradient", "update", "block", "bn", f"+ {y.name}"} <= set(texts)
    assert {step.backend for step in plan.steps} <= set(texts)
    picture = ht.debug.draw([loss, train], str(tmp_path / "graph.PNG"))
    assert picture._repr_png_() == (tmp_path / "graph.PNG").read_bytes()
    assert picture._repr_png_().startswith(b"\x89PNG")


def test_each_back_end_has_its_own_colour_and_each_part_its_own_frame():
    x, _, _, loss, train = block()
    executor = ht.Executor([loss, train], backends=["onednn", "numba"])
    plan = executor.plan(feed_shapes={x: (4, 3, 6, 6)})
    dot = ht.debug.to_dot(plan)
    legend = dict(re.findall(r'k\d+ \[label=(\w+) color="(#\w+)"', dot))
    assert len(set(legend.values())) == len({step.backend for step in plan.steps}) > 1
    frames = dict(re.findall(r"(?s)cluster_([a-z]+) \{(.*?)(?=subgraph cluster_[a-z]|\Z)", dot))
    for op_type, part in [("Conv2dOp", "forward"), ("BatchNormGradientOp", "gradient")]:
        (step,) = (step for step in plan.steps if step.op_type == op_type)
        (line,) = (line for line in frames[part].split("\n") if f"{op_type}\\n" in line)
        assert legend[step.backend] in line
    assert "UpdateOp" in frames["update"]


def test_a_resnet_collapses_to_its_blocks_and_any_block_opens():
    x = ht.placeholder_op("x", shape=(2, 3, 8, 8))
    loss = ht.reduce_mean_op(resnet(x), None)
    nodes = [loss, ht.optim.SGDOptimizer().minimize(loss)]

    boxes = functools.partial(labels, nodes)
    assert len(boxes()) < 40
    assert boxes().count("block21") == 2  # forward and gradient
    assert "block21_a_bn" in boxes(expand=["block21"])
    assert "block22_a_bn" not in boxes(expand=["block21"])
    assert len(boxes(depth=1)) > 250
    with pytest.raises(ht.GraphError, match="among the scopes.*block00"):
        boxes(expand=["block99"])


def test_the_gradients_of_a_plans_blocks_form_one_column():
    x = ht.placeholder_op("x", shape=(128, 3, 32, 32))
    update = ht.optim.SGDOptimizer().minimize(ht.reduce_mean_op(resnet(x), None))
    edges = set(re.findall(r"(n\d+) -> (n\d+)", ht.debug.to_dot(ht.Executor([update]).plan())))
    assert len(edges) > 20 and not edges & {edge[::-1] for edge in edges}


def labels(drawn, **options):
    dot = ht.debug.to_dot(drawn, **options)
    return re.findall(r'^\s*n\d+ \[label="?([^\\" ]*)', dot, re.M)


def test_the_blocks_of_a_resnet_without_scopes_are_found(monkeypatch):
    monkeypatch.setattr(ht, "name_scope", lambda name: contextlib.nullcontext())
    x = ht.placeholder_op("x", shape=(2, 3, 32, 32))
    loss = ht.reduce_mean_op(resnet18(x, random_weights(widths=(4, 4, 8, 8), classes=3)), None)
    nodes = [loss, ht.optim.SGDOptimizer().minimize(loss)]
    for drawn in (nodes, ht.Executor(nodes).plan()):
        shown = labels(drawn)
        assert len(shown) <= 60
        assert [shown.count(f"block{i}") for i in range(1, 10)] == [2] * 8 + [0]
    opened = labels(nodes, expand=["blocks3-8/block3"])
    assert {"layer2.0.conv1", "layer2.0.downsample.1"} <= set(opened)
    assert "layer2.1.bn1" not in opened


@pytest.mark.parametrize("layers", [20, 300])
@pytest.mark.parametrize("kind", ["chain", "masked", "single"])
def test_a_deep_network_collapses_even_if_names_repeat(kind, layers):
    x = y = ht.placeholder_op("x", shape=(2, 3))
    mask = ht.sigmoid_op(x)
    for _ in range(layers):
        z = ht.matmul_op(y, ht.init.ones((3, 3), name="w"))
        if kind != "single":
            z = ht.relu_op(ht.batch_normalization_op(z, None, None, name="bn"))
        y = z * mask + y if kind == "masked" else z
    assert len(labels([y, ht.optim.SGDOptimizer().minimize(y)])) <= 60


def test_draw_refuses_clearly(tmp_path, monkeypatch):
    node = ht.relu_op(ht.placeholder_op("x"))
    with pytest.raises(ht.GraphError, match=r"\.svg or \.png"):
        ht.debug.draw(node, tmp_path / "graph.jpg")
    with pytest.raises(ht.GraphTypeError, match="must hold nodes"):
        ht.debug.to_dot("graph")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ht.HetuError, match="apt install graphviz"):
        ht.debug.draw(node, tmp_path / "graph.svg")
    assert not list(tmp_path.iterdir())
    assert node.name in ht.debug.to_dot(node)


def machine_report(**environment):
    command = [sys.executable, "-m", "hetu_bn"]
    options = {"cwd": Path(__file__).parents[2], "env": {**os.environ, **environment}}
    table, _, remedies = subprocess.check_output(command, text=True, **options).partition("\n\n")
    rows = {row["what"]: row for row in rows_of(table.strip() + "\n")}
    return rows, dict(line.split(": ", 1) for line in remedies.splitlines())


def test_the_machine_report_says_what_it_found_and_where():
    rows, _ = machine_report(OMP_NUM_THREADS="1")
    assert rows["hetu_bn"]["found"] == ht.__version__
    assert rows["numpy"]["found"] == np.__version__
    assert rows["oneDNN"]["found"].startswith("3.")
    assert all(Path(rows[name]["where"]).is_file() for name in ("oneDNN", "OpenMP"))
    assert rows["threads"]["found"].startswith("1 of ")
    assert {"cuDNN", "instruction set", "cpu:0", "gpu:0"} <= set(rows)


def test_the_machine_report_has_a_remedy_for_each_missing_thing(tmp_path):
    (tmp_path / "llvmlite.py").write_text("raise ImportError('broken on purpose')")
    rows, remedies = machine_report(
        PATH=str(tmp_path), PYTHONPATH=str(tmp_path), HETU_BN_ONEDNN=str(tmp_path / "none.so")
    )
    assert set(remedies) == {name for name, row in rows.items() if row["found"] == "missing"}
    assert all("install" in remedies[name] for name in ("oneDNN", "Graphviz", "back end numba"))
    assert "broken on purpose" in remedies["llvmlite"]
