"""Our CUDA C under NVRTC, which needs no GPU, and a dry run of the real CuPy."""

import contextlib
import importlib
import json
import re
import subprocess
import sys
import warnings
from pathlib import Path

import cuda_on_cpu
import ml_dtypes
import numpy as np
import pytest
from batch_norm_cases import Layer, Target, normal
from known_answers import CASES
from support import built, slots

import hetu_bn as ht
from gpu_links.kernels import adaptive_pooling, compiler, sort, take
from gpu_links.kernels.render import Variant, render
from hetu_bn.kernels import ir
from hetu_bn.kernels.program import Program, Store
from hetu_bn.kernels.take import Move

TYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]


def every_kind_of_kernel(dtype):
    """Nodes and feeds that need each form of the rendered code."""
    (x, mask), feeds = slots(normal(4, 8, 12).astype(dtype), np.ones((4, 1, 12), np.int8))
    scale = ht.init.ones((8,), dtype=dtype)
    y = ht.gelu_op(ht.batch_normalization_op(x, scale, None, mask=mask))
    y = ht.dropout_op(ht.softmax_op(ht.concatenate_op([y, x**x], 1)), 0.5)
    y = ht.batch_normalization_op(ht.tanh_op(y), None, None, data_format="NHWC")
    (dx,) = ht.gradients(y * y, [x])
    loss = ht.reduce_sum_op(ht.log_op(ht.abs_op(dx)) * (ht.cast_op(x, np.int32) > 0), None)
    return [ht.optim.AdamOptimizer(amsgrad=True).minimize(loss)], feeds


@pytest.fixture
def nvrtc():
    binding = pytest.importorskip("cupy_backends.cuda.libs.nvrtc", reason="needs CuPy")
    try:
        binding.getVersion()
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"needs NVRTC: {error}")
    return binding


def compiled(nvrtc, source, options):
    """The PTX, and what the compiler said."""
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        return nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "architecture"), [*zip(TYPES, ["sm_80", "sm_90"] * 2, strict=True)]
)
def test_nvrtc_compiles_every_kind_of_kernel(nvrtc, simulated, monkeypatch, dtype, architecture):
    arguments = {}

    def record(source, name, options):
        return lambda grid, block, addresses, nbytes: arguments.update({source: nbytes})

    monkeypatch.setattr(cuda_on_cpu, "kernel", record)
    nodes, feeds = every_kind_of_kernel(dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # nothing is computed
        ht.Executor(nodes, ctx=ht.gpu(0)).run(feed_dict=feeds)
        ht.empty((1,), ht.gpu(0)).asnumpy()
    assert len(arguments) > 10
    for source, nbytes in arguments.items():
        options = [*compiler.OPTIONS, f"-arch={architecture}", "-ftz=true"]
        ptx, log = compiled(nvrtc, source, options)
        assert "warning" not in log
        # Arrays in local memory, or a wrong idea of the argument's size, would not show on the CPU.
        assert ".local" not in ptx
        assert re.findall(r"\.b8 run_param_0\[(\d+)\]", ptx) == [str(nbytes)]
        if "load<float32, DENSE>" in source:
            assert re.search(r"ld(\.global)?\.v4", ptx)
        if "store<float32, DENSE>" in source:
            assert re.search(r"st\.global\S*\.v4", ptx)


@pytest.mark.slow
def test_nvrtc_compiles_every_op(nvrtc, simulated, monkeypatch):
    """g++ knows functions and conversions that CUDA lacks. Only PTX is made, which is quicker."""
    sources = set()
    monkeypatch.setattr(cuda_on_cpu, "kernel", lambda text, *_: sources.add(text) or (lambda *_: 0))
    for index, case in enumerate(CASES):
        node, feeds, _, _ = built(case, TYPES[index % len(TYPES)])
        # Nothing is computed, so the checks of indices and statistics read NaN.
        with contextlib.suppress(ht.LabelError), warnings.catch_warnings(action="ignore"):
            ht.Executor([node], ctx=ht.gpu(0)).run(feed_dict=feeds, inference=False)
    moves = [("add", "float32", 4), ("add", "float64", 0, True), ("put", "bfloat16")]
    sources.update(take.source(Move(*move)) for move in moves)
    sources.update(map(sort.source, ["bfloat16", "float64", "int64", "bool"]))
    sources.update(adaptive_pooling.source("bfloat16", "bfloat16", flag) for flag in (False, True))
    assert len(sources) > 80
    for source in sources:
        program = nvrtc.createProgram(source, "kernel.cu", [], [])
        with contextlib.suppress(nvrtc.NVRTCError):
            nvrtc.compileProgram(program, [*compiler.OPTIONS, "-arch=compute_80"])
        assert nvrtc.getProgramLog(program) == "" and "run" in nvrtc.getPTX(program).decode()
        nvrtc.destroyProgram(program)


def test_the_simulation_notices_a_missing_barrier(simulated, monkeypatch):
    build = cuda_on_cpu.kernel

    def sabotaged(source, name, options):
        return build(source.replace("__syncthreads();", ";"), name, options)

    monkeypatch.setattr(cuda_on_cpu, "kernel", sabotaged)
    with pytest.raises((AssertionError, ht.BatchNormWarning)):
        Layer(Target({"ctx": ht.gpu(0)}, {"cupy"}), normal(700, 128)).check()


@pytest.mark.parametrize("flag", ["PLANES", "WIDTH", "OPERANDS", "BATCH_LOOPS", "OUTER_LOOPS"])
def test_a_misspelt_flag_does_not_compile(nvrtc, flag):
    variant = Variant(True, ((0, "dense"), (1, "dense")), 1, 1, 4)
    source = render(Program([Store(1, ir.load(0, "float32"))]), variant)
    misspelt = source.replace(f"#define {flag} ", f"#define {flag}_ ")
    with pytest.raises(pytest.fail.Exception, match=f'"{flag}" is undefined'):
        compiled(nvrtc, misspelt, [*compiler.OPTIONS, "-arch=sm_90"])


def test_no_source_tests_a_flag_in_the_preprocessor():
    """There, a name that nobody defined counts as 0."""
    files = Path(compiler.__file__).parent.glob("*.cu*")
    tests = {line for file in files for line in re.findall(r"#\s*(?:el)?if.*", file.read_text())}
    assert tests == {"#ifdef __CUDA_ARCH__"}


@pytest.fixture
def dry_run(nvrtc):
    """Runs a script of this folder, and returns what it prints."""
    if reason := cuda_on_cpu.why_unusable():
        pytest.skip(reason)
    if importlib.import_module("cupy").__version__ != "14.2.0":
        pytest.skip("the dry run replaces internals that are known for CuPy 14.2.0")
    return lambda script, *arguments: subprocess.check_output(
        [sys.executable, Path(__file__).with_name(script), *arguments], text=True
    )


@pytest.mark.slow
def test_the_real_cupy_takes_every_call(dry_run):
    assert "CuPy took every call" in dry_run("dry_run_cupy.py")


def assert_on_the_fast_paths(step):
    assert (step["references"], step["waits"]) == ([], 0)
    # CuPy itself only gathers batch norm's warnings and copies small feeds and results.
    assert all(re.match("cupy_(concatenate|copy__)", name) for name in step["CuPy's kernels"])
    assert set(step["products"]) <= {step["dtype"]}
    assert step["convolutions"] > 20
    assert step["on tensor cores"] == step["convolutions"] * (step["dtype"] == "bfloat16")


def test_a_resnet_50_step_takes_few_launches(dry_run):
    full, mixed = map(json.loads, dry_run("count_launches.py", "ResNet-50").splitlines())
    assert_on_the_fast_paths(full), assert_on_the_fast_paths(mixed)
    assert 400 < full["launches"] <= 550 and 400 < mixed["launches"] <= 650


@pytest.mark.slow
def test_no_network_needs_a_numpy_reference(dry_run):
    steps = [*map(json.loads, dry_run("count_launches.py").splitlines())]
    assert {"MobileNetV2", "EfficientNet-B0", "U-Net"} < {step["network"] for step in steps}
    for step in steps:
        assert_on_the_fast_paths(step)
