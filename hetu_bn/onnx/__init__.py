"""ONNX models in and out. docs/onnx.md lists the ops."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("ht.onnx needs the onnx extra: pip install onnx", name="onnx")

from hetu_bn.interop.model import Model
from hetu_bn.onnx import hetu2onnx
from hetu_bn.onnx.exporter import export
from hetu_bn.onnx.importer import load

__all__ = ["Model", "export", "hetu2onnx", "load"]
