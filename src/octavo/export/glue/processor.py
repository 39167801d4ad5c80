"""Choose the best of a library's targets that the processor can run."""

from __future__ import annotations

from octavo.errors import UnsupportedError
from octavo.export.glue.language import Function, Glue, LibraryModule, Status, Symbol, byte_array
from octavo.export.glue.records import TargetCode, library_of
from octavo.jit.memory import Pointer
from octavo.jit.targets.target import Target
from octavo.jit.values import I32, I64, Index, Vec

_EAX, _EBX, _ECX, _EDX = range(4)
# Where CPUID reports each feature: the leaf, the subleaf, the register and the bit.
_CPUID_BITS = {
    "fma": (1, 0, _ECX, 12),
    "movbe": (1, 0, _ECX, 22),
    "osxsave": (1, 0, _ECX, 27),
    "f16c": (1, 0, _ECX, 29),
    "bmi": (7, 0, _EBX, 3),
    "avx2": (7, 0, _EBX, 5),
    "bmi2": (7, 0, _EBX, 8),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512cd": (7, 0, _EBX, 28),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "amx-tile": (7, 0, _EDX, 24),
    "amx-int8": (7, 0, _EDX, 25),
    "avxvnni": (7, 1, _EAX, 4),
    "lzcnt": (0x80000001, 0, _ECX, 5),
}
# The registers that the operating system must save, as bits of XCR0.
_SAVED_STATE = {"avx2": 0x06, "avx512f": 0xE6, "amx-tile": 0x60000}

# LLVM has no intrinsic for CPUID, and llvmlite has only the host's assembler. So these functions
# are machine code, in the System V convention on every system.
_MACHINE_CODE = {
    # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid;
    # mov [r8], eax; mov [r8 + 4], ebx; mov [r8 + 8], ecx; mov [r8 + 12], edx; pop rbx; ret
    "cpuid": "53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b c3",
    # xor ecx, ecx; xgetbv; ret
    "xgetbv": "31c9 0f01d0 c3",
}


def define_support_test(module: LibraryModule, target: Target) -> Symbol:
    """Define the function that says whether the processor has a target's features."""

    def emit(b: Glue) -> Index:
        if target.architecture == "x86_64":
            return _has_x86_features(b, target.features)
        for feature in target.features:
            b.return_if(~b.system.has_arm_feature(b, feature))
        return 1

    emit.__name__ = f"supports.{target.name}"
    try:
        return Symbol(module.define(emit).name)
    except KeyError as error:
        raise UnsupportedError(
            f"a library cannot test for {error}, which {target.name} needs; choose another target"
        ) from None


@Function
def best_target(b: Glue) -> Index:
    """Return its record, or 0. The answer is kept, since CPUID is slow in a virtual machine."""
    library, known = library_of(b), Pointer.at(b.word(b.module.variable("glue.best")), I64)
    b.return_if((earlier := known.acquire()).differs(0), earlier)
    for _, code in library.targets.each(library.target_count):
        with b.when(b.call(code.is_supported).differs(0)):
            known.release(code.address)
            b.ret(code.address)
    return 0


def required_target(b: Glue) -> TargetCode:
    code = TargetCode(best_target(b))
    b.refuse_if(
        code.is_null,
        Status.UNSUPPORTED_PROCESSOR,
        "this processor has none of the library's targets (%s); "
        "export the model again with a --target that it has, such as generic",
        library_of(b).target_names,
    )
    return code


def _has_x86_features(b: Glue, features: tuple[str, ...]) -> Index:
    for feature in ("osxsave", *features):
        b.return_if(_cpuid_bit(b, *_CPUID_BITS[feature]).equals(0))
    saved = _machine_call(b, "xgetbv", 0, 0, 0)
    for bits in filter(None, map(_SAVED_STATE.get, features)):
        b.return_if((saved & bits).differs(bits))
    return b.system.allows_tiles(b) if "amx-tile" in features else 1


@Function
def _cpuid_bit(b: Glue, leaf: Vec, subleaf: Vec, register: Vec, bit: Vec) -> Vec:
    """A leaf or subleaf beyond the highest that the processor reports has no features."""
    registers = b.stack(I32, 4)
    _machine_call(b, "cpuid", leaf & 0x80000000, 0, registers.address)
    b.return_if(b.index(registers[_EAX]) & 0xFFFFFFFF < leaf)
    _machine_call(b, "cpuid", leaf, 0, registers.address)
    b.return_if((subleaf > 0) & (b.index(registers[_EAX]) < subleaf))
    _machine_call(b, "cpuid", leaf, subleaf, registers.address)
    return b.index(registers[register]) >> bit & 1


def _machine_call(b: Glue, name: str, *arguments: Index) -> Vec:
    code = byte_array(bytes.fromhex(_MACHINE_CODE[name]))
    b.module.declarations[name] = (
        f"define internal x86_64_sysvcc i64 @{name}(i64, i64, i64) naked noinline nounwind "
        f"prologue {code} {{ unreachable }}"
    )
    operands = ", ".join(b.index(x).typed for x in arguments)
    return Vec(b, b.emit(f"call x86_64_sysvcc i64 @{name}({operands})"), I64)
