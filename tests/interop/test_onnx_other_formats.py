"""`ht.onnx.load` says what it got in place of a model."""

import numpy as np
import pytest

import hetu_bn as ht

pytest.importorskip("onnx", reason="needs the onnx extra")


def test_an_archive_of_arrays_and_an_empty_file(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=np.ones(3))
    (tmp_path / "empty.onnx").touch()
    for name, found in ("arrays.npz", "a NumPy .npz archive"), ("empty.onnx", "empty"):
        with pytest.raises(ht.OnnxError, match=f"{name} is not an ONNX model.*; it is {found}"):
            ht.onnx.load(tmp_path / name)
