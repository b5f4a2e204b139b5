"""OpenVINO in float32, for inference, on the model that hetu_bn exports."""

import sys

from benchmarks.contestants.ours import exported

sys.modules["openvino_telemetry"] = None  # importing it fails, so no usage is reported


def make(work, variant, threads):
    import openvino

    if work.kind != "inference":
        return None
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    core = openvino.Core()
    with exported(work) as path:
        model = core.compile_model(
            core.read_model(path), "CPU", {**settings, "PERFORMANCE_HINT": "LATENCY"}
        )
    request, feeds = model.create_infer_request(), work.inputs(1)
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()
