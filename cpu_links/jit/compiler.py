"""Turns LLVM code into a function of this process, by way of a cache on disk."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba import config
from numba.misc.appdirs import user_cache_dir

from cpu_links.jit.target import CPU, FEATURES
from hetu_bn.core import first_use

_LEVEL = min(int(config.OPT), 2)
_CHECKSUM_BYTES = 32


def _machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(CPU, FEATURES, opt=_LEVEL, codemodel="jitdefault", jit=True)


@first_use.MadeOnce
def _tools() -> tuple[Any, Any]:
    """What compiles and what loads. The second owns its machine, so they cannot share one."""
    return _machine(), binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())


def _object_code(source: str, name: str, reduce_strength: bool) -> bytes:
    path = Path(config.CACHE_DIR or user_cache_dir(), "hetu_bn", name)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(name.encode() + code).digest():
            return code
    module = binding.parse_assembly(source)
    module.triple = binding.get_process_triple()
    module.verify()
    # The switch is the process's, so Numba's other users get it back as it was.
    binding.set_option("", f"-disable-lsr={int(not reduce_strength)}")
    try:
        code = bytes(_tools()[0].emit_object(module))
    finally:
        binding.set_option("", "-disable-lsr=0")
    with contextlib.suppress(OSError):  # nowhere to keep a cache
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, name).write_bytes(hashlib.sha256(name.encode() + code).digest() + code)
            os.replace(Path(folder, name), path)
    return code


def compile_function(source: str, reduce_strength: bool = False) -> int:
    """The address of the source's function `@kernel`.

    `reduce_strength` has LLVM turn index arithmetic into moving pointers, which takes it as long
    as all else together.
    """
    compiler = binding.llvm_version_info, binding.get_process_triple(), CPU, FEATURES, _LEVEL
    digest = hashlib.sha256(repr((source, reduce_strength, compiler)).encode()).hexdigest()
    name, engine = f"kernel_{digest[:32]}", _tools()[1]
    with first_use.lock:  # LLVM's switches and the engine are the whole process's
        if not engine.get_function_address(name):
            code = _object_code(source.replace("@kernel(", f"@{name}("), name, reduce_strength)
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
        return int(engine.get_function_address(name))
