"""ONNX Runtime, for inference, on the model that hetu_bn exports."""

import tempfile
from pathlib import Path

import onnxruntime

import hetu_bn as ht


def make(work, variant, threads):
    if work.kind != "resnet18":
        return None
    x = ht.placeholder_op("x", shape=work.shape)
    logits = work.network(x)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        ht.onnx.export(ht.Executor([logits], backends=["numpy"]), [x], [logits], path)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = {session.get_inputs()[0].name: work.inputs(1)[0]}
    return lambda: session.run(None, feeds)
