"""`torch.compile` with our back end: all the ways in which a script may use autograd."""

import gc
import weakref

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")

from compile_checks import Net, check, compiled, images, start_afresh, step  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from hetu_bn.core.errors import UnsupportedError  # noqa: E402
from hetu_bn.runtime import halves  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    start_afresh()


def test_several_forward_passes_and_a_retained_graph():
    def script(module, run):
        first, second, third = (run(images()) for _ in range(3))
        (first * second).sum().backward(retain_graph=True)
        yield first, second, [x.grad for x in module.parameters()]
        run(images()).sum().backward()
        (first.square() + third.add_(1).square()).sum().backward()

    check(Net(), script)


def test_a_backward_pass_that_is_interrupted_can_be_repeated(monkeypatch):
    def interrupted(self, half, *args):
        run_half(self, half, *args)
        monkeypatch.undo()
        raise KeyboardInterrupt

    def script(module, run):
        y, grad = run(images()), torch.randn(4, 4)
        if run is not module:
            monkeypatch.setattr(halves.BoundHalves, "run", interrupted)
            with pytest.raises(KeyboardInterrupt):
                y.backward(grad)
        yield y.backward(grad)

    run_half = halves.BoundHalves.run
    check(Net(), script)


def test_memory_is_recycled_and_a_freed_graph_is_an_error():
    run = compiled(Net())
    for _ in range(2):
        loss = run(images()).sum()
        loss.backward()
        blocks = [weakref.ref(block) for block, _ in halves._blocks]
    run(images())  # dropped with no backward pass
    run(images())
    assert [ref() for ref in blocks] and all(ref() is not None for ref in blocks)
    assert len(halves._blocks) == len(blocks)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    loss = compiled(net := Net())(images()).sum()
    with torch.no_grad():
        net.second[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_module_is_not_kept_alive():
    compiled(net := Net())(images()).sum().backward()
    weight = weakref.ref(net.head.weight)
    del net
    gc.collect()
    assert weight() is None


def test_a_wgan_with_gradient_penalty():
    def block(layer, channels):
        return layer, nn.BatchNorm2d(channels), nn.LeakyReLU(0.2, True)

    generator = nn.Sequential(
        *block(nn.ConvTranspose2d(6, 8, 4, bias=False), 8),
        nn.ConvTranspose2d(8, 3, 4, 2),
        nn.Tanh(),
    )
    critic = nn.Sequential(
        *block(nn.Conv2d(3, 8, 4, 2, bias=False), 8), nn.Conv2d(8, 1, 4), nn.Flatten(0)
    )

    def script(module, run):
        generate, judge = module if run is module else map(compiled, module)
        optimizers = [torch.optim.SGD(each.parameters(), 0.01, 0.5) for each in module]
        for _ in range(3):
            real, fake, share = images(), generate(torch.randn(4, 6, 1, 1)), torch.rand(4, 1, 1, 1)
            mixed = torch.lerp(real, fake.detach(), share).requires_grad_()
            (slope,) = torch.autograd.grad(judge(mixed).sum(), mixed, create_graph=True)
            penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
            optimizers[1].zero_grad()
            (judge(fake.detach()).mean() - judge(real).mean() + 10 * penalty).backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            (-judge(fake).mean()).backward()
            optimizers[0].step()
            yield penalty, module.state_dict()

    assert check(nn.ModuleList([generator, critic]), script) == {}
    plans = [plan for each in halves._everyone for plan in each.plans]
    steps = [step for plan in plans for step in plan.steps]
    assert {s.backend for s in steps if s.op_type == "BatchNormDoubleGradientOp"} == {"numba"}


def test_a_third_derivative_and_one_by_the_weights():
    def script(module, run):
        y = run(x := torch.randn(5, 4).requires_grad_()).square().sum()
        for _ in range(2):
            grads = torch.autograd.grad(y, [x, module[0].weight], create_graph=True)
            y = sum(grad.square().sum() for grad in grads)
            yield grads
        y.backward()

    check(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), script)


def test_frozen_parts():
    def without_gradient(net, x):
        with torch.no_grad():
            gate = net.norm(x)
        return x * gate + x.detach()

    net = Net(without_gradient, norm=nn.BatchNorm2d(8))
    net.first.eval()
    net.second[0].requires_grad_(False)
    check(net)


def test_an_output_that_is_not_used_gives_its_weights_no_gradient():
    class TwoHeads(Net):
        def forward(self, x):
            y = self.features(x).mean((2, 3))
            return self.head(y), self.other(y), y.detach() * 2, y.argmax(1), y.sign()

    def script(module, run):
        for used in [0], [0], [1], [0, 1], [4]:
            module.zero_grad()
            outputs = run(images())
            sum(outputs[index].square().sum() for index in used).backward()
            yield [y.requires_grad for y in outputs], [x.grad for x in module.parameters()]

    check(TwoHeads(other=nn.Linear(8, 4)), script)


def test_hooks():
    def script(module, run):
        kept = []
        module.first.register_forward_hook(lambda layer, inputs, y: kept.append(y))
        module.second.register_forward_pre_hook(lambda layer, inputs: inputs[0] * 2)
        module.head.weight.register_hook(lambda grad: grad * 3)
        y = run(images())
        kept[0].register_hook(lambda grad: grad.clamp(-0.001, 0.001))
        kept[0].retain_grad()
        yield torch.autograd.grad(y[:, 0].sum(), kept[0], retain_graph=True)
        y.square().sum().backward()
        yield kept[0], kept[0].grad

    check(Net(), script)


def test_hooks_that_come_and_go_between_calls():
    def script(module, run):
        yield from step(module, run)
        handles = [
            module.first.register_forward_hook(lambda layer, inputs, y: y * y),
            module.second[0].register_full_backward_hook(lambda layer, grads, _: (grads[0] * 2,)),
        ]
        yield from step(module, run)
        for handle in handles:
            handle.remove()
        yield from step(module, run)

    check(Net(), script, layers_are_ours=False)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


def hooked(net, x):
    x.register_hook(lambda grad: grad * 3)
    return x


@pytest.mark.parametrize("between", [lambda net, x: Reversed.apply(x), hooked])
def test_a_gradient_of_the_users_own(between):
    check(Net(between))


def test_buffers_that_change_before_the_backward_pass():
    def between(net, x):
        y = net.conv(x) * net.queue.clone()
        with torch.no_grad():
            net.queue.add_(1)
        return y

    def script(module, run):
        (run(images()) * run(images())).sum().backward()
        yield from ()

    conv = nn.utils.spectral_norm(nn.Conv2d(8, 8, 3, padding=1, bias=False))
    check(Net(between, conv=conv, queue=nn.Buffer(torch.rand(8, 1, 1))), script)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_it(reentrant):
    def script(module, run):
        y = checkpoint(run, x := images().requires_grad_(), use_reentrant=reentrant)
        y.square().sum().backward()
        yield y, x.grad

    check(Net(), script)


def test_checkpoints_whose_outputs_are_used_in_turn():
    class TwoResults(Net):
        def forward(self, x):
            y = self.first(x)
            return self.second(y), y * y

    def script(module, run):
        results = [checkpoint(run, images(), use_reentrant=False) for _ in range(3)]
        for outputs, used in zip(results, [1, 0, 1], strict=True):
            (outputs[used] * torch.randn(4, 8, 8, 8)).sum().backward()
        yield results

    check(TwoResults(), script)


def test_a_checkpoint_inside_it_stays_with_pytorch():
    def between(net, x):
        return checkpoint(net.conv, x, use_reentrant=False)

    left = check(Net(between, conv=nn.Conv2d(8, 8, 1, bias=False)), layers_are_ours=False)
    assert set(left.values()) == {"it calls other code"}


def test_a_backward_pass_that_brings_no_gradient():
    class Stop(Reversed):
        @staticmethod
        def backward(ctx, grad):
            return None

    def script(module, run):
        Stop.apply(run(images())).sum().backward()
        yield from ()

    check(Net(), script)


def test_gradients_that_are_sparse_or_only_marked_as_zeros():
    def script(module, run):
        run(images()).sgn().sum().backward()
        y, rows = run(images()), torch.tensor([1, 1, 3])
        nn.functional.embedding(rows, y, sparse=run is not module).square().sum().backward()
        yield y

    check(Net(), script)


def test_batched_gradients_are_refused_in_words():
    with pytest.raises(UnsupportedError, match="no batched gradients"):
        torch.autograd.functional.jacobian(compiled(Net()), images(), vectorize=True)


def test_a_whole_step_that_is_compiled():
    def train(module, x):
        loss = module(x).square().sum()
        loss.backward()
        return loss

    def script(module, run):
        yield (train if run is module else compiled(train))(module, images())

    check(Net(), script)


def test_transforms_and_forward_mode_stay_with_pytorch():
    net, x = Net().eval(), images()
    transformed = torch.func.grad(lambda x: net(x).sum())
    torch.testing.assert_close(compiled(transformed)(x), transformed(x))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, images())
        want, got = (torch.autograd.forward_ad.unpack_dual(f(dual)) for f in (net, compiled(net)))
    torch.testing.assert_close(got.tangent, want.tangent)
