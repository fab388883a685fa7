"""Turns LLVM IR into callable machine code, and keeps that code on disk between runs.

Numba's own cache misses edits in other files and needs a writable folder. This one is keyed on every kernel
source and on the target, and is simply skipped where nothing can be written.
"""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import platformdirs

from regard.kernels.cpu.isa import InstructionSet, available

ENTRY = "regard_entry"
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("REGARD_CACHE") or platformdirs.user_cache_dir("regard")) / "kernels"


def load(name: str, isa: InstructionSet, generate: Callable[[], llvm.ModuleRef]) -> int:
    """The address of the function ENTRY in the module that `generate` makes, which is called only on a cache miss."""
    machine = _target_machine(isa)
    path = cache_folder() / _build_key(isa) / f"{name}.o"
    code = _read(path)
    if code is None:
        _announce()
        code = machine.emit_object(generate())
        _write(path, code)
    empty = llvm.parse_assembly("")
    empty.triple = machine.triple
    engine = llvm.create_mcjit_compiler(empty, machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address: int = engine.get_function_address(ENTRY)
    engine.detach()  # never unmapped: a worker thread may still be in this code when the interpreter exits
    return address


def _processor(isa: InstructionSet) -> tuple[str, str]:
    """LLVM's processor name and feature list. A name implies features, so a lesser set gets a generic one."""
    features = ",".join(f"+{feature}" for feature in isa.features)
    if isa == available()[0]:
        with contextlib.suppress(RuntimeError):
            return llvm.get_host_cpu_name(), f"{llvm.get_host_cpu_features().flatten()},{features}".strip(",")
    return "", features


def _target_machine(isa: InstructionSet) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = _processor(isa)
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


@functools.cache
def _build_key(isa: InstructionSet) -> str:
    digest = hashlib.sha256(repr((llvm.get_process_triple(), _processor(isa), isa)).encode())
    digest.update(f"{version('numba')} {version('llvmlite')}".encode())
    folder = Path(__file__).parent
    for source in sorted([*folder.rglob("*.py"), *folder.parent.glob("*.py")]):
        digest.update(source.read_bytes())
    return f"{isa.name}-{digest.hexdigest()[:16]}"


@functools.cache
def _announce() -> None:
    folder = cache_folder()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    fate = "They are cached for later runs."
    if not os.access(folder, os.W_OK):
        fate = f"{folder} cannot be written, so every run will. Set REGARD_CACHE to a folder that can."
    logging.getLogger("regard").warning("Compiling kernels for this processor. %s", fate)


def _read(path: Path) -> bytes | None:
    """The cached code, unless it is missing or damaged: running half a file would crash the process."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == stored[:_DIGEST_BYTES] else None


def _write(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.chmod(file.name, 0o644)  # a cache baked into an image is read by another user
        os.replace(file.name, path)  # atomic, so two processes may compile at once
