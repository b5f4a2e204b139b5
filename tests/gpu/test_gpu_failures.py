"""A missing CuPy, driver, device or cuDNN. Asking for a GPU never runs on the CPU."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import backends_of, run, slots

import gpu_links
import hetu_bn as ht
from gpu_links.cudnn import convolution, library


def convolve(**options):
    (x,), feeds = slots(np.ones((1, 1, 3, 3), np.float32))
    (value,), executor = run([ht.conv2d_op(x, x)], feeds, **options)
    assert value == 9
    return executor


def test_nothing_imports_cupy_until_a_gpu_is_used():
    script = (
        "import sys, hetu_bn as ht; ht.gpu(0), ht.gpu_links.CuDNN_Batch_Normalization;"
        "ht.Executor([ht.init.ones((1,)) + 1], backends='numpy').run();"
        "assert not [name for name in sys.modules if name.startswith('cupy')]"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_no_cupy(fresh, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ht.DeviceError, match=r"CuPy cannot be imported.*\.\[cuda13\]"):
        convolve(ctx=ht.gpu(0))
    with pytest.raises(ht.BackendError, match=r"'cudnn' is not available.*\.\[cuda13\]"):
        convolve(backends=["cudnn"])


def test_no_driver_with_the_real_cupy(fresh):
    if pytest.importorskip("cupy").cuda.runtime.driverGetVersion():
        pytest.skip("this machine has an NVIDIA driver")
    for use in (lambda: convolve(ctx=ht.gpu(0)), lambda: ht.array([1], "gpu:0")):
        with pytest.raises(ht.DeviceError, match="the NVIDIA driver is missing"):
            use()


def test_no_such_device(gpu):
    with pytest.raises(ht.DeviceError, match="no gpu:99: this process can see gpu:0"):
        convolve(ctx=ht.gpu(99))


def test_a_driver_with_no_device(simulated):
    simulated.state.failure = "cudaErrorNoDevice: no CUDA-capable device is detected"
    with pytest.raises(ht.DeviceError, match="no gpu:0: this process can see no GPU"):
        convolve(ctx=ht.gpu(0))


def test_no_cudnn_warns_and_cupy_takes_over(simulated, monkeypatch):
    monkeypatch.setattr(library, "_open", lambda: library.ctypes.CDLL("libcudnn.so.absent"))
    with pytest.warns(ht.BackendWarning, match=r"cuDNN 9 cannot be loaded.*\.\[cuda13\]"):
        executor = convolve(ctx=ht.gpu(0))
    (step,) = executor.plan().steps
    assert (step.backend, step.device) == ("cupy", ht.gpu(0))
    assert "cudnn: not installed" in step.fallback_reason
    with pytest.raises(ht.BackendError, match="cuDNN 9 cannot be loaded"):
        convolve(ctx=ht.gpu(0), backends=["cudnn"])
    x, one = ht.array(np.full((2, 1, 2), 3), "gpu:0"), ht.array([1], "gpu:0")
    with pytest.warns(RuntimeWarning, match="cuDNN 9 cannot be loaded") as caught:
        gpu_links.CuDNN_Batch_Normalization_inference(x, None, None, x, one, one, 0)
    assert (x.asnumpy() == 2).all() and caught[0].filename == __file__


def test_a_refusal_falls_back_but_a_failure_is_an_error(simulated):
    simulated.cudnn.statuses["FindConvolutionForwardAlgorithm"] = 4001
    with pytest.raises(ht.BackendError, match="cudnnFindConvolutionForwardAlgorithm: status 4001"):
        convolve(ctx=ht.gpu(0))
    simulated.cudnn.statuses.clear()
    simulated.cudnn.found = simulated.cudnn.found[:3]
    executor = convolve(ctx=ht.gpu(0))
    assert backends_of(executor, "Conv2dOp") == {"cupy"}
    assert "cudnn: it has no algorithm" in executor.plan().steps[0].fallback_reason


def test_a_convolution_refused_with_channels_last_takes_them_first(simulated, monkeypatch):
    search = convolution.search
    monkeypatch.setattr(convolution, "search", lambda p: [] if p.channels_last else search(p))
    (x,), feeds = slots(np.ones((1, 2, 3, 3), np.float16))
    (value,), executor = run([ht.conv2d_op(x, x)], feeds, ctx=ht.gpu(0))
    assert value == 18 and backends_of(executor, "Conv2dOp") == {"cudnn"}


def test_naming_only_cpu_back_ends_still_runs_on_the_gpu(gpu):
    (step,) = convolve(ctx=ht.gpu(0), backends=["numpy"]).plan().steps
    assert (step.backend, step.device) == ("cupy", ht.gpu(0))
