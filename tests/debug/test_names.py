"""Every view and error calls a thing by one name, and points at the faulty layer."""

import copy
import pickle
import re

import numpy as np
import pytest

import hetu_bn as ht
from hetu_bn import layers
from hetu_bn.graph.builtin import settings_of
from hetu_bn.graph.names import Names
from hetu_bn.ops.shape.functions import sizes_of
from hetu_bn.ops.shape.sized import SizesOp

IMAGES = np.random.default_rng(0).normal(size=(24, 2, 4, 4))
LAYERS = ["conv2d", "batchnorm", "relu", "conv2d:1", "batchnorm:1", "flatten", "linear", "linear:1"]


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")


def model(features=16):
    return layers.Sequence(
        layers.Conv2d(2, 3, 1, bias=False),
        layers.Sequence(layers.BatchNorm(3), layers.Relu()),
        layers.Conv2d(3, 4, 3, activation="relu"),
        layers.BatchNorm(4),
        layers.Flatten(),
        layers.Linear(features, 5, activation="relu"),  # the layer's line
        layers.Linear(5, 3),
    )


def trainer(features=16, **options):
    x = ht.dataloader_op([ht.Dataloader(IMAGES, 8, "train"), ht.Dataloader(IMAGES, 6, "test")])
    labels = ht.dataloader_op([ht.Dataloader(np.arange(24) % 3, 8, "train")])
    logits = model(features)(x)  # the call's line
    loss = ht.cross_entropy_op(logits, labels)
    lists = {"train": [loss, ht.optim.AdamOptimizer().minimize(loss)], "test": [logits]}
    return ht.Executor(lists, seed=0, backends=["numpy"], **options), loss


def column(table, index=0):
    header, dashes, *lines = str(table).split("\n")
    start, stop = [match.span() for match in re.finditer("-+", dashes)][index]
    return [line[start:stop].strip() for line in lines[:-1]]


def shapes(table):
    return dict(zip(column(table), column(table, 2), strict=True))


def test_tables_and_pictures_use_the_names_in_state_dict():
    executor, loss = trainer()
    state, listed = executor.state_dict(), column(ht.debug.summary(executor))
    assert len(set(listed)) == len(listed) and {*state, *LAYERS} <= set(listed)
    assert listed[listed.index("conv2d:1") - 2 :][:4] == [
        "conv2d_weight:1",
        "conv2d_bias",
        "conv2d:1",
        "conv2d:1/ReluOp",
    ]
    assert set(column(ht.debug.summary(loss))) <= set(listed)
    planned = column(executor.plan("train"))
    assert {*LAYERS, "linear:1/grad", "batchnorm:1/update"} - {"flatten", "relu"} <= set(planned)
    assert {step.name for step in ht.debug.profile(executor, "train", runs=1).steps} <= {*planned}
    report = ht.debug.batch_norm_health(executor, "train")
    assert [layer.name for layer in report.layers] == ["batchnorm", "batchnorm:1"]
    for drawn in executor, executor.plan("train"):
        (box,) = re.findall(r'label="linear:1\\n.*', ht.debug.to_dot(drawn))
        assert r"linear_weight:1  (5, 3)\nlinear_bias:1  (3,)" in box


def test_two_builds_of_a_model_look_the_same():
    def views():
        executor, _ = trainer()
        return ht.debug.summary(executor), str(executor.plan("train")), ht.debug.to_dot(executor)

    assert views() == views()


def test_two_runs_overlay_in_tensorboard_and_weights_lie_in_their_layer(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logs = []
    for run in "ab":
        executor, _ = trainer()
        ht.debug.log_to_tensorboard(executor, tmp_path / run, 0, "train")
        logs.append(reader.EventAccumulator(str(tmp_path / run)).Reload())
    assert logs[0].Tags() == logs[1].Tags() and logs[0].Graph() == logs[1].Graph()
    tags = {"weights/linear_weight:1", "gradients/conv2d_bias", "activations/batchnorm:1"}
    assert tags <= set(logs[0].Tags()["histograms"])
    nodes = {node.name: node for node in logs[0].Graph().node}
    groups = {name.split("/")[-1].strip(): name.split("/")[0] for name in nodes}
    assert groups["conv2d_weight:1"] == groups["conv2d_bias"] == "conv2d:1"
    assert groups["batchnorm_running_var:1"] == "batchnorm:1"
    # TensorBoard takes an input that ends in a colon and a number for an output of another node.
    inputs = {source for node in nodes.values() for source in node.input}
    assert inputs <= nodes.keys() and not any(re.search(r":\d+$", name) for name in inputs)
    (shape,) = nodes["flatten/flatten"].attr["_output_shapes"].list.shape
    assert [axis.size for axis in shape.dim] == [8, 16]


def test_a_layer_has_its_weights_number_in_whatever_order_it_is_made_and_fetched():
    x = ht.placeholder_op("x", shape=(2, 3))
    narrow, wide = layers.Linear(3, 1)(x), layers.Linear(3, 7)(x)
    first = ht.Executor([wide], backends=["numpy"])
    second = ht.Executor([narrow], first.config, backends=["numpy"], check_numerics=True)
    assert shapes(ht.debug.summary([wide, narrow]))["linear"] == "(2, 7)"
    assert list(second.state_dict()) == ["linear_weight:1", "linear_bias:1"]
    assert column(second.plan()) == ["linear:1"]
    second.load_dict({"linear_weight:1": np.full((3, 1), np.nan)}, strict=False)
    with pytest.raises(ht.NumericsError, match="(?s)'linear_weight:1': .*read by linear:1,"):
        second.run(feed_dict={x: np.ones((2, 3))})


def test_shared_tied_cast_and_plain_weights():
    words = ht.placeholder_op("words", shape=(2,))
    tables, dense, relu = [layers.Embedding(5, 4) for _ in "ab"], layers.Linear(4, 4), layers.Relu()
    looked_up = tables[0](words) + tables[1](words)
    once = relu(dense(looked_up))
    twice = relu(dense(once))
    tied = layers.Linear(4, 5, tables[0].embedding_table, weight_transpose=True, name="head")(twice)
    with ht.autocast("bfloat16"):
        cast = layers.Linear(5, 4)(tied)
    plain = ht.matmul_op(cast, ht.init.ones((4, 4), name="stage.0.weight"))
    names = Names([plain])
    nodes = looked_up.inputs[1], once.inputs[0], twice.inputs[0], twice, tied, cast, plain
    assert [names[node] for node in nodes] == [
        "embedding:1/EmbeddingLookUpOp",
        "linear",
        "linear/MatMulOp",
        "relu:1",
        "head",
        "linear:1",
        "stage.0",
    ]


def test_a_copied_graph_keeps_its_names():
    nodes = trainer()[0]._fetches("train", None)
    for other in copy.deepcopy(nodes), pickle.loads(pickle.dumps(nodes)):
        assert ht.debug.summary(other) == ht.debug.summary(nodes)


def test_settings_tell_nodes_of_one_name_apart():
    a, b = (ht.relu_op(ht.placeholder_op("x", shape=(None,))) for _ in "ab")
    keys = [settings_of(SizesOp.of(sizes_of(x), element_type=a.dtype), id) for x in (a, b, a)]
    assert repr(a) == repr(b) and keys[0] == keys[2] != keys[1]


@pytest.mark.parametrize("when", ["defining", "running", "summary"])
def test_an_error_in_a_sequence_quotes_the_layers_line_first(when):
    with pytest.raises(ht.ShapeError) as caught:
        if when == "defining":
            model(15)(ht.placeholder_op("x", shape=(None, 2, 4, 4)))  # the call's line
        executor, _ = trainer(15)
        if when == "summary":
            raise ht.ShapeError(ht.debug.summary(executor).split("\nERROR ")[1])
        executor.run("train")
    problem, _, first_quote, *others = str(caught.value).split("\n")
    assert problem.startswith("MatMulOp 'linear': expected equal inner sizes")
    assert first_quote.endswith("# the layer's line")
    assert sum(line.endswith("# the call's line") for line in others) == 1


def test_a_function_in_a_sequence_keeps_its_own_line():
    def halve(x):
        return x.reshape(5)  # the function's line

    with pytest.raises(ht.ShapeError, match=r"defined at .*\n.*# the function's line"):
        layers.Sequence(layers.Relu(), halve)(ht.placeholder_op("x", shape=(2, 3)))


def test_views_know_the_shapes_of_loaders_and_of_the_latest_run():
    executor, loss = trainer()
    for drawn, name, batch in (executor, None, 8), (executor, "test", 6), (loss, None, 8):
        assert shapes(ht.debug.summary(drawn, name=name))["linear:1"] == f"({batch}, 3)"
        assert f"({batch}, 3)" in ht.debug.to_dot(drawn, name=name)
    assert "grad" not in ht.debug.summary(executor, name="test")
    assert float(executor.run("train")[0]) == float(trainer()[0].run("train")[0])
    with pytest.raises(ht.GraphError, match="name must be one of"):
        ht.debug.summary(executor, name="validate")

    x = ht.placeholder_op("x")
    fed = ht.Executor([layers.Relu()(x)], backends=["numpy"])
    assert shapes(ht.debug.summary(fed))["relu"] == "?"
    fed.run(feed_dict={x: np.ones((2, 7))})
    assert shapes(ht.debug.summary(fed))["relu"] == "(2, 7)"
    assert shapes(ht.debug.summary(fed, {x: (5,)}))["relu"] == "(5,)"


def test_a_product_is_not_said_to_compute_the_loss():
    executor, loss = trainer()
    plan = executor.plan("train")
    assert not any(loss in step.nodes for step in plan.steps if step.op_type == "MatMulOp")
    rows = [row for row in str(plan).split("\n") if " MatMulOp " in row]
    assert len(rows) == 6 and not any("CrossEntropy" in row for row in rows)


def test_a_terminal_of_the_usual_width_shows_whole_names(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    executor, _ = trainer()
    assert "batchnorm_running_mean:1" in ht.debug.summary(executor, name="test")


def test_an_exported_model_has_the_same_names_and_no_ambiguous_output(tmp_path):
    onnx = pytest.importorskip("onnx")
    x = ht.placeholder_op("x", shape=(None, 2, 4, 4))
    outputs = [model()(x), model()(x), ht.relu_op(x)]
    executor = ht.Executor(outputs, backends=["numpy"])
    ht.onnx.export(executor, [x], outputs, tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert {tensor.name for tensor in graph.initializer} == executor.state_dict().keys()
    assert "conv2d:3/Conv" in {node.name for node in graph.node}
    assert [output.name for output in graph.output] == ["linear_0", "linear_1", "ReluOp"]
