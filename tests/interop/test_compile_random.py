"""Random functions of views, writes and ops that we lack, compiled and run as they are."""

import random

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")

from compile_checks import assert_same, compiled, runs_of_ours, start_afresh  # noqa: E402

from hetu_bn.backends import registry  # noqa: E402

pytestmark = pytest.mark.slow
# Each keeps the shape. None saves a tensor for its gradient, so any may be written to later.
STATEMENTS = [
    *["{new} = {a} + {b}", "{new} = {a} * 0.5", "{new} = {a} - {b}.mean(0)", "{new} = {a}.clone()"],
    *["{new} = {a}.t()", "{new} = {a}[:]", "{new} = {a}.contiguous()", "{new} = {a}.detach()"],
    *[
        "{new} = {a}.float()",
        "{new} = {a}.flatten().view({a}.shape)",
        "{new} = {a}.unbind()[0] + {b}",
    ],
    *["{new} = torch.cat({a}.chunk(2)[::-1])", "{new} = {a}.clone().sin() * {b}.clone()"],
    *["{new} = {a}.mul_(0.5)", "{a} += {b} * 0.5", "{a}[1:3] = {b}[4] * 2", "{a}[0].neg_()"],
    *[
        "{a}.data.add_(1)",
        "with torch.no_grad(): {a}.sub_(1)",
        "with torch.no_grad(): {new} = -{a}",
    ],
    *["{new} = torch.special.i0({a} * 0.01)", "{new} = {a}.as_strided({a}.shape, {a}.stride())"],
    "torch._dynamo.graph_break()",
]


def random_function(rng):
    names, lines = ["x", "y"], ["z = x + y"]
    names.append("z")
    for index in range(14):
        # The latest tensors most often, which makes long chains.
        a, b = (names[int(len(names) * rng.random() ** 0.4)] for _ in range(2))
        lines.append((statement := rng.choice(STATEMENTS)).format(new=f"t{index}", a=a, b=b))
        if "{new}" in statement:
            names.append(f"t{index}")
    lines.append(f"return {', '.join([*rng.sample(names, 3), names[-1]])}")
    exec(source := "\n    ".join(["def function(x, y):", *lines]), scope := {"torch": torch})
    return scope["function"], source


def outcome(function):
    torch.manual_seed(0)
    leaves = [torch.randn(64, 64, requires_grad=True) for _ in range(2)]
    inputs = leaves[0] * 1, leaves[1].t() * 1
    results = function(*inputs)
    tracked = [y for y in results if y.requires_grad]
    loss = sum(((y * torch.randn(64, 64)).sum() for y in tracked), leaves[0].sum())
    grads = torch.autograd.grad(loss, [*leaves, *tracked], materialize_grads=True)
    memory = [x.untyped_storage().data_ptr() for x in (*inputs, *results)]
    facts = [(y.requires_grad, y.stride()) for y in results], [*map(memory.index, memory)]
    return [x.detach() for x in (*inputs, *results, *grads)], facts


@pytest.mark.parametrize("seed", range(4))
def test_values_gradients_layouts_and_sharing_are_pytorchs(seed, monkeypatch):
    monkeypatch.setattr(registry, "DEFAULTS", {"numpy": "cpu"})  # which compiles no kernels
    rng, ours = random.Random(seed), 0
    for _ in range(10):
        function, source = random_function(rng)
        try:
            want = outcome(function)
        except RuntimeError:  # such as a write to a view that was made without gradients
            continue
        start_afresh()
        print(source)
        assert_same(outcome(compiled(function)), want, 1e-4)
        ours += runs_of_ours()
    assert ours > 10
