"""`torch.compile` with our back end: training loops, sizes, and what stays with PyTorch."""

import subprocess
import sys

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")

from compile_checks import (  # noqa: E402
    Net,
    check,
    compiled,
    images,
    left_to_pytorch,
    parts,
    runs_of_ours,
    start_afresh,
)
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from hetu_bn.core.errors import BackendWarning  # noqa: E402
from hetu_bn.interop.pytorch.compile import compile_report, partition, program, report  # noqa: E402
from hetu_bn.planner.pipeline import make_plan  # noqa: E402

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    start_afresh()


def plans_made(monkeypatch):
    def make(*args):
        plans.append(make_plan(*args))
        return plans[-1]

    plans = []
    monkeypatch.setattr(program, "make_plan", make)
    return plans


def test_it_is_found_by_name_and_needs_no_compiler(tmp_path):
    script = """
import sys, torch
module = torch.nn.BatchNorm2d(8)
assert "hetu_bn" not in sys.modules
torch.compile(module, backend="hetu_bn")(torch.randn(4, 8, 8, 8))
assert module.running_mean.any()
from hetu_bn import compile_report
print(compile_report())
"""
    command = [sys.executable, "-c", f"import os; os.environ.update(PATH='', CXX='none')\n{script}"]
    assert " hetu_bn " in subprocess.check_output(command, text=True)


def test_the_example_learns():
    import torch_compile

    assert torch_compile.main() >= 0.97
    assert runs_of_ours() == 6 * 24 and left_to_pytorch() == {}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_training_loop_step_for_step(layout):
    def loop(module, run):
        optimizer = torch.optim.SGD(module.parameters(), 0.1, 0.9, weight_decay=0.01)
        for _ in range(4):
            module.train()
            optimizer.zero_grad()
            x = images().contiguous(memory_format=layout)
            loss = F.cross_entropy(run(x), torch.randint(4, (4,)))
            loss.backward()
            optimizer.step()
            module.eval()
            with torch.no_grad():
                yield loss, run(x), module.state_dict()
            yield [x.grad.stride() for x in module.parameters()]

    assert check(Net().to(memory_format=layout), loop) == {}
    assert runs_of_ours() == 8


def test_the_layers_fuse_in_both_passes(monkeypatch):
    plans = plans_made(monkeypatch)
    compiled(Net())(images()).sum().backward()
    (plan,) = plans
    steps = [step for step in plan.steps if step.op_type.startswith(("Relu", "BatchNorm"))]
    assert [step.op_type for step in steps] == ["BatchNormOp"] * 2 + ["BatchNormGradientOp"] * 2
    assert {step.backend for step in steps} == {"numba"}


def test_weights_that_are_written_between_calls():
    def script(module, run):
        module.eval()
        with torch.inference_mode():
            yield run(x := images())
        for tensor in module.state_dict().values():
            tensor.data.mul_(2)
        with torch.inference_mode():
            yield run(x)
        module.second[0].weight.data = torch.randn(8, 8, 3, 3)
        with torch.inference_mode():
            yield run(x)

    check(Net(), script)


def test_one_graph_serves_several_modules():
    def script(module, run):
        for each in module:
            y = (each if run is module else compiled(each))(images())
            y.square().sum().backward()
            yield y

    check(nn.ModuleList([Net(), Net()]), script)
    assert len(report._graphs) == 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_that_change(dynamic):
    def flat(net, x):
        rows = x.flatten(2) / x.shape[2] ** 0.5
        return rows.digamma().isnan().view(x.shape) + rows.view(x.size())[:, :, : x.size(2)]

    def script(module, run):
        for sizes in [(4, 10, 10), (3, 10, 10), (5, 11, 12), (2, 9, 13), (6, 12, 7), (7, 8, 8)]:
            y = run(images(*sizes))
            y.square().sum().backward()
            yield y

    check(Net(flat), script, dynamic=dynamic)
    assert len(report._graphs) <= 3


def test_square_images_whose_size_changes():
    def script(module, run):
        for size in 8, 9, 10:
            yield run(images(4, size, size))

    net = Net(lambda net, x: (x.flatten(2) / x[0, 0].numel()).view_as(x))
    assert check(net, script, dynamic=True) == {}


def test_many_kinds_of_size_never_leave_it_to_pytorch():
    def script(module, run):
        for sizes in [(4, 10, 10), (3, 10, 10), (1, 10, 10), (5, 9, 12), (17, 8, 8), (1, 7, 9)]:
            for training in True, False:
                module.train(training)
                with torch.set_grad_enabled(training):
                    yield run(images(*sizes))

    check(Net(), script)
    assert runs_of_ours() == 12 and len(report._graphs) > 8


def test_statistics_take_a_batch_with_nan_as_pytorch_does():
    def script(module, run):
        x = torch.randn(4, 8, 8, 8)
        x[0, 1, 0, 0] = torch.nan
        yield run(x)

    check(nn.BatchNorm2d(8), script)


@pytest.mark.parametrize(
    "settings", [{"affine": False, "momentum": 0.3}, {"track_running_stats": False}]
)
def test_kinds_of_batch_norm(settings):
    check(Net(lambda net, x: net.norm(x), norm=nn.BatchNorm2d(8, **settings)))


def test_a_layer_that_is_used_twice_and_statistics_that_are_read():
    def between(net, x):
        before = net.second[1].running_var.view(-1, 1, 1)
        x = net.second(x + before.clone())
        return x + before

    check(Net(between))


def test_a_batch_norm_whose_result_is_dropped_still_counts():
    check(Net(lambda net, x: [net.norm(x), x][1], norm=nn.BatchNorm2d(8)))


def test_autocast():
    def script(module, run):
        with torch.autocast("cpu"):
            y = run(images())
        y.mul_(2).float().square().sum().backward()
        yield y

    def in_float32(net, x):
        with torch.autocast("cpu", enabled=False):
            return net.conv(x.float())

    left = check(Net(in_float32, conv=nn.Conv2d(8, 8, 3, padding=1, bias=False)), script, 0.1)
    assert set(left) == {"_enter_autocast", "_exit_autocast"}


def test_random_ops_follow_the_seed_and_their_gradients_the_draw():
    run, x = compiled(lambda x: F.dropout(x, 0.25)), torch.ones(100, 100, requires_grad=True)
    torch.manual_seed(5)
    first, second = run(x), run(x)
    torch.manual_seed(5)
    assert run(x).equal(first) and not second.equal(first)
    assert 0.22 < (first == 0).float().mean() < 0.28
    for again in False, True:
        (grad,) = torch.autograd.grad(first.sum(), x, retain_graph=True, create_graph=again)
        assert grad.equal(first)
    assert runs_of_ours() == 3


def test_literals_logging_and_attention_end_no_segment():
    def between(net, x):
        torch._C._log_api_usage_once("as torchvision's ops do")
        rows = (x * torch.tensor(0.5)).flatten(2).mT
        return net.attention(rows, rows, rows)[0].mT.view_as(x)

    attention = nn.MultiheadAttention(8, 2, bias=False, batch_first=True)
    assert check(Net(between, attention=attention)) == {} and runs_of_ours() == 1


def test_what_we_lack_stays_with_pytorch():
    def between(net, x):
        x = x + torch.fft.fft(x).real + torch.rand(8, 1, 1, generator=None).floor()
        torch._dynamo.graph_break()
        return x + net.table(torch.tensor([1]))[..., None, None] + (x.abs() + 1).lgamma()

    left = check(Net(between, table=nn.Embedding(3, 8, sparse=True)))
    assert left["fft_fft"] == "torch.complex64 is not supported"
    assert (left["lgamma"], left["embedding"]) == ("unsupported op", "its gradient is sparse")
    text = " ".join(compile_report().split())
    assert "lgamma unsupported op test_compile.py:" in text and "graph break" in text


def test_a_number_or_another_tensors_size_that_changes_makes_no_new_plan(monkeypatch):
    plans = plans_made(monkeypatch)

    class Scaled(Net):
        def forward(self, x, factor, offset, boxes):
            return self.first(x) * factor + offset + boxes.lgamma().sum()

    def script(module, run):
        for count in range(2, 8):
            yield run(images(), 0.1 * count, count, torch.rand(count, 4))

    check(Scaled(), script)
    assert len(plans) == 2


def test_results_keep_their_layout_and_share_memory_as_in_pytorch():
    class Sharing(Net):
        def forward(self, x):
            y = self.features(x)
            x[0].mul_(2)
            return y, y[:, 1:3].transpose(2, 3), y.clone(), x[1], y.permute(0, 2, 3, 1) * 2

    def script(module, run):
        results = run(x := images())
        yield x, [each.stride() for each in results]
        with torch.no_grad():
            for each in results:
                each.add_(1)
                yield x, results

    check(Sharing(), script)


def test_writes_through_views():
    def between(net, x):
        y = x.clone()
        part = y[:, :4]
        y[0] = 1
        part *= x[:, 4:]
        y.detach()[1].mul_(2)
        z = part.lgamma().isinf()
        part.masked_fill_(z, 3).add_(1)
        wide = y * 2
        wide.unsqueeze_(0)
        return wide[0] + y

    check(Net(between))


def test_inputs_with_gaps_and_empty_ones():
    def script(module, run):
        module.eval()
        for x in images(4, 20, 10)[:, :, ::2], images(1).expand(4, -1, -1, -1), images(0):
            with torch.no_grad():
                yield run(x)

    assert set(check(Net(), script, layers_are_ours=False).values()) == {"a tensor is empty"}


def test_an_input_can_still_be_resized():
    with torch.no_grad():
        compiled(Net())(x := images())
    assert runs_of_ours() and x.resize_(1000, 1000).shape == (1000, 1000)


@pytest.mark.parametrize("label", [-1, 4])
def test_a_bad_label_raises_pytorchs_error(label):
    net = Net()
    run = compiled(lambda x, y: F.cross_entropy(net(x), y))
    run(images(), torch.tensor([0, 1, 2, 3]))
    with pytest.raises(IndexError, match="out of bounds"):
        run(images(), torch.tensor([0, 1, 2, label]))
    assert runs_of_ours() == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, zeros: F.binary_cross_entropy(x + 1, x),
        lambda x, zeros: x.index_select(0, zeros - 1),
        lambda x, zeros: (zeros + 1) // zeros,
        lambda x, zeros: torch.bernoulli(x + 1),
        lambda x, zeros: torch.normal(x, x - 1),
    ],
)
def test_values_that_pytorch_refuses_are_refused(function):
    arguments = torch.rand(5000), torch.zeros(5000, dtype=torch.int64)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        function(*arguments)
    with pytest.raises(eager.type) as caught:
        compiled(function)(*arguments)
    assert str(caught.value) == str(eager.value)


def test_threads_are_pytorchs(monkeypatch):
    plans = plans_made(monkeypatch)
    run, before = compiled(Net()), torch.get_num_threads()
    try:
        for count in 1, 2:
            torch.set_num_threads(count)
            run(images()).sum().backward()
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)
    assert [plan.options.threads for plan in plans] == [1, 2]


def test_another_device_stays_with_pytorch_with_one_warning():
    partition._warn_about_device.cache_clear()
    run = compiled(Net().to("meta"))
    with pytest.warns(BackendWarning, match="tensors on meta stay with PyTorch") as caught:
        assert [run(images(n).to("meta")).shape for n in (2, 3)] == [(2, 4), (3, 4)]
    assert sum(each.category is BackendWarning for each in caught) == 1
    assert not runs_of_ours() and parts()


def test_inductors_settings_are_ignored_with_a_warning():
    with pytest.warns(BackendWarning, match="ignores the mode"):
        compiled(Net(), mode="max-autotune")(images())
    assert runs_of_ours() == 1
