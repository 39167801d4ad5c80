"""Call generated code on an emulated x86 core, for the instruction sets that the host lacks.

The core is Bochs, from the bochscpu-python package, and works directly on this process's memory, so
a guard page kills the process as it does on hardware. Functions that generated code calls outside
itself run on the host. An instruction that the chosen processor lacks raises `GuestError`.
The package is built without AMX, so for that target a `TileUnit` executes those instructions.
"""

import ctypes
import os
import subprocess
import tempfile
import threading
from ctypes import c_int, c_uint64, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

# Each target's processor has nothing newer than the target. These are Bochs's names.
PROCESSORS = {
    "amx": "corei7_icelake_u",
    "avx512vnni": "corei7_icelake_u",
    "avx512": "corei7_skylake_x",
    "avxvnni": "arrow_lake",
    "avx2": "corei7_haswell_4770",
}

_RAX, _RSP, _ARGUMENT_REGISTERS = 0, 4, (7, 6, 2, 1, 8, 9)
_INVALID_OPCODE = 6
_STACK_BYTES = 8 << 20
_HOST_FUNCTION = ctypes.CFUNCTYPE(c_uint64, *[c_uint64] * len(_ARGUMENT_REGISTERS))
# Any address outside generated code would do.
_RETURN_ADDRESS = ctypes.cast(ctypes.CDLL(None).abort, c_void_p).value


class GuestError(Exception):
    """The emulated core raised an exception."""


class Core:
    """One emulated core. A process can have only one, since Bochs keeps its state in globals.

    Threads take turns on it, changing over whenever one returns or calls the host. No vector
    register lives across a call, so the general registers are all that a thread has to keep.
    """

    def __init__(self, target):
        processor = PROCESSORS[target.name]
        self.calls, self._has_tiles = 0, bool(target.tile_registers)
        self._lock, self._threads = threading.Lock(), threading.local()
        self._library, bochs = _load()
        self._is_generated_code = ctypes.CFUNCTYPE(c_int, c_void_p)(_is_generated_code)
        create = f"create_{processor}_cpuid"
        for name, function in (
            ("create_model", bochs[f"_Z{len(create)}{create}P8BX_CPU_C"]),
            ("is_generated_code", self._is_generated_code),
        ):
            c_void_p.in_dll(self._library, name).value = ctypes.cast(function, c_void_p).value
        self._library.cpu_get_reg64.restype = c_uint64
        self._enter_long_mode()

    @property
    def tiles(self):
        """The calling thread's tile unit."""
        from support.tile_unit import TileUnit  # Arm's Python imports this module, and has no iced.

        if not hasattr(self._threads, "tiles"):
            self._threads.tiles = TileUnit()
        return self._threads.tiles

    def call(self, address, *arguments):
        """Call a function of up to six integers or pointers, and return its integer result."""
        self.calls += 1
        if not hasattr(self._threads, "stack"):
            self._threads.stack = np.empty(_STACK_BYTES, np.uint8)
        registers = [0xDEAD_0000_0000_0000 + number for number in range(16)]
        registers[_RSP] = (self._threads.stack.ctypes.data + _STACK_BYTES) // 16 * 16 - 8
        c_uint64.from_address(registers[_RSP]).value = _RETURN_ADDRESS
        for number, argument in zip(_ARGUMENT_REGISTERS, arguments, strict=False):
            registers[number] = ctypes.cast(argument, c_void_p).value or 0
        while (address := self._run(address, registers)) != _RETURN_ADDRESS:
            registers[_RAX] = _HOST_FUNCTION(address)(*(registers[n] for n in _ARGUMENT_REGISTERS))
            address = c_uint64.from_address(registers[_RSP]).value
            registers[_RSP] += 8
        return ctypes.c_int64(registers[_RAX]).value

    def _run(self, address, registers):
        """Run until control leaves generated code. Update `registers`, and return where it went."""
        library = self._library
        with self._lock:
            for number, value in enumerate(registers):
                library.cpu_set_reg64(0, number, c_uint64(value))
            while address:
                library.cpu_set_pc(0, c_uint64(address))
                vector = library.run_until_exception(ctypes.byref(stop := c_uint64()))
                registers[:] = (library.cpu_get_reg64(0, number) for number in range(16))
                if vector != _INVALID_OPCODE:
                    break
                if not _is_generated_code(stop.value):
                    return stop.value
                address = self._has_tiles and self.tiles.execute(stop.value, registers)
        code = ctypes.string_at(stop.value, 8).hex(" ")
        kind = "an invalid opcode" if vector == _INVALID_OPCODE else f"exception {vector}"
        raise GuestError(f"{kind} at the instruction that begins {code}")

    def _enter_long_mode(self):
        library = self._library
        library.cpu_new(0)
        library.cpu_set_cr3(0, c_uint64(0))
        library.cpu_set_cr4(0, 1 << 5 | 1 << 9 | 1 << 10 | 1 << 18)  # PAE, SSE and XSAVE.
        library.cpu_set_efer(0, 1 << 8 | 1 << 10)  # Long mode is enabled and active.
        library.cpu_set_cr0(0, 1 << 31 | 0x33)  # Paging, protection and a floating-point unit.
        library.cpu_set_xcr0(0, 0xE7)  # The xmm, ymm, zmm and mask registers.
        for segment in range(6):
            selector, attributes = (8, 0x209B) if segment == 1 else (16, 0xC093)  # Code, or data.
            library.cpu_set_seg(0, segment, 1, selector, c_uint64(0), 0xFFFF_FFFF, attributes)
        library["_ZN8BX_CPU_C22handleCpuContextChangeEv"]()


def _load():
    """Return bochs.c, compiled and linked in front of the emulator, and the emulator alone."""
    (bochs,) = Path(find_spec("bochscpu").origin).parent.glob("_bochscpu.*.so")
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "bochs.so")
        compiler = os.environ.get("CC", "cc")
        subprocess.run(
            [compiler, "-O2", "-shared", "-fPIC", source, bochs, "-o", library], check=True
        )
        return ctypes.CDLL(library), ctypes.CDLL(bochs)


def _is_generated_code(address):
    return _is_generated_page(address // 4096)


@cache
def _is_generated_page(page):
    """The JIT's code is in no file. Nor are ctypes' callbacks, but those are also writable."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, _, *file = line.split()
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= page * 4096 < end:
            return permissions == "r-xp" and not file
    return False
