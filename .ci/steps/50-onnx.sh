# ONNX Runtime checks what we export, and transformers builds the models that we import.
# docs/onnx.md lists the conformance cases of this release of onnx.
.venv/bin/python -m pip install --quiet --editable ".[models]" "onnx==1.24.*" onnxruntime
