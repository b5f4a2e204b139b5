"""The variable store, bound plans, and the Executor."""

from hetu_bn.core.devices import Device, register_device


def _open_gpu(device_id: int) -> Device:
    # Imported here, so that a program without a GPU does not load the GPU bindings.
    from hetu_bn.backends.gpu_device import open_gpu

    return open_gpu(device_id)


register_device("gpu", _open_gpu)
