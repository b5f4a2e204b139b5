"""ONNX Runtime, for inference, on the model that hetu_bn exports."""

import os

from benchmarks.contestants.ours import exported

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def make(work, variant, threads):
    import onnxruntime

    if work.kind != "inference":
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with exported(work) as path:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = {session.get_inputs()[0].name: work.inputs(1)[0]}
    return lambda: session.run(None, feeds)
