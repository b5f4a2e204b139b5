# No GPU is needed to check the cuDNN binding and compile the kernels: only these wheels, and g++.
command -v g++ >/dev/null || { apt-get update -qq && apt-get install -qq -y g++; }
.venv/bin/python -m pip install --quiet cupy-cuda13x==14.2.0 nvidia-cuda-nvrtc==13.0.88 \
  nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88
.venv/bin/python -m pip install --quiet --no-deps nvidia-cudnn-cu13==9.19.1.2
# The tests skip what is missing. Here nothing may be.
PYTHONPATH=tests/gpu .venv/bin/python - <<'PYTHON'
import cuda_on_cpu
from cupy_backends.cuda.libs import nvrtc

from gpu_links.cudnn import library

assert not cuda_on_cpu.why_unusable(), cuda_on_cpu.why_unusable()
print("NVRTC", nvrtc.getVersion(), "cuDNN", library.load().cudnnGetVersion())
PYTHON
LONG_SIMULATION=1 .venv/bin/python -m pytest -q "tests/gpu/test_gpu_batch_norm.py::test_table[simulated-long_sums]"
