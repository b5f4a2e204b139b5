"""Models and names from other frameworks. ONNX is in `hetu_bn.onnx`."""
