"""Compiling LLVM IR for the host CPU, with the machine code cached on disk."""

import ctypes
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from berryscope.system import cache, paths
from berryscope.system.files import compute_sha256

_LLVM_LOCK = threading.Lock()


class NativeFunction:
    """The kernel from `module.generate_ir(*settings)`. It takes addresses and integers, and releases the GIL. `module`
    is imported only on a cache miss.
    """

    def __init__(self, module: str, settings: Sequence[object], arguments: int) -> None:
        specs = map(find_spec, (module, f"{__package__}.vectors"))
        origin = [settings, *(Path(spec.origin).read_bytes() for spec in specs if spec and spec.origin)]
        with _LLVM_LOCK:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
            machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=2, jit=True)
            key = compute_sha256(f"{origin} {llvmlite.__version__} {machine.triple} {cpu} {features}".encode())
            path = paths.get_cache_directory() / "kernels" / f"{key[:16]}.o"
            if (code := cache.read_entry(path)) is None:
                code = machine.emit_object(llvm.parse_assembly(import_module(module).generate_ir(*settings)))
                with suppress(OSError):  # On a full or read-only disk, the next start is merely slower.
                    cache.write_entry(path, code)
            # The engine owns the memory that the code runs from, and does not copy the object file.
            self._code, self._engine = code, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            address = self._engine.get_function_address("kernel")
        self._call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(address)

    def __call__(self, *arguments: int) -> None:
        self._call(*arguments)
