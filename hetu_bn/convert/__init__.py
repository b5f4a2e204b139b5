"""What the ONNX and PyTorch importers share: other frameworks' ops, spelled in ours."""
