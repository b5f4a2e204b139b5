# ONNX Runtime checks what we export, and PyTorch's newer exporter needs onnxscript.
# docs/onnx.md lists the conformance cases of this release of onnx.
.venv/bin/python -m pip install --quiet --editable ".[onnx,pretrained]" "onnx==1.24.*" \
    onnxruntime onnxscript
