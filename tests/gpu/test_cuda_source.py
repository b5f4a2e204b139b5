"""Our CUDA C under NVRTC, which needs no GPU, and a dry run of the real CuPy."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import cuda_on_cpu
import pytest
from batch_norm_cases import Layer, Target, normal

import hetu_bn as ht
from gpu_links.kernels import launch

FILES = sorted(path.name for path in Path(launch.__file__).parent.glob("*.cu"))
EVERYTHING = {name.lower(): True for file in FILES for name in launch.flag_names(file)}
COMMON = dict.fromkeys(("has_relu", "is_training", "has_ddx", "has_grad_x", "has_grad_dy"), True)
# Every type, both widths, both tilings and both values of each flag, for each architecture.
VARIANTS = [
    ("float32", 4, {**COMMON, "planes": True}),
    ("float16", 4, COMMON),
    ("bfloat16", 1, {}),
    ("float64", 2, {**EVERYTHING, "is_inverted": False}),
    ("float32", 4, {**EVERYTHING, "planes": False}),
]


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


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("file", FILES)
def test_nvrtc_compiles_every_kernel(nvrtc, file, architecture):
    source = launch.source(file)
    for element, width, flags in VARIANTS:
        options = [*launch.options(file, element, width, flags), f"-arch={architecture}"]
        ptx, log = compiled(nvrtc, source, [*options, "-ftz=true"])
        assert "warning" not in log
        kernels = re.findall(r"^KERNEL (\w+)", source, re.MULTILINE)
        assert sorted(re.findall(r"\.entry (\w+)", ptx)) == sorted(kernels)
        # Arrays in local memory, or a wrong idea of the argument's size, would not show on the CPU.
        assert ".local" not in ptx
        names = re.findall(r"^struct (Tiling|Job) ", source, re.MULTILINE)
        sizes = {str(launch.struct(file, name, {}).nbytes) for name in names}
        assert set(re.findall(r"\.b8 \w+_param_\d\[(\d+)\]", ptx)) == sizes
        if "Tiling" in names and width == 4:
            (apply,) = re.findall(r"\.entry apply.*", ptx, re.DOTALL)
            assert re.search(r"ld\.global\.v4", apply)
            assert all(".v" in store for store in re.findall(r"st\.global\S*", apply))


def test_the_simulation_notices_a_missing_barrier(simulated, monkeypatch):
    build = cuda_on_cpu.kernel

    def sabotaged(source, name, options):
        return build(source.replace("__syncthreads();", ""), name, options)

    monkeypatch.setattr(cuda_on_cpu, "kernel", sabotaged)
    with pytest.raises((AssertionError, ht.BatchNormWarning)):
        Layer(Target({"ctx": ht.gpu(0)}, {"cupy"}), normal(700, 128)).check()


def test_the_real_cupy_takes_every_call(nvrtc):
    if reason := cuda_on_cpu.why_unusable():
        pytest.skip(reason)
    if importlib.import_module("cupy").__version__ != "14.2.0":
        pytest.skip("the dry run replaces internals that are known for CuPy 14.2.0")
    command = [sys.executable, Path(__file__).with_name("dry_run_cupy.py")]
    subprocess.run(command, check=True)
