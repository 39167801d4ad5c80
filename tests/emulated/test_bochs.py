"""The emulator is the processor that it is meant to be."""

import ctypes

import llvmlite.binding as llvm
import numpy as np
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
    _libraries.append(link(machine(TARGETS["amx"]).emit_object(module), ["f"]))
    return core.call(_libraries[-1]["f"], *arguments)


@pytest.mark.parametrize(
    ("feature", "instruction"),
    [
        ("avx512bw", "vpmaddubsw zmm0, zmm1, zmm2"),
        ("avx512vnni", "vpdpbusd zmm0, zmm1, zmm2"),
        ("avx512vnni", "{evex} vpdpbusd ymm0, ymm1, ymm2"),
        ("avxvnni", "{vex} vpdpbusd ymm0, ymm1, ymm2"),
        ("amx-tile", "tilerelease"),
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


@pytest.mark.skipif(not TARGET.tile_registers, reason="there are no tile registers")
def test_a_product_in_tile_registers_is_that_of_the_vector_instruction():
    """Bochs's own `vpdpbusd` is the reference for which operand is signed, and for the layout."""
    shapes = bytes([1]).ljust(16, b"\0") + (b"\x40\0" * 3).ljust(32, b"\0") + bytes([16] * 3)
    operands = np.random.default_rng(0).integers(0, 256, (4, 16, 64), np.uint8)
    operands[3] = operands[2]
    steps = [
        "ldtilecfg [rdi]; mov eax, 16",
        *(f"tileloadd tmm{i}, [rsi + 4 * rax + {1024 * i}]" for i in range(3)),
        "tdpbusd tmm2, tmm0, tmm1; tilestored [rsi + 4 * rax + 2048], tmm2; tilerelease",
    ]
    for row in range(0, 1024, 64):
        steps.append(f"vmovups zmm2, [rsi + {3072 + row}]")
        for quad in range(16):
            steps.append(f"vpbroadcastd zmm0, dword ptr [rsi + {row + 4 * quad}]")
            steps.append(f"vpdpbusd zmm2, zmm0, [rsi + {1024 + 64 * quad}]")
        steps.append(f"vmovups [rsi + {3072 + row}], zmm2")
    before = operands[2].copy()

    run(";".join(steps), shapes.ljust(64, b"\0"), operands.ctypes.data)

    assert (operands[2] == operands[3]).all() and (operands[2] != before).any()
    with pytest.raises(GuestError, match="invalid opcode"):
        run("tilezero tmm0")


def test_generated_code_can_call_the_host():
    double = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda x: 2 * x)
    assert run("push rbx; mov rbx, rdi; call rsi; add rax, rbx; pop rbx", 14, double) == 42


def test_an_exception_is_reported():
    with pytest.raises(GuestError, match="exception 0 at the instruction that begins f7 f7"):
        run("div edi", 0)
