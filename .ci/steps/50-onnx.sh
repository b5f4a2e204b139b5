# ONNX Runtime checks what we export; onnxscript is what PyTorch's newer exporter needs.
.venv/bin/python -m pip install --quiet --editable ".[onnx,pretrained]" onnxruntime onnxscript
