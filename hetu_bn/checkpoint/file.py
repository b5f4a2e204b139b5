"""The file: safetensors, with a version, a JSON record and a checksum in its metadata."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hetu_bn.checkpoint import tensors
from hetu_bn.core import formats
from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import CheckpointError
from hetu_bn.core.files import PathLike, replacing

FORMAT_VERSION = 1
"""The version of the files that this release writes."""


def write_file(path: Path, arrays: Mapping[str, Array], record: Mapping[str, Any]) -> None:
    """Writes the arrays and the record. The file appears whole or not at all."""
    arrays = {name: np.asarray(x, x.dtype.name, order="C") for name, x in arrays.items()}
    text = json.dumps(record, default=_plain_number)
    metadata = {
        "hetu_bn.version": str(FORMAT_VERSION),
        "hetu_bn.record": text,
        "hetu_bn.sha256": _checksum(arrays, text),
    }
    with replacing(Path(os.path.realpath(path))) as file:
        try:
            tensors.write(file, arrays, metadata)
        except ValueError as error:
            raise CheckpointError(str(error)) from None


def read_file(path: Path) -> tuple[dict[str, Array], dict[str, Any]]:
    """Returns the arrays and the record, once the version and the checksum are known to fit."""
    try:
        with open(path, "rb") as file:
            head = file.peek(formats.HEAD)
            metadata, header = tensors.read_header(file)
            _require_version(metadata.get("hetu_bn.version"), path)
            arrays = tensors.read_arrays(file, header)
    except CheckpointError:
        raise
    except ValueError as error:
        found = formats.other_format(head, formats.CHECKPOINT)
        if formats.identify(head) == formats.PICKLE:
            found += ", and if Hetu wrote it, its weights are under the key 'state_dict'"
        raise CheckpointError(
            f"{path} is truncated, corrupted or not a checkpoint{found or f' ({error})'}"
        ) from None
    text = metadata.get("hetu_bn.record", "")
    if _checksum(arrays, text) != metadata.get("hetu_bn.sha256"):
        raise CheckpointError(f"{path} is corrupted: its contents do not match its checksum")
    return arrays, json.loads(text)


def read(path: PathLike) -> dict[str, Array]:
    """Returns the arrays in the checkpoint file at `path` by name, as `state_dict` gave them.

    Pass some or all of them to `Executor.load_dict`, or to other tools. Raises `CheckpointError`
    if the file is damaged, is not a checkpoint, or comes from a newer release.
    """
    arrays, record = read_file(Path(path).expanduser())
    names = (name for name, kind in record["variables"] if kind != "random")
    return {name: arrays[name] for name in names if name in arrays}


def _require_version(version: str | None, path: Path) -> None:
    if version is None:
        raise CheckpointError(
            f"{path} is not a checkpoint: it has no format version; for plain weights, "
            "use load_dict(safetensors.numpy.load_file(path))"
        )
    if version != str(FORMAT_VERSION):
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}; a newer file needs a newer hetu_bn"
        )


def _checksum(arrays: Mapping[str, Array], text: str) -> str:
    names = sorted(arrays)
    listing = [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]
    digest = hashlib.sha256(json.dumps([text, listing]).encode())
    for name in names:
        digest.update(tensors.bytes_of(arrays[name]))
    return digest.hexdigest()


def _plain_number(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise CheckpointError(f"a scheduler's state must fit in JSON, got {type(value).__name__}")
