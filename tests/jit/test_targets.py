"""The code that each target really gets, read as assembly, since the host runs only a few."""

import re
from functools import cache

import pytest
from support.assembly import inner_loops, listings
from support.families import FAMILIES
from support.targets import renamed

from octavo.jit import compile as compiling
from octavo.jit.targets import TARGETS
from octavo.runtime import entry_point

VECTOR_TARGETS = ["avx512vnni", "avxvnni", "avx512", "avx2", "i8mm", "neondot"]
STACK_VECTOR = re.compile(r"[xyz]mm.*\(%rsp|\(%rsp.*[xyz]mm|st\w+\tq\d+, .*\[sp")


@cache
def code(family, name):
    return "\n".join(listings(*FAMILIES[family](), renamed(TARGETS[name], "listed")))


@pytest.mark.parametrize("name", [*VECTOR_TARGETS, "generic"])
def test_kernels_call_no_library(name):
    """They call only shared subroutines. Any other call costs the vector registers, and may name a
    helper that the process lacks."""
    for family in FAMILIES:
        assert re.findall(r"\t(?:callq?|bl)\t(?!octavo_)([^*].*)", code(family, name)) == [], family


@pytest.mark.parametrize(
    ("family", "name", "instruction", "accumulators"),
    [
        *(
            (family, name, instruction, accumulators)
            # With AVX-512, 32 columns take 8 x 2 vectors, and 4-bit weights keep float sums too.
            for family, widest in (
                ("8-bit product", 24),
                ("dynamic product", 24),
                ("convolution", 16),
                ("4-bit product", 12),
            )
            for name, instruction, accumulators in (
                ("avx512vnni", "vpdpbusd.*zmm", widest),
                ("avxvnni", "{vex}.*vpdpbusd.*ymm", 12),
                ("i8mm", "usmmla", 24),
                ("neondot", "sdot", 24),
            )
        ),
        ("float product", "avx512vnni", "vfmadd.*zmm", 24),
        ("float product", "avx512", "vfmadd.*zmm", 24),
        ("float product", "avx2", "vfmadd.*ymm", 12),
        ("float product", "neondot", "fmla", 24),
    ],
)
def test_a_whole_tile_stays_in_registers(family, name, instruction, accumulators):
    def totals(loop):
        operands = (re.findall(r"[yz]mm\d+|\bv\d+", x) for x in loop if re.match(instruction, x))
        return {
            registers[0 if TARGETS[name].architecture == "aarch64" else -1]
            for registers in operands
        }

    def without_scaling(loop):
        """Arm's loop over 4-bit weights goes on to scale the block's sums."""
        ends = (i + 1 for i, line in enumerate(loop) if line.startswith(("sdot", "usmmla")))
        return loop[: max(ends, default=None)]

    products = [
        loop
        for loop in map(without_scaling, inner_loops(code(family, name)))
        if len(totals(loop)) >= accumulators
        and sum(bool(re.match(instruction, line)) for line in loop) >= 0.45 * len(loop)
    ]
    assert products
    assert [line for loop in products for line in loop if STACK_VECTOR.search(line)] == []


def test_amx_loads_each_operand_once_and_leaves_the_configuration_to_the_microkernel():
    """LLVM configures and releases tile registers by itself in code that does not number them."""
    listing = code("8-bit product", "amx")
    assert re.findall(r"\t(..tilecfg|tilerelease|callq\t[^o*])", listing) == [
        "sttilecfg",
        "ldtilecfg",
    ]
    used = " ".join(re.findall(r"(?:tileloadd|tdpbusd)\t.*%(tmm\d)", listing))
    assert "tmm6 tmm4 tmm0 tmm5 tmm1 tmm7 tmm2 tmm3" in used


def test_callers_and_workers_release_the_tile_registers():
    target = TARGETS["amx"]
    module = compiling.parse(compiling.generate(entry_point.generate, target))
    assert compiling.machine(target).emit_assembly(module).count("tilerelease") >= 2


@pytest.mark.parametrize(
    ("name", "foreign"),
    [
        ("avx512vnni", "tmm|tile"),
        ("avx512", "vpdp"),
        ("avx2", r"zmm|%k\d|vpdp"),
        ("avxvnni", r"zmm|%k\d|\n\tvpdp"),
    ],
)
def test_no_newer_instruction_leaks_in(name, foreign):
    assert [family for family in FAMILIES if re.search(foreign, code(family, name))] == []


@pytest.mark.parametrize(
    ("name", "triple", "magic"),
    [
        ("avx512vnni", "x86_64-pc-windows-msvc", b"\x7fELF"),
        ("neondot", "aarch64-pc-windows-msvc", b"\x7fELF"),
        ("neondot", "arm64-apple-darwin23.0.0", b"\xcf\xfa\xed\xfe"),
    ],
)
def test_other_systems_get_objects_that_their_linker_takes(monkeypatch, name, triple, magic):
    monkeypatch.setattr(compiling.llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(compiling, "_JIT_LINK", "windows" not in triple)
    target = renamed(TARGETS[name], triple)

    def generator(function):
        b = function("kernel", 1)
        b.ret(b.arguments[0] * 3)

    assert compiling.compile_object(generator, target).startswith(magic)
    listing = compiling.machine(target).emit_assembly(
        compiling.parse(compiling.generate(generator, target))
    )
    assert ("%rcx" if name == "avx512vnni" else "x0") in listing  # The first argument.
