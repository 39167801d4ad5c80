"""The emulator is the processor that it is meant to be."""

import ctypes

import llvmlite.binding as llvm
import pytest
from support.bochs import GuestError
from support.emulation import TARGET, core

from octavo.jit.compile import link, machine
from octavo.jit.targets import TARGETS

pytestmark = pytest.mark.skipif(not core, reason="Bochs is not in use")
_libraries = []


def run(assembly, *arguments):
    """Run instructions that leave a result in rax."""
    lines = [".intel_syntax noprefix", ".text", ".globl f", "f:", *assembly.split(";"), "ret"]
    module = llvm.parse_assembly("\n".join(f'module asm "{line}"' for line in lines))
    module.triple = machine(TARGET).triple
    _libraries.append(link(machine(TARGETS["avx512vnni"]).emit_object(module), ["f"]))
    return core.call(_libraries[-1]["f"], *arguments)


@pytest.mark.parametrize(
    ("feature", "instruction"),
    [
        ("avx512bw", "vpmaddubsw zmm0, zmm1, zmm2"),
        ("avx512vnni", "vpdpbusd zmm0, zmm1, zmm2"),
        ("avx512vnni", "{evex} vpdpbusd ymm0, ymm1, ymm2"),
        ("avxvnni", "{vex} vpdpbusd ymm0, ymm1, ymm2"),
    ],
)
def test_it_has_only_the_instructions_of_the_target(feature, instruction):
    if feature in TARGET.features:
        assert run(f"{instruction}; mov eax, 7") == 7
    else:
        with pytest.raises(GuestError, match="invalid opcode"):
            run(instruction)


@pytest.mark.skipif("avx512f" not in TARGET.features, reason="there are no mask registers")
@pytest.mark.parametrize("count", [0, 1, 14, 15, 16, 200])
def test_the_corrected_mask_shifts(count):
    shift = "kmovd k3, edi; kshift{}w k5, k3, {}; kmovd eax, k5"
    assert run(shift.format("l", count), 0x7_8123) == 0x8123 << count & 0xFFFF
    assert run(shift.format("r", count), 0x7_8123) == 0x8123 >> count


def test_generated_code_can_call_the_host():
    double = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda x: 2 * x)
    assert run("push rbx; mov rbx, rdi; call rsi; add rax, rbx; pop rbx", 14, double) == 42


def test_an_exception_is_reported():
    with pytest.raises(GuestError, match="exception 0 at the instruction that begins f7 f7"):
        run("div edi", 0)
