"""check_gradients, compare_backends and check_backend, with users' own ops and back ends."""

import ml_dtypes
import numpy as np
import pytest
from resnet import resnet
from support import backends_of, error, run

import hetu_bn as ht
from hetu_bn.backends import registry
from hetu_bn.backends.base import Backend
from hetu_bn.backends.numpy import reference
from hetu_bn.ops.math.unary import TanhOp
from hetu_bn.planner import pipeline
from hetu_bn.testing import check_backend, check_gradients, compare_backends

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6, 4)).astype(np.float32)


class Power(ht.Op):
    """x ** p, whose derivative number `wrong` is off by the factor `by`."""

    def __init__(self, x, p, wrong=0, by=1.001):
        super().__init__(Power, [x], None)
        self.x, self.p, self.wrong, self.by = x, p, wrong, by

    def infer_shape(self, input_shapes):
        return input_shapes[0]

    def compute(self, input_vals, output_val, stream_handle=None):
        output_val[:] = input_vals[0].asnumpy() ** self.p

    def gradient(self, output_grad):
        factor = self.p * (self.by if self.wrong == 1 else 1)
        return [output_grad * Power(self.x, self.p - 1, self.wrong - 1, self.by) * factor]


def network(middle, dtype=np.float32):
    x = ht.placeholder_op("x", dtype=dtype)
    w = ht.init.random_normal((4, 5), name="w", dtype=dtype)
    scale = ht.init.random_normal((5,), name="scale")
    inner = middle(ht.tanh_op(ht.batch_normalization_op(x @ w, scale, None)))
    after = ht.batch_normalization_op(ht.dropout_op(inner, 0.8), scale, None)
    return ht.sigmoid_op(ht.relu_op(after) + inner), inner, x, w, scale


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("inference", [False, True])
def test_right_gradients_pass_for_feeds_variables_and_inner_nodes(dtype, inference):
    out, inner, x, w, scale = network(lambda node: Power(node, 3), dtype)
    check_gradients(out, {x: X}, [x, w, scale, inner], order=2, inference=inference)


@pytest.mark.parametrize("level", [1, 2, 3])
@pytest.mark.slow
def test_a_planted_gradient_is_named_at_its_order(level):
    def plant(node):
        return Power(Power(Power(node, 3), 4, wrong=level, by=1.05), 1 + level)

    out, _, x, w, _ = network(plant)
    if level > 1:
        check_gradients(out, {x: X}, [w], order=level - 1)
    with pytest.raises(AssertionError) as caught:
        check_gradients(out, {x: X}, [w], order=3)
    message = str(caught.value)
    assert message.startswith("Power:1: " if level == 1 else "Power:1/grad")
    assert level == 1 or "gradient of Power:1," in message
    assert f"derivative {level} of {out.name} for w" in message


@pytest.mark.parametrize("by", [1.0001, 0, -1, np.inf])
def test_small_and_large_errors_are_both_found(by):
    x = ht.placeholder_op("x")
    planted = Power(x, 2, wrong=1, by=by)
    with pytest.raises(AssertionError, match=f"^{planted.name}: its gradient for input x"):
        check_gradients(planted, {x: X}, x)


def test_a_wrong_built_in_gradient_is_named(monkeypatch):
    monkeypatch.setattr(TanhOp, "derivative", lambda g, y, x: g * (1 - y))
    out, planted, x, w, _ = network(lambda node: node)
    with pytest.raises(AssertionError, match=f"^{planted.name}: "):
        check_gradients(out, {x: X}, [w])


def test_a_gradient_of_the_wrong_shape_is_named():
    class Summing(Power):
        def gradient(self, output_grad):
            return [ht.reduce_sum_op(output_grad, [0])]

    x = ht.placeholder_op("x")
    planted = Summing(x, 1)
    with pytest.raises(AssertionError, match=rf"^{planted.name}: .*shape \(4,\), not \(6, 4\)"):
        check_gradients(planted * 2, {x: X}, [x])


@pytest.mark.parametrize("offset", [0, 1e-9, 3e-7])
@pytest.mark.parametrize(
    "kinked", [ht.relu_op, ht.abs_op, lambda x: ht.max_pool2d_op(x, 2, 2, 0, 2)]
)
def test_kinks_raise_no_false_alarm_and_hide_no_fault(kinked, offset):
    x = ht.placeholder_op("x")
    feeds = {x: np.round(np.random.default_rng(1).standard_normal((2, 2, 4, 4))) + offset}
    check_gradients(ht.exp_op(kinked(x)), feeds, [x], order=2)
    planted = Power(kinked(x) + 1, 2, wrong=1)
    with pytest.raises(AssertionError, match=f"^{planted.name}: "):
        check_gradients(planted, feeds, [x])


def test_variables_take_values_from_feed_dict_and_bad_arguments_are_refused():
    w = ht.init.constant((3,), -1.0, name="w")
    with pytest.raises(AssertionError, match="NaN"):
        check_gradients(ht.sqrt_op(w), {}, [w])
    check_gradients(ht.sqrt_op(w), {w: [1, 2, 3]}, [w])
    with pytest.raises(ht.ShapeError, match="expected shape"):
        check_gradients(w * w, {w: [1]}, [w])
    with pytest.raises(ht.FeedError, match="'x'.*needs a value"):
        check_gradients(w * ht.placeholder_op("x"), {}, [w])
    with pytest.raises(ht.FeedError, match="must be a dict"):
        check_gradients(w * w, [w], [w])
    for output, wrt, order in [(w, [], 1), (w, [w], 0), (ht.cast_op(w, np.int32), [w], 1)]:
        with pytest.raises(ht.GraphError):
            check_gradients(output, {}, wrt, order)


def small_resnet():
    x, labels = ht.placeholder_op("x"), ht.placeholder_op("labels")
    logits = resnet(x, blocks=1, widths=(8, 16))
    loss = ht.reduce_mean_op(ht.softmaxcrossentropy_sparse_op(logits, labels), [0])
    feeds = {x: np.random.default_rng(2).standard_normal((4, 3, 8, 8)), labels: np.arange(4)}
    return loss, feeds, ht.Executor([loss]).param_nodes


@pytest.mark.slow
def test_a_resnet_has_right_first_and_second_derivatives():
    loss, feeds, weights = small_resnet()
    check_gradients(loss, feeds, weights[:3], order=2)


@pytest.mark.parametrize("backends", [["numba"], ["onednn"]])
def test_the_fast_back_ends_agree_with_numpy_on_a_resnet(backends):
    loss, feeds, weights = small_resnet()
    training = [loss, ht.optim.AdamOptimizer().minimize(loss), *ht.gradients(loss, weights)]
    for nodes in ([loss], training):
        plan = compare_backends(nodes, feeds, backends=backends)
    assert set(backends) <= {step.backend for step in plan.steps}


def test_a_gradient_that_cancels_to_rounding_noise_is_no_false_alarm():
    x, bias = ht.placeholder_op("x"), ht.init.random_normal((8,))
    conv = ht.conv2d_add_bias_op(x, ht.init.he_normal((8, 3, 3, 3)), bias)
    grads = ht.gradients(ht.batch_normalization_op(conv, None, None) ** 3, [bias])
    compare_backends(grads, {x: RNG.standard_normal((16, 3, 20, 20))})


def tanh_backend(kernel=lambda inputs, outputs: np.tanh(inputs[0], out=outputs[0])):
    def tanh(node, inputs, outputs):
        if inputs[0].dtype != np.float32:
            raise ht.extend.Declined("only float32")
        return kernel

    ht.extend.register_backend("mine", {"TanhOp": tanh})


def test_a_registered_back_end_runs_and_says_why_it_declines():
    tanh_backend()
    x = ht.placeholder_op("x")
    for dtype, expected in [(np.float32, "mine"), (np.float64, "numpy")]:
        node = ht.tanh_op(ht.cast_op(x, dtype))
        (value,), executor = run([node], {x: X}, backends=["mine"])
        assert error(value, np.tanh(X)) < 1e-6
        assert backends_of(executor, "TanhOp") == {expected}
    assert executor.plan().steps[-1].fallback_reason == "mine: only float32"


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: np.tanh(x) * 1.001,
        lambda x: np.where(x == x.max(), 0, np.tanh(x)),
        lambda x: np.where(x == x.min(), np.nan, np.tanh(x)),
    ],
)
def test_a_planted_kernel_is_named(wrong):
    tanh_backend(lambda inputs, outputs: np.copyto(outputs[0], wrong(inputs[0])))
    out, planted, x, w, _ = network(lambda node: node)
    with pytest.raises(AssertionError, match=f"^{planted.name}: back end mine"):
        compare_backends([out, *ht.gradients(out, [w])], {x: X}, backends=["mine", "onednn"])
    with pytest.raises(AssertionError, match="^1 of 2 cases fail\ncase tanh: TanhOp"):
        check_backend("mine", cases=["relu", "tanh"])


def faulty_backend(op_class, spoil):
    """The NumPy kernel, followed by `spoil(step, inputs, outputs)`."""

    def rule(op, step, options):
        kernel = reference(op, step, options)
        right, kernel.overwrites = kernel.bind, {}
        kernel.bind = lambda ins, outs, s: lambda: (right(ins, outs, s)(), spoil(step, ins, outs))
        return kernel

    backend = Backend("faulty")
    backend.fused = backend.rule(*op_class)(rule)
    registry.register_backend(backend)


@pytest.mark.parametrize("fault", ["bn", "relu", "fusion", "input"])
def test_the_guilty_part_of_a_fused_step_is_named(fault):
    x = ht.placeholder_op("x")
    bn = ht.batch_normalization_op(x * 2, None, None, training=True, name="bn")
    relu = ht.relu_op(bn)

    def spoil(step, inputs, outputs):
        is_bn, has_relu = bn in step.nodes, relu in step.nodes
        if {"bn": is_bn, "relu": has_relu, "fusion": is_bn and has_relu}.get(fault):
            outputs[0] += 0.01
        elif fault == "input":
            inputs[0] += 1

    faulty_backend([type(bn), type(relu)], spoil)
    expected = {
        "bn": "^BatchNormOp 'bn': back end faulty gives",
        "relu": f"^{relu.name}: back end faulty gives",
        "fusion": f"^BatchNormOp 'bn': back end faulty, fusing it with {relu.name}, gives",
        "input": "^BatchNormOp 'bn': back end faulty wrote into its input",
    }
    with pytest.raises(AssertionError, match=expected[fault]):
        compare_backends(relu, {x: X}, backends=["faulty"])


def test_a_wrong_rewrite_is_found_in_the_results(monkeypatch):
    monkeypatch.setattr(pipeline, "fuse", lambda plan: plan.steps[-1].inputs.reverse())
    x = ht.placeholder_op("x")
    out = ht.tanh_op(x) - x
    with pytest.raises(AssertionError, match=f"^{out.name}: each kernel agrees"):
        compare_backends([x, out], {x: X})


def test_the_case_table_runs_on_a_registered_back_end():
    tanh_backend()
    assert check_backend("mine", cases=["relu", "tanh"]) == ["tanh"]
    ht.extend.register_backend("idle", {})
    assert check_backend("idle", cases=["add"]) == []
    with pytest.raises(ht.GraphError, match="case_names"):
        check_backend("mine", cases=["tahn"])
    with pytest.raises(ht.BackendError, match="unknown back end"):
        check_backend("nobody's")


def test_a_registered_kernel_gets_only_its_own_op_unfused_and_contiguous():
    seen = []

    def batch_norm(node, inputs, outputs):
        def kernel(inputs, outputs):
            seen.extend(array.flags for array in inputs)
            x = inputs[0]
            mean, var = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
            outputs[0][...] = (x - mean) / np.sqrt(var + node.eps)
            outputs[1][...] = mean.ravel(), var.ravel(), np.full(var.size, x.size / var.size)

        return kernel

    def never(node, inputs, outputs):
        raise AssertionError(f"asked about {node}")

    ht.extend.register_backend("mine", {ht.BatchNormOp: batch_norm, "ReduceSumOp": never})
    x = ht.placeholder_op("x")
    conv = ht.conv2d_op(x, ht.init.he_normal((3, 3, 1, 1)))
    y = ht.relu_op(ht.batch_normalization_op(conv, None, None, training=True) + x)
    nodes, feeds = [y, ht.reduce_mean_op(y, None)], {x: RNG.standard_normal((2, 3, 4, 4))}
    plan = compare_backends(nodes, feeds, backends=["mine", "numba", "onednn"])
    assert [step.op_type for step in plan.steps if step.backend == "mine"] == ["BatchNormOp"]
    assert seen and all(flags.c_contiguous and not flags.writeable for flags in seen)


def test_a_back_end_can_take_a_users_op():
    def rule(node, inputs, outputs):
        return lambda inputs, outputs: np.multiply(inputs[0], inputs[0], out=outputs[0])

    ht.extend.register_backend("mine", {Power: rule})
    x = ht.placeholder_op("x")
    assert compare_backends(Power(x, 2), {x: X}, backends=["mine"]).steps[0].backend == "mine"
    with pytest.raises(AssertionError, match="^Power"):
        compare_backends(Power(x, 3), {x: X}, backends=["mine"])


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (("numpy", {}), "built-in"),
        (("", {}), "name"),
        (("mine", [print]), "dict"),
        (("mine", {"TahnOp": print}), "TahnOp"),
        (("mine", {"TanhOp": 3}), "function"),
        (("mine", {}, "tpu"), "device"),
    ],
)
def test_a_bad_registration_is_refused(arguments, text):
    with pytest.raises(ht.BackendError, match=text):
        ht.extend.register_backend(*arguments)
