"""Loading: padding and shapes against ONNX Runtime, training semantics, and files that lie."""

import subprocess
import sys

import numpy as np
import pytest
from resnet18 import random_weights, resnet18
from support import error, run

import hetu_bn as ht

onnx = pytest.importorskip("onnx", reason="needs the onnx extra")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def model_of(signature, body, opset=19, **weights):
    """From ONNX's text format."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "acme": 1]>'
    model = onnx.parser.parse_model(f"{header} model {signature} {{ {body} }}")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights.values(), weights))
    return model


def computed(model, *arrays):
    loaded = ht.onnx.load(model)
    return run(loaded.outputs, dict(zip(loaded.inputs, arrays, strict=True)))[0][0]


def in_runtime(model, x):
    ort = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {"x": x})[0]


def exported_again(model, path):
    loaded = ht.onnx.load(model)
    ht.onnx.export(ht.Executor(loaded.outputs), loaded.inputs, loaded.outputs, path)
    return onnx.load(path)


@pytest.mark.parametrize("op_type", ["Conv", "MaxPool", "AveragePool"])
@pytest.mark.parametrize("free", [False, True])
def test_random_windows_agree_with_onnx_runtime(op_type, free, tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(30):
        kernel, size = rng.integers(2, 5, 2).tolist(), rng.integers(7, 12, 2).tolist()
        mode = rng.choice(["NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"])
        strides = rng.integers(1, np.add(kernel, 1)).tolist()
        attributes = f'kernel_shape={kernel}, strides={strides}, auto_pad="{mode}"'
        if mode == "NOTSET":
            extra = f"dilations={rng.integers(1, 3, 2).tolist()}"
            extra = extra if op_type == "Conv" else f"ceil_mode={rng.integers(2)}"
            attributes += f", pads={rng.integers(0, kernel * 2).tolist()}, {extra}"
        if op_type == "AveragePool":
            attributes += f", count_include_pad={rng.integers(2)}"
        call = f"{attributes}, group=2>(x, w)" if op_type == "Conv" else f"{attributes}>(x)"
        declared = "N,4,H,W" if free else f"2,4,{size[0]},{size[1]}"
        signature = f"(float[{declared}] x) => (float[?,?,?,?] y)"
        model = model_of(signature, f"y = {op_type}<{call}", w=normal(6, 2, *kernel))
        x = normal(2, 4, *size) - 2
        expected = in_runtime(model, x)
        assert error(computed(model, x), expected) < 1e-5, call
        again = exported_again(model, tmp_path / "model.onnx")
        assert error(in_runtime(again, x), expected) < 1e-5, call


SHUFFLE = """
    shape = Shape(x)
    zero = Constant<value_int=0>()
    first = Constant<value_ints=[0]>()
    n = Gather(shape, zero)
    batch = Unsqueeze(n, first)
    image = Shape<start=2>(x)
    groups = Constant<value_ints=[2, -1]>()
    split = Concat<axis=0>(batch, groups, image)
    grouped = Reshape(x, split)
    swapped = Transpose<perm=[0, 2, 1, 3, 4]>(grouped)
    shuffled = Reshape(swapped, shape)
"""


def test_sizes_that_only_the_feed_tells_are_differentiable_and_go_back_out(tmp_path):
    body = SHUFFLE + 'y = Conv<auto_pad="SAME_LOWER", strides=[2, 2]>(shuffled, w)'
    signature = "({0}[N,4,H,W] x) => ({0}[?,?,?,?] y)"
    x, w = normal(2, 4, 4, 5), normal(2, 4, 3, 3)
    model = model_of(signature.format("float"), body, w=w)
    expected = in_runtime(model, x)
    assert error(computed(model, x), expected) < 1e-5
    assert error(in_runtime(exported_again(model, tmp_path / "model.onnx"), x), expected) < 1e-5
    loaded = ht.onnx.load(model_of(signature.format("double"), body, w=np.float64(w)))
    feeds = {loaded.inputs[0]: np.float64(x)}
    ht.testing.check_gradients(loaded.outputs[0] ** 3, feeds, loaded.inputs, order=2)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Softmax(x)"),
        (9, "y = Clip<min=-0.5, max=0.5>(x)"),
        (9, "y = Pad<pads=[0, 1, 0, 0, 2, 1], value=3.0>(x)"),
        (9, "y = Slice<starts=[1], ends=[-1], axes=[2]>(x)"),
        (9, "kept, mask = Dropout<ratio=0.3>(x) y = ReduceSum<axes=[1]>(kept)"),
        (11, "wide = Unsqueeze<axes=[1, -1]>(x) y = Squeeze<axes=[4]>(wide)"),
        (11, "y = Squeeze(x)"),
        (13, "y = Flatten<axis=2>(x)"),
    ],
)
def test_older_opsets(opset, body):
    model, x = model_of("(float[2,3,4] x) => (float[] y)", body, opset), normal(2, 3, 4)
    assert error(computed(model, x), in_runtime(model, x)) < 1e-6


SIZES = """
    zero = Constant<value_ints=[0]>() one = Constant<value_ints=[1]>()
    two = Constant<value_ints=[2]>() three = Constant<value_ints=[3]>()
    shape = Shape(x) h = Gather(shape, two) half = Div(h, two) odd = Mod(h, two)
    pads = Concat<axis=0>(zero, zero, half, zero, zero, zero, odd, one)
"""


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, odd, half, two)",
        "back = Neg(h) far = Mul(back, three) down = Neg(one) y = Slice(x, far, far, two, down)",
        "rest = Sub(h, half) parts = Concat<axis=0>(half, rest) a, y = Split<axis=2>(x, parts)",
        "a, y = Split<axis=2, num_outputs=2>(x)",
        *(f'y = Pad<mode="{mode}">(x, pads)' for mode in ("constant", "edge", "reflect", "wrap")),
        "real = CastLike(h, x) root = Sqrt(real) y = Div(x, root)",
        "n = Squeeze(h) a = Squeeze(zero) b = Squeeze(two) r = Range(a, n, b)"
        " y = Gather<axis=2>(x, r)",
        "big = Greater(h, three) n = Where(big, h, two) to = Concat<axis=0>(n, one, one, one, one)"
        " y = Expand(x, to)",
        "to = Concat<axis=0>(one, half, one, two) y = Tile(x, to)",
        'more = Add(h, half) y = Resize<mode="cubic", axes=[2]>(x, , , more)',
        "by = Constant<value_floats=[1.0, 1.0, 1.5, 0.75]>() y = Resize(x, , by)",
        'y = Einsum<equation="b...w,bchv->b...v">(x, x)',
    ],
)
def test_arguments_that_follow_from_free_axes(body, tmp_path):
    model = model_of("(float[N,2,H,W] x) => (float[?,?,?,?] y)", SIZES + body)
    loaded, again = ht.onnx.load(model), exported_again(model, tmp_path / "model.onnx")
    for x in normal(2, 2, 3, 4), normal(1, 2, 6, 5):
        (y,), _ = run(loaded.outputs, {loaded.inputs[0]: x}, backends=["numpy"])
        assert error(y, in_runtime(model, x)) < 1e-5
        assert error(y, in_runtime(again, x)) < 1e-5


@pytest.mark.parametrize("op_type", ["Gather", "GatherElements", "GatherND"])
def test_indices_that_were_made_for_a_fixed_batch_keep_it_fixed(op_type):
    model = model_of("(float[1,1] x) => (float[] y)", f"y = {op_type}(x, at)", at=np.int64([[0]]))
    assert ht.onnx.load(model).inputs[0].shape == (1, 1)


def test_a_fixed_batch_is_freed_only_where_the_model_allows():
    def reshape(to):
        return model_of("(float[2,3,4] x) => (float[] y)", "y = Reshape(x, to)", to=np.int64(to))

    assert computed(reshape([2, -1]), normal(5, 3, 4)).shape == (5, 12)
    assert computed(reshape([6, -1]), normal(2, 3, 4)).shape == (6, 4)
    with pytest.raises(ht.ShapeError, match=r"expected shape \(2, 3, 4\)"):
        computed(reshape([6, -1]), normal(5, 3, 4))


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, whole)",
        "y = Concat<axis=1>(whole, x)",
        "y = MatMul(x, square)",
        "to = Constant<value_ints=[2, 3, 4]>() y = Expand(x, to)",
        "to = Constant<value_ints=[-1, 24]>() y = Reshape(x, to)",
        "t = Transpose<perm=[1,0,2]>(x) to = Constant<value_ints=[-1, 2, 4]>() y = Reshape(t, to)",
        "t = Transpose(x) y = Mul(t, step)",
    ],
)
def test_a_batch_that_cannot_be_free_is_shown_as_fixed(body, tmp_path):
    signature = "(float[2,3,4] x, float[2] step) => (float[] y)"
    model = model_of(signature, body, whole=normal(2, 3, 4), square=normal(2, 4, 4))
    assert ht.onnx.load(model).inputs[0].shape == (2, 3, 4)
    again = exported_again(model, tmp_path / "model.onnx")
    assert again.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Div(x, n)", [(2**60 + 1) // 39, 0]),
        ("y = Mod(x, n)", [(2**60 + 1) % 39, 36]),
        ("y = Mod<fmod=1>(x, n)", [(2**60 + 1) % 39, -3]),
        ("y = Pow(x, n)", [7 * 2**60 + 1, -(3**39)]),
        ("y = ReduceMean(x)", [2**59 - 1]),
        ("y = ReduceL1(x)", [2**60 + 4]),
    ],
)
def test_integers_are_exact(body, expected, is_constant):
    x = np.int64([2**60 + 1, -3])
    weights = {"n": np.int64([39]), **({"x": x} if is_constant else {})}
    model = model_of("(int64[2] x) => (int64[] y)", body, **weights)
    assert computed(model, *[x] * (not is_constant)).tolist() == expected


def test_group_norm_of_opset_18_has_a_scale_for_each_group():
    body, x = "y = GroupNormalization<num_groups=2>(x, s, b)", normal(3, 4, 5)
    model = model_of("(float[N,4,5] x) => (float[] y)", body, 18, s=normal(2), b=normal(2) + 1)
    groups = x.reshape(3, 2, 10)
    unit = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expected = unit * normal(2)[:, None] + normal(2)[:, None] + 1
    assert error(computed(model, x), expected.reshape(x.shape)) < 1e-5


@pytest.mark.parametrize(("training_mode", "frozen"), [(0, False), (1, False), (0, True)])
def test_batch_norm_keeps_onnx_momentum_and_biased_variance(training_mode, frozen):
    outputs = "y, new_mean, new_var" if training_mode else "y"
    body = f"{outputs} = BatchNormalization<momentum=0.75, training_mode={training_mode}>"
    vectors = {name: np.ones(1, np.float32) for name in ("scale", "mean", "var")}
    model = model_of(
        "(float[N,1] x) => (float[] y)", f"{body}(x, scale, scale, mean, var)", **vectors
    )
    loaded = ht.onnx.load(model, freeze_batch_norm=frozen)
    feeds = {loaded.inputs[0]: [[0], [6]]}
    (y,), _ = run(loaded.outputs, feeds)
    assert error(y, [[0], [2 if training_mode else 6]]) < 1e-5
    _, executor = run(loaded.outputs, feeds, inference=False)
    state = executor.state_dict()
    assert (state["mean"], state["var"]) == ((1, 1) if frozen else (1.5, 3))
    assert [node.name for node in executor.param_nodes] == ["scale", "scale#1"]


def test_constants_and_scalars_do_not_train_and_dropout_follows_the_run():
    body = """
        shift = Constant<value_floats=[1.0, 2.0]>()
        a = Add(x, shift) b = Mul(a, half) c = Mul(b, w) y = Dropout(c, half)
    """
    weights = {"half": np.array(0.5, np.float32), "w": np.ones(2, np.float32)}
    loaded = ht.onnx.load(model_of("(float[N,2] x) => (float[] y)", body, **weights))
    feeds = {loaded.inputs[0]: np.zeros((50, 2))}
    (y,), executor = run(loaded.outputs, feeds)
    assert list(executor.state_dict()) == ["w"]
    assert set(y.flat) == {0.5, 1}
    assert set(run(loaded.outputs, feeds, inference=False)[0][0].flat) == {0, 1, 2}


def test_our_own_export_loads_back(tmp_path):
    x, images = ht.placeholder_op("x", shape=(None, 3, 32, 32)), normal(3, 3, 32, 32)
    logits = resnet18(x, random_weights(widths=(4, 4, 8, 8), classes=5))
    y = ht.gelu_op(logits + ht.broadcastto_op(ht.init.ones((5,)), logits)) + ht.oneslike_op(logits)
    y = ht.instance_normalization2d_op(ht.array_reshape_op(y, (-1, 1, 1, 5)))
    (expected,), executor = run([y], {x: images})
    ht.onnx.export(executor, [x], [y], tmp_path / "model.onnx")
    assert error(computed(tmp_path / "model.onnx", images), expected) < 1e-5


def test_everything_unsupported_is_named_in_one_error():
    body = """
        a = Det(x) b = Det(a) c = Hardmax(b) d = acme.Relu(x) e = Pad<mode="odd">(x, pads)
        f = MaxPool<kernel_shape=[1, 1, 1, 1]>(x) y = Relu(c)
    """
    model = model_of("(float[2,3,4] x) => (float[] y)", body, pads=np.zeros(6, np.int64))
    with pytest.raises(ht.OnnxError) as caught:
        ht.onnx.load(model)
    assert str(caught.value).splitlines()[1:] == [
        "  Det: unsupported op (at 'a' and 1 more)",
        "  Hardmax: unsupported op (at 'c')",
        "  acme.Relu: unsupported op (at 'd')",
        "  Pad: mode 'odd' is not supported (at 'e')",
        "  MaxPool: only 1-D to 3-D is supported, not 4-D (at 'f')",
    ]


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Relu(missing)", 19, "nothing before it defines 'missing'"),
        ("y = Relu(y)", 19, "'y' depends on itself"),
        ("y = Relu(x) y = Tanh(x)", 19, "only once"),
        ("y = Relu<slope=1.0>(x)", 19, "slope"),
        ("y = Reshape(x, x)", 19, "input 1 must be a constant"),
        ("y = MatMul(x, x)", 19, "MatMul.*inner sizes"),
        ("y = Relu(x)", 6, "opset must be 7 to"),
        ("y = Relu(x)", 1000, "opset must be 7 to"),
    ],
)
def test_models_that_make_no_sense(body, opset, message):
    with pytest.raises(ht.OnnxError, match=message):
        ht.onnx.load(model_of("(float[2,3,4] x) => (float[] y)", body, opset))


def adder():
    return model_of("(float[N,4] x) => (float[] y)", "y = Add(x, w)", w=normal(4))


@pytest.mark.parametrize("dims", [[2**40], [-1], [-2, -2], [3], [2**62, 2**62, 0]])
def test_a_tensor_that_lies_about_its_size(dims):
    model = adder()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ht.OnnxError, match="claims shape .* but holds 4 values.*'w'"):
        ht.onnx.load(model)


def test_a_huge_constant_takes_no_memory_until_the_plan_is_refused():
    body = "big = ConstantOfShape(sizes) twice = Concat<axis=0>(big, big) y = Add(twice, big)"
    model = model_of("() => (float[] y)", body, sizes=np.int64([1, 2**45]))
    loaded = ht.onnx.load(model)
    with pytest.raises(ht.OutOfMemoryError):
        run(loaded.outputs)


def with_external_data(folder, copies=1, **entries):
    model = adder()
    (tensor,) = model.graph.initializer
    folder.mkdir()
    for place in (folder, folder.parent):
        (place / "weights").write_bytes(tensor.raw_data)
    (folder / "link").symlink_to(folder.parent / "weights")
    onnx.external_data_helper.set_external_data(tensor, **{"location": "weights", **entries})
    tensor.ClearField("raw_data")
    for index in range(1, copies):
        model.graph.initializer.append(tensor)
        model.graph.initializer[-1].name = f"w{index}"
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_from_beside_the_model(tmp_path, monkeypatch):
    path = with_external_data(tmp_path / "model")
    assert np.array_equal(computed(path, np.zeros((1, 4))), [normal(4)])
    monkeypatch.chdir(path.parent)
    assert np.array_equal(computed(path.name, np.zeros((1, 4))), [normal(4)])
    with pytest.raises(ht.OnnxError, match="give the model's path"):
        ht.onnx.load(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize(
    "entries",
    [
        *({"location": name} for name in ("../weights", "{outside}/weights", "link", "absent")),
        *({"length": 2**40}, {"offset": 2**40}, {"offset": -1}, {"length": 8}, {"copies": 3}),
    ],
    ids=str,
)
def test_external_data_that_is_elsewhere_or_not_all_there(entries, tmp_path):
    location = entries.get("location", "weights").format(outside=tmp_path)
    path = with_external_data(tmp_path / "model", **{**entries, "location": location})
    with pytest.raises(ht.OnnxError, match="external data|claim"):
        ht.onnx.load(path)


def test_things_that_are_no_model(tmp_path):
    for content in (b"", b"not a model", adder().SerializeToString()[:40]):
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(ht.OnnxError, match="not an ONNX model"):
            ht.onnx.load(tmp_path / "model.onnx")
    with pytest.raises(ht.OnnxError, match="regular file"):
        ht.onnx.load(tmp_path)
    with pytest.raises(FileNotFoundError):
        ht.onnx.load(tmp_path / "absent.onnx")
    with pytest.raises(ht.GraphTypeError, match="a path or a ModelProto"):
        ht.onnx.load(3)


def test_seeded_fuzz_loads_and_plans_or_gives_our_error(tmp_path, rounds=800):
    body = f"""{SHUFFLE}
        a = Conv<pads=[0, 1, 1, 0], strides=[2, 1]>(shuffled, w)
        b = BatchNormalization<epsilon=0.1>(a, v, v, v, v)
        c = AveragePool<kernel_shape=[2, 2], ceil_mode=1>(b)
        d = Pad(c, pads) e = Slice(d, first, end) f = Clip(e, half) g = GlobalAveragePool(f)
        h = Flatten<axis=1>(g) i = Gemm<transB=1>(h, m, v) y = Softmax<axis=1>(i)
    """
    weights = {"w": normal(2, 4, 1, 1), "v": normal(2), "m": normal(2, 2), "half": normal(1)}
    constants = {"pads": np.zeros(8, np.int64), "end": np.int64([2**40])}
    model = model_of("(float[1,4,5,5] x) => (float[] y)", body, **weights, **constants)
    whole = np.frombuffer(model.SerializeToString(), np.uint8)
    rng, path, planned = np.random.default_rng(0), tmp_path / "model.onnx", 0
    for _ in range(rounds):
        damaged = whole.copy()
        places = rng.integers(len(whole), size=rng.integers(1, 3))
        damaged[places] = rng.integers(rng.choice([8, 256]), size=len(places))
        path.write_bytes(damaged.tobytes())
        try:
            loaded = ht.onnx.load(path)
            executor = ht.Executor(loaded.outputs, backends=["numpy"])
            executor.plan(feed_shapes=dict.fromkeys(loaded.inputs, (1, 4, 5, 5)))
            planned += 1
        except ht.HetuError:
            pass
    assert rounds / 50 < planned < rounds / 2


def test_without_the_extra_it_says_what_to_install():
    code = "import sys; sys.modules['onnx'] = None; import hetu_bn as ht; ht.onnx"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install onnx" in result.stderr


def test_dropout_with_a_fed_training_mode_loads_with_a_warning():
    signature, half = "(float[N] x, bool mode) => (float[] y)", np.array(0.5, np.float32)
    with pytest.warns(UserWarning, match="training_mode"):
        loaded = ht.onnx.load(model_of(signature, "y = Dropout(x, half, mode)", half=half))
    assert (run(loaded.outputs, {loaded.inputs[0]: np.ones(9)})[0][0] == 1).all()
