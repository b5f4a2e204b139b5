"""Our CUDA C under NVRTC, which needs no GPU, and our stand-in for CuPy beside the real one."""

import inspect
import re
from pathlib import Path

import cuda_on_cpu
import numpy as np
import pytest
from batch_norm_cases import Layer, Target, normal
from support import run
from test_ops import built

import hetu_bn as ht
from gpu_links.kernels import launch
from hetu_bn.testing.cases import CASES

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


def test_cupy_has_what_the_stand_in_has():
    cupy = pytest.importorskip("cupy")
    import fake_cupy
    from cupyx.scipy import special

    from hetu_bn.backends.cupy import reference

    for path in ["cuda", "cuda.memory", "cuda.runtime", "_core"]:
        real, fake = (eval(f"module.{path}", {"module": module}) for module in (cupy, fake_cupy))
        assert [name for name in vars(fake) if not hasattr(real, name)] == []
    assert isinstance(special.erfc, cupy.ufunc)
    linalg = cupy._core._routines_linalg
    assert (linalg.COMPUTE_TYPE_DEFAULT, linalg.COMPUTE_TYPE_TF32) == (
        reference.FULL_PRECISION,
        reference.TF32,
    )
    assert cupy._core.get_compute_type(np.dtype(np.float32)) in (1, 7)


def test_cupy_takes_every_numpy_call_of_the_references(request):
    """NumPy hands each call to CuPy's function of the same name, which may lack an argument."""
    cupy = pytest.importorskip("cupy")
    simulated = request.getfixturevalue("simulated")
    for case in CASES:
        node, feeds, _, _ = built(case, np.float16 if "conv" in case.name else np.float32)
        first = ht.gradients(node**3, list(feeds))
        run([node, *ht.gradients(first, list(feeds))], feeds, ctx=ht.gpu(0), backends=["cupy"])
    assert len(simulated.cupy.calls_seen) > 30
    for name, count, keywords in simulated.cupy.calls_seen:
        function = getattr(cupy, name)
        if inspect.isfunction(function):
            inspect.signature(function).bind(*[None] * count, **dict.fromkeys(keywords))
        else:
            assert isinstance(function, cupy.ufunc) or name == "matmul", name
