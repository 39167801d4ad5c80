"""From kernel-language functions to an object file, and from that to callable addresses."""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from octavo.jit.targets.target import Target

if TYPE_CHECKING:
    from octavo.jit.builder import Generator, Module

LLVM_VERSION = llvm.llvm_version_info

_library_numbers = itertools.count()

# JITLink keeps an object's code beside its constants, as short offsets need. Windows has only the
# older linker, which may put them any distance apart, and which is best proved on ELF objects.
_JIT_LINK = sys.platform != "win32"


def portable_machine(triple: str) -> Any:
    """Return a target machine for a system's own linker. Each function names its features."""
    _initialize()
    return llvm.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")


def new_machine(target: Target) -> Any:
    """Return an LLVM target machine. Only one thread at a time may use it."""
    _initialize()
    triple = llvm.get_process_triple()
    if target.architecture:
        triple = f"{target.architecture}-{triple.partition('-')[2]}"
    return llvm.Target.from_triple(triple if _JIT_LINK else f"{triple}-elf").create_target_machine(
        cpu=target.cpu,
        features=",".join(f"+{feature}" for feature in (*target.features, *target.hints)),
        opt=2,
        reloc="pic" if _JIT_LINK else "static",
        codemodel="small" if _JIT_LINK else "large",
    )


machine = cache(new_machine)


def generate(generator: Generator, target: Target) -> Module:
    from octavo.jit.builder import Module

    module = Module(target)
    generator(module.function)
    return module


def parse(module: Module, target_machine: Any = None) -> Any:
    """Return LLVM's form of a module, in a context of its own, with its variables in registers.

    No other IR pass runs: kernels are already written as they should execute.
    """
    own = target_machine or machine(module.target)
    heading = f'target triple = "{own.triple}"\ntarget datalayout = "{own.target_data}"\n'
    parsed = llvm.parse_assembly(heading + module.text(), llvm.create_context())
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(parsed, llvm.create_pass_builder(own, llvm.create_pipeline_tuning_options(0)))
    return parsed


def emit_object(parsed: Any, target_machine: Any) -> bytes:
    """Generate machine code, which takes most of the time of compiling.

    llvmlite holds one lock around every call. LLVM needs none between threads that share neither
    a context nor a target machine, so this calls the function that the lock wraps.
    """
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(target_machine, parsed, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    start, size = ffi.lib.LLVMPY_GetBufferStart._cfn, ffi.lib.LLVMPY_GetBufferSize._cfn
    image = ctypes.string_at(start(buffer), size(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer._cfn(buffer)
    return image


def compile_object(generator: Generator, target: Target) -> bytes:
    return emit_object(parse(generate(generator, target)), new_machine(target))


def link(image: bytes, names: Sequence[str], imports: Mapping[str, int] = {}) -> Any:
    """Load an object file. The result maps names to addresses, and keeps the code alive."""
    library = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for name, address in imports.items():
        library.import_symbol(name, address)
    for name in names:
        library.export_symbol(name)
    return library.link(_engine(), f"octavo{next(_library_numbers)}")


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=_JIT_LINK)
