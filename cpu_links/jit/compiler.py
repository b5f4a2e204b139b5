"""Turns LLVM code into a function of this process, by way of a cache on disk.

Machine code is stored under a hash of its LLVM code. Writing that code takes longer than all else
in a warm start, so a second kind of entry leads there from what the caller knows beforehand.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
from llvmlite import binding

from cpu_links.jit import target
from hetu_bn import kernels
from hetu_bn.core import first_use

_CHECKSUM_BYTES = 32
# Changes with any of the code that writes kernels. Read now: an upgrade may replace the files.
_FOLDERS = Path(__file__).parent, Path(kernels.__file__).parent
_GENERATOR = hashlib.sha256(
    b"".join(path.read_bytes() for each in _FOLDERS for path in sorted(each.rglob("*.py")))
).hexdigest()


def _machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    own = binding.Target.from_triple(binding.get_process_triple())
    return own.create_target_machine(target.CPU, target.FEATURES, codemodel="jitdefault", jit=True)


@first_use.MadeOnce
def _tools() -> tuple[Any, Any]:
    """What compiles and what loads. The second owns its machine, so they cannot share one."""
    return _machine(), binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())


def _digest(*things: object) -> str:
    llvm = binding.llvm_version_info, binding.get_process_triple(), target.CPU, target.FEATURES
    return hashlib.sha256(repr((things, llvm)).encode()).hexdigest()[:32]


def _path(name: str) -> Path:
    return Path(os.getenv("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir(), "hetu_bn", name)


def _read(name: str) -> bytes:
    """Empty if the entry is missing or damaged."""
    with contextlib.suppress(OSError):
        entry = _path(name).read_bytes()
        checksum, contents = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(name.encode() + contents).digest():
            return contents
    return b""


def _write(name: str, contents: bytes) -> None:
    path, checksum = _path(name), hashlib.sha256(name.encode() + contents).digest()
    with contextlib.suppress(OSError):  # nowhere to keep a cache
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, name).write_bytes(checksum + contents)
            os.replace(Path(folder, name), path)


def _compile(source: str, reduce_strength: bool) -> bytes:
    module = binding.parse_assembly(source)
    module.triple = binding.get_process_triple()
    module.verify()
    # The switch is the process's, so LLVM's other users get it back as it was.
    binding.set_option("", f"-disable-lsr={int(not reduce_strength)}")
    try:
        return bytes(_tools()[0].emit_object(module))
    finally:
        binding.set_option("", "-disable-lsr=0")


def _load(name: str, code: Callable[[], bytes]) -> int:
    """The address of the function with this name; 0 if it is new and `code` gives nothing."""
    engine = _tools()[1]
    with first_use.lock:  # LLVM's switches and the engine are the whole process's
        if not engine.get_function_address(name) and (found := _read(name) or code()):
            engine.add_object_file(binding.ObjectFileRef.from_data(found))
            engine.finalize_object()
        return int(engine.get_function_address(name))


def compile_function(key: object, write: Callable[[], str], reduce_strength: bool = False) -> int:
    """The address of the function `@kernel` in the source from `write`.

    The repr of `key` must tell all that this source depends on, beside the target and the code of
    this package. `reduce_strength` has LLVM turn index arithmetic into moving pointers, which takes
    it as long as all else together.
    """
    link = f"key_{_digest(key, _GENERATOR, target.current, target.CONVERTS_HALVES)}"
    if (known := _read(link)) and (address := _load(known.decode(), bytes)):
        return address
    source = write()
    name = f"kernel_{_digest(source, reduce_strength)}"

    def code() -> bytes:
        _write(name, made := _compile(source.replace("@kernel(", f"@{name}("), reduce_strength))
        return made

    address = _load(name, code)
    _write(link, name.encode())
    return address
