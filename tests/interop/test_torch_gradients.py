"""`from_torch`: what is frozen stays frozen, and gradients are PyTorch's."""

import pickle

import pytest
from support import run

import hetu_bn as ht

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch_checks import NUMPY, Net, assert_close, check_training, feeds_for, layers  # noqa: E402

X = torch.linspace(-2, 2, 12).view(3, 4).sin() * 2


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


class Sign(torch.autograd.Function):
    """A straight-through estimator."""

    @staticmethod
    def forward(ctx, x, limit):
        ctx.save_for_backward(x)
        ctx.limit = limit
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        grad[ctx.saved_tensors[0].abs() > ctx.limit] = 0
        return grad, None


class Pair(torch.autograd.Function):
    """Saves a result, keeps a tensor that no result needs, and mixes the two gradients."""

    @staticmethod
    def forward(ctx, factor, x, bias):
        y, index = (x + bias).tanh(), x.argmax(1)
        ctx.save_for_backward(y)
        ctx.mask = x > 0
        ctx.mark_non_differentiable(index)
        return y, index, x * factor

    @staticmethod
    def backward(ctx, first, _, second):
        both = (first * ctx.saved_tensors[0] + second * ctx.mask).clamp(-0.02, 0.02)
        return None, both, both * 2  # which autograd sums to the bias's shape


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    backward = staticmethod(lambda ctx, grad: grad * 5)


class Cube(torch.autograd.Function):
    forward = staticmethod(lambda x: x**3)
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(lambda ctx, g: Reverse.apply(g * ctx.saved_tensors[0] ** 2))


class Gate(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, gate: ctx.save_for_backward(gate) or x * 1)
    backward = staticmethod(lambda ctx, grad: (grad * ctx.saved_tensors[0], None))


class First(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, y: x * y)
    backward = staticmethod(lambda ctx, grad: (grad, None))


reverse = Reverse.apply


def pair(m, x):
    y, index, z = Pair.apply(3, m.a(x), m.c.bias)
    return m.b(y + z) + index[:, None]


def hooked(m, x):
    h = m.a(x)
    early = m.b(h)
    h.register_hook(lambda grad: grad.clamp(-0.02, 0.02) * later)
    h.register_hook(lambda grad: grad + 0.01)
    h.register_hook(lambda grad: grad * 0).remove()
    later = early.detach().sigmoid()
    return early + m.c(h.relu())


def toggled(m, x):
    m.a.weight.contiguous()  # which a trace takes for a new tensor
    m.a.requires_grad_(False)
    h = m.a(m.b(x))
    m.a.weight.requires_grad = True
    return m.a(h)


def distilled(m, x):
    with torch.inference_mode():
        teacher = m.a(x)
    with torch.no_grad(), torch.enable_grad():
        student = m.b(x)
    return student - teacher.clone()


def swapped(m, x):
    exact, m.a.weight.data = m.a.weight.data, m.a.weight.data.sign()
    y = m.a(x)
    m.a.weight.data = exact
    return m.b(y)


FORWARDS = {
    "reversal": lambda m, x: m.b(Reverse.apply(m.a(x))),
    "bound_apply": lambda m, x: m.b(reverse(reverse(reverse(m.a(x))))),
    "straight_through": lambda m, x: F.linear(Sign.apply(m.a(x), 0.5), Sign.apply(m.b.weight, 0.3)),
    "several_results": pair,
    "in_place": lambda m, x: m.b(Double.apply(m.a(x))),
    "only_in_training": lambda m, x: m.b(Cube.apply(m.a(x)) if m.training else x),
    "no_gradient": lambda m, x: m.b(First.apply(m.a(x), m.c(x))),
    "hooks": hooked,
    "function_in_checkpoint": lambda m, x: torch.utils.checkpoint.checkpoint(
        lambda h: Sign.apply(m.a(h), 0.5), m.c(x), use_reentrant=False
    ),
    "saved_but_not_read": lambda m, x: m.b(Gate.apply(m.a(x), m.gate)),
    "requires_grad_in_forward": toggled,
    "inference_mode": distilled,
    "swapped_data": swapped,
    "checkpoint": lambda m, x: m.b(torch.utils.checkpoint.checkpoint(m.a, x, use_reentrant=False)),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_training_steps_match(name):
    check_training(lambda: layers(FORWARDS[name], gate=nn.Buffer(torch.arange(4.0))))


def chain(**parts):
    return layers(lambda m, x: m.c(m.b(m.a(x)).tanh()), **parts)


def transposed(m):
    m.b.weight = nn.Parameter(m.a.weight.t())


def row(m):
    m.a.bias = nn.Parameter(m.c.weight[1])


def frozen_alias(m):
    m.a.weight = nn.Parameter(m.b.weight.data, requires_grad=False)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda m: m.a.weight.register_hook(lambda grad: grad * torch.eye(4)),
        lambda m: m.b.register_full_backward_pre_hook(lambda _, out: (out[0].clamp(min=0),)),
        lambda m: m.b.register_full_backward_hook(lambda _, own, out: (own[0] - out[0],)),
        lambda m: m.b.register_full_backward_hook(lambda _, own, out: setattr(m, "seen", out)),
        lambda m: m.b.register_backward_hook(lambda _, own, out: None),
        lambda m: nn.utils.vector_to_parameters(torch.linspace(-1, 1, 60), m.parameters()),
        frozen_alias,
    ],
    ids=["parameter", "pre", "full", "observer", "old_observer", "one_buffer", "frozen_alias"],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_was_set_up_beforehand_counts(prepare):
    def make():
        prepare(module := chain())
        return module

    check_training(make)


@pytest.mark.parametrize("tie", [transposed, row])
def test_parameters_that_share_memory_are_one_variable(tie):
    tie(module := chain())
    model = ht.from_torch(module, (X,))
    executor = ht.Executor([ht.optim.SGDOptimizer(0.1).minimize(model.outputs[0].sum())], **NUMPY)
    executor.run(feed_dict=feeds_for(model, X))
    model.copy_to(untied := chain(), executor)
    module(X).sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    torch.testing.assert_close(untied.state_dict(), module.state_dict())


def test_parameters_that_overlap_are_refused():
    module, memory = chain(), torch.zeros(6)
    module.a.bias, module.b.bias = nn.Parameter(memory[:4]), nn.Parameter(memory[2:])
    with pytest.raises(ht.UnsupportedError, match="'b.bias' and 'a.bias' share a part"):
        ht.from_torch(module, (X,))


def test_a_hook_on_a_parameter_sees_its_whole_gradient():
    module = chain()
    module.a.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    model = ht.from_torch(module, (X,))
    weight = model.nodes["a.weight"]
    loss = model.outputs[0].sum() + model(model.inputs[0] * 2)[0].sum() + (weight**2).sum()
    (module(X).sum() + module(X * 2).sum() + (module.a.weight**2).sum()).backward()
    results, _ = run(ht.gradients(loss, [weight]), feeds_for(model, X), **NUMPY)
    assert_close(results, module.a.weight.grad, 1e-5)


@pytest.mark.parametrize("name", ["several_results", "hooks", "only_in_training"])
def test_own_gradients_of_a_called_and_pickled_model_to_the_second_order(name):
    module = layers(FORWARDS[name])
    model = pickle.loads(pickle.dumps(ht.from_torch(module, (X[:2],))))
    x = ht.placeholder_op("x")
    (slope,) = ht.gradients((model(x.reshape(-1, 4) * 0.5)[0] ** 2).mean(), [x])
    (bend,) = ht.gradients((slope**2).sum(), [model.nodes["a.weight"]])
    results, _ = run([slope, bend], {x: X.flatten().numpy()}, inference=False, **NUMPY)
    own = X.flatten().requires_grad_()
    (first,) = torch.autograd.grad(
        (module(own.view(-1, 4) * 0.5) ** 2).mean(), own, None, True, True
    )
    assert_close(results, [first, *torch.autograd.grad((first**2).sum(), module.a.weight)], 1e-5)


def test_a_hook_on_an_input_that_requires_a_gradient():
    def forward(m, x):
        if x.requires_grad:
            x.register_hook(torch.neg)
        return x * 2

    model = ht.from_torch(Net(forward), (X,))
    (slope,), _ = run(ht.gradients(model.outputs, model.inputs), feeds_for(model, X), **NUMPY)
    assert (slope == -2).all()


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad if grad.sum() > 0 else -grad)


class Spectral(Opaque):
    backward = staticmethod(lambda ctx, grad: torch.fft.fft(grad).real)


class Once(Opaque):
    backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: g * 2))


@pytest.mark.parametrize("function", [Opaque, Spectral, Once])
def test_a_gradient_that_cannot_be_traced_is_refused_but_the_values_are_there(function):
    model = ht.from_torch(nn.Sequential(Net(lambda _, x: function.apply(x) ** 2)), (X,))
    assert_close(run(model.outputs, feeds_for(model, X), **NUMPY)[0], X**2 * 4, 1e-6)
    with pytest.raises(ht.UnsupportedError, match=f"backward of {function.__name__} .in '0'"):
        (slope,) = ht.gradients(model.outputs, model.inputs)
        assert function is Once
        ht.gradients(slope, model.inputs)


def test_a_backward_pass_within_forward_is_refused():
    module = layers(lambda m, x: torch.autograd.grad(m.b(h := m.a(x)).sum(), h))
    with pytest.raises(ht.UnsupportedError, match="runs a backward pass.*test_torch_gradients.py"):
        ht.from_torch(module, (X,))


@pytest.mark.parametrize("training", [True, False])
def test_the_gradient_of_one_output_by_another(training):
    def forward(m, x):
        h = m.norm(m.a(x))
        h = h * h if m.training else h
        return h, h.clone(), m.b(h.tanh()) if m.training else m.c(h.sin())

    module = layers(forward, norm=nn.BatchNorm1d(4)).train(training)
    model = ht.from_torch(module, (X,))
    grads = ht.gradients(model.outputs[2].sum() + model.outputs[0].sum(), model.outputs[:2])
    results, _ = run(grads, feeds_for(model, X), inference=not training, **NUMPY)
    h, _, y = module(X)
    assert_close(results, [*torch.autograd.grad(y.sum() + h.sum(), h), h * 0], 1e-5)


def normed():
    body = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Sequential(nn.BatchNorm1d(4)))
    return layers(lambda m, x: m.norm(m.body(m.a(x))).tanh(), body=body, norm=nn.BatchNorm1d(4))


def test_a_part_in_eval_of_a_training_module_keeps_its_mode():
    def make():
        module = normed()
        module.body.eval()[2].train()
        return module

    _, executor = check_training(make)
    assert not executor.state_dict()["body.0.running_mean"].any()


def test_what_a_modules_own_train_freezes_is_not_trainable():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            self[0].a.requires_grad_(False)
            return super().train(mode)

    model, _ = check_training(lambda: Frozen(chain()))
    assert not model.nodes["0.a.weight"].trainable and model.nodes["0.b.weight"].trainable


def test_a_train_method_that_changes_weights_is_refused_and_undone():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 0 if mode else 1
            return super().train(mode)

    before = (module := Merging(4, 4)).weight.clone()
    with pytest.raises(ht.UnsupportedError, match="method changes 'weight'"):
        ht.from_torch(module, (X,))
    assert torch.equal(module.weight, before)


@pytest.mark.parametrize(
    "block", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_own_blocks_change_nothing(block):
    module = chain()
    with block():
        model = ht.from_torch(module, (X * 1,))
    grads = ht.gradients(model.outputs, [model.nodes["a.weight"]])
    module(X).sum().backward()
    assert_close(run(grads, feeds_for(model, X), **NUMPY)[0], module.a.weight.grad, 1e-5)


def test_a_block_that_turns_autocast_off_stays_in_float32():
    def forward(m, x):
        h = m.a(x)
        with torch.autocast("cpu", enabled=False):
            return h, m.b(h.float())

    module = layers(forward)
    with ht.autocast("bfloat16"):
        model = ht.from_torch(module, (X,))
    (h, y), _ = run(model.outputs, feeds_for(model, X), **NUMPY)
    assert h.dtype.name == "bfloat16"
    assert_close([y], module.b(torch.tensor(h.astype("float32"))), 1e-6)


def test_a_block_that_turns_autocast_on_rounds_the_operands():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            m.calls += 1
            products = F.linear(x, m.weight), torch.einsum("ij,kj->ik", x, m.weight)
            return [y.float() for y in products], F.mse_loss(products[0], x[:, :1])

    module, x = (
        Net(forward, weight=nn.Parameter(torch.tensor([[1.0, -1]]))),
        X[:, :2].abs() / 999 + 1,
    )
    module.register_buffer("calls", torch.tensor(0))
    model = ht.from_torch(module, (x,))
    results, executor = run(model.outputs, feeds_for(model, x), **NUMPY)
    assert_close(results, module(x), 1e-6)
    assert not results[0].any() and executor.state_dict()["calls"] == 1
