"""Reads model files and their tensors, none of whose claims are taken on trust."""

import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import checker, external_data_helper, helper, numpy_helper

from hetu_bn.core import formats
from hetu_bn.core.dtypes import FLOATS, Array, DType
from hetu_bn.core.errors import OnnxError
from hetu_bn.ops.base.arguments import bad_argument


def read_model(path_or_model: Any) -> Any:
    if isinstance(path_or_model, onnx.ModelProto):
        for tensor in _external_tensors(path_or_model):
            raise OnnxError(f"tensor {tensor.name!r} lies in another file: give the model's path")
        return path_or_model
    if not isinstance(path_or_model, str | os.PathLike):
        raise bad_argument("path_or_model", "a path or a ModelProto", type(path_or_model), True)
    path = Path(path_or_model)
    size = path.stat().st_size
    if not path.is_file() or size > checker.MAXIMUM_PROTOBUF:
        raise OnnxError(f"{path} is not an ONNX model, which is a regular file of under 2 GiB")
    contents = path.read_bytes()
    found = formats.other_format(contents[: formats.HEAD], formats.ONNX)
    try:
        model = onnx.ModelProto.FromString(contents)
    except (DecodeError, UnicodeDecodeError):
        raise OnnxError(f"{path} is not an ONNX model, or is damaged{found}") from None
    if found and not model.graph.output:  # other bytes may parse as a model with nothing in it
        raise OnnxError(f"{path} is not an ONNX model{found}")
    _read_external_data(model, path.absolute().parent)
    return model


def _external_tensors(model: Any) -> list[Any]:
    inline = (entry.t for node in model.graph.node for entry in node.attribute)
    tensors = [*model.graph.initializer, *inline]
    return [tensor for tensor in tensors if external_data_helper.uses_external_data(tensor)]


def _read_external_data(model: Any, folder: Path) -> None:
    taken: Counter[int] = Counter()
    for tensor in _external_tensors(model):
        try:
            location = external_data_helper.ExternalDataInfo(tensor).location
            # onnx refuses links, paths that leave the folder, and ranges beyond the file's end.
            external_data_helper.load_external_data_for_tensor(tensor, str(folder))
            file = (folder / location).stat()
        except (checker.ValidationError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise OnnxError(f"tensor {tensor.name!r}: external data: {error}") from None
        # Without this limit, a small model could fill the memory with copies of one file.
        taken[file.st_ino] += len(tensor.raw_data)
        if taken[file.st_ino] > file.st_size:
            raise OnnxError(f"the tensors in {location!r} claim more data than it holds")


def numpy_type(element_type: int) -> DType:
    try:
        dtype: DType = np.dtype(helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise OnnxError(f"element type {element_type} is unknown") from None
    if dtype not in FLOATS and dtype.kind not in "iub":
        name = onnx.TensorProto.DataType.Name(element_type)
        raise OnnxError(f"element type {name} is not supported")
    return dtype


def as_array(tensor: Any) -> Array:
    """The data is measured as it lies there; nothing is allocated for what `dims` claims."""
    dtype, shape = numpy_type(tensor.data_type), tuple(tensor.dims)
    if tensor.HasField("raw_data"):
        count = len(tensor.raw_data) / dtype.itemsize
    else:
        count = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
    if len(shape) > 64 or min(shape, default=0) < 0 or math.prod(shape) != count:
        raise OnnxError(f"it claims shape {shape[:64]}, but holds {count:g} values")
    try:
        array: Array = numpy_helper.to_array(tensor)
    except ValueError as error:
        raise OnnxError(str(error)) from None
    return array
