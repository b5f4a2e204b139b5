# The tests of from_torch and torch.compile again, with the later of the two PyTorch releases.
# torchvision's networks take the place of those of transformers, whose tests skip.
venv=.venv-torch2.14
test -x $venv/bin/python || python3 -m venv $venv
$venv/bin/python -m pip install --quiet --editable ".[test,torch,onnx]" torch==2.14.1 \
  torchvision==0.29.1 expecttest onnxruntime onnxscript "onnx==1.24.*"
ORT_DISABLE_TELEMETRY=1 $venv/bin/python -m pytest -q -n 2 --dist worksteal tests/interop/test_from_torch.py \
  tests/interop/test_torch{_*,vision}.py tests/interop/test_compile{,_autograd,_torchvision}.py
