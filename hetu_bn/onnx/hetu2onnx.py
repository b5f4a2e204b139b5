"""Hetu's name for the exporter."""

from hetu_bn.onnx.exporter import export

__all__ = ["export"]
