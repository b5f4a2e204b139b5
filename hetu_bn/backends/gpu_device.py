"""Opens a GPU."""

from hetu_bn.devices import Device
from hetu_bn.errors import DeviceError


def open_gpu(device_id: int) -> Device:
    raise DeviceError(f"gpu:{device_id} cannot be used: this build has no GPU back end")
