"""Tells a file's format from its first bytes, so that a reader can say what it got instead."""

import re

HEAD = 512  # how many bytes `identify` looks at

CHECKPOINT = "a safetensors file or a checkpoint (for ht.checkpoint.read)"
IDX = "an IDX file (for ht.data.read_idx)"
ONNX = "an ONNX model (for ht.onnx.load)"
PICKLE = "a pickle (for ht.data.read_pickle)"
TAR = "a tar archive"
TEXT = "text"
_PYTORCH = "a PyTorch file (for torch.load)"

# The first pattern that fits counts.
_SIGNATURES = {
    rb"\Z": "empty",
    rb'.{4}\0{4}\{"': CHECKPOINT,
    rb"\x93NUMPY": "a NumPy .npy file (for numpy.load)",
    # A zip archive starts with its first member's header, and the name in that ends it.
    rb"PK\x03\x04.{26}[^\0]*\.npy": "a NumPy .npz archive (for numpy.load)",
    rb"PK\x03\x04.{26}[^\0]*/data\.pkl": _PYTORCH,
    rb"PK(\x03\x04|\x05\x06)": "a zip archive",
    rb"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j": _PYTORCH,  # the format before PyTorch 1.6
    rb"\x80[\x02-\x05]": PICKLE,
    rb"\0\0[\x08\x09\x0b-\x0e]": IDX,
    rb"\x08[\x03-\x1f][\x12\x3a]": ONNX,
    rb"\x1f\x8b": "a gzip file",
    rb"BZh\d1AY": "a bzip2 file",
    rb"\xfd7zXZ\0": "an xz file",
    rb"\x89HDF": "an HDF5 file",
    rb"PAR1": "a Parquet file",
    rb"%PDF-": "a PDF document",
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"GIF8[79]a": "a GIF image",
    rb"II\*\0|MM\0\*": "a TIFF image",
    rb"RIFF.{4}WEBP": "a WebP image",
    rb".{4}ftyp(hei[cx]|mif1)": "a HEIC image (for Pillow with pillow_heif's opener)",
    rb".{257}ustar[\0 ]": TAR,
    rb"version https://git-lfs": "a Git LFS pointer, and not the file that it stands for",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)": "an HTML page",
    rb"[^\0-\x08\x0e-\x1f]*\Z": TEXT,
}


def identify(head: bytes) -> str | None:
    """What a file that starts with these bytes is, in words that can follow "it is"."""
    fitting = (name for start, name in _SIGNATURES.items() if re.match(start, head[:HEAD], re.S))
    return next(fitting, None)


def other_format(head: bytes, *expected: str) -> str:
    """The end of an error message: what the file is, unless that is unknown or `expected`."""
    found = identify(head)
    return "" if found is None or found in expected else f"; it is {found}"
