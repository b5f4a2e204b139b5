"""The tutorial learns, resumes and exports."""

import shutil

import numpy as np
import pytest
from test_docs import TUTORIAL, python_blocks

import hetu_bn as ht


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch, capsys):
    pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    make_photos, script, *uses = python_blocks(TUTORIAL)
    exec(make_photos, {})
    save, saved = ht.Executor.save, []

    def save_and_keep(self, path, metadata):
        save(self, path, metadata=metadata)
        saved.append(shutil.copy(path, f"epoch {metadata['epochs']}"))

    monkeypatch.setattr(ht.Executor, "save", save_and_keep)
    exec(script, first := {})
    assert first["hits"] >= 0.95 * 40
    assert "10/10" in capsys.readouterr().err
    for block in uses:
        exec(block, first)
    assert capsys.readouterr().out == "flower\n"

    # As after a stop in the ninth epoch, and then once more with nothing left to do.
    shutil.copy("epoch 8", first["checkpoint"])
    for _ in range(2):
        (tmp_path / "photos.onnx").unlink()
        exec(script, again := {})
        np.testing.assert_equal(again["executor"].state_dict(), first["executor"].state_dict())
        assert saved[10:] == ["epoch 9", "epoch 10"] and (tmp_path / "photos.onnx").exists()
