"""The AMX instructions that kernels use, for an emulated core that lacks them.

iced-x86 decodes the real machine code. What each instruction does, and when it faults, follows
Intel's manual. Memory is this process's own, so guard pages work as on hardware.
"""

import ctypes
from functools import lru_cache

import numpy as np
from iced_x86 import Decoder, Mnemonic, Register

# No AMX instruction is longer: a prefix of three bytes, an opcode, ModRM, SIB and a displacement.
_LONGEST_INSTRUCTION = 10
_CONFIGURATION = np.dtype([("header", "u1", 16), ("row_bytes", "<u2", 16), ("rows", "u1", 16)])


class TileUnit:
    """One thread's tile configuration and registers. `products` counts its multiplications."""

    def __init__(self):
        self.products = 0
        self._release()

    @property
    def is_configured(self):
        return bool(self._tiles)

    def execute(self, address, registers):
        """Carry out the instruction at an address, given the general registers, and return the next
        one's address. Return None if it is another instruction, or would fault."""
        instruction = _decode(ctypes.string_at(address, _LONGEST_INSTRUCTION))
        operands = [instruction.op_register(i) for i in range(instruction.op_count)]
        numbers = [operand - Register.TMM0 for operand in operands if operand != Register.NONE]
        if any(number not in self._tiles for number in numbers):
            return None
        tiles = [self._tiles[number] for number in numbers]
        base, index = (
            0 if register == Register.NONE else registers[register - Register.RAX]
            for register in (instruction.memory_base, instruction.memory_index)
        )
        first, stride = (
            base + instruction.memory_displacement,
            index * instruction.memory_index_scale,
        )
        match instruction.mnemonic:
            case Mnemonic.LDTILECFG:
                if not self._configure(ctypes.string_at((first + stride) % 2**64, 64)):
                    return None
            case Mnemonic.STTILECFG:
                ctypes.memmove((first + stride) % 2**64, self._configuration, 64)
            case Mnemonic.TILERELEASE:
                self._release()
            case Mnemonic.TILEZERO:
                tiles[0][...] = 0
            case Mnemonic.TILELOADD:
                tiles[0][...] = _rows(first, stride, tiles[0].shape)
            case Mnemonic.TILESTORED:
                _rows(first, stride, tiles[0].shape)[...] = tiles[0]
            case Mnemonic.TDPBUSD if len(set(numbers)) == 3:
                self._multiply(*tiles)
            case _:
                return None
        return address + instruction.len

    def _release(self):
        self._configuration, self._tiles = bytes(64), {}

    def _configure(self, data):
        """Clear the registers and give them shapes. Return whether those are valid."""
        (fields,) = np.frombuffer(data, _CONFIGURATION)
        shapes = zip(fields["rows"].tolist(), fields["row_bytes"].tolist(), strict=True)
        used = {number: shape for number, shape in enumerate(shapes) if any(shape)}
        self._configuration = data
        self._tiles = {number: np.zeros(shape, np.uint8) for number, shape in used.items()}
        fit = (n < 8 and 0 < rows <= 16 and 0 < size <= 64 for n, (rows, size) in used.items())
        return fields["header"].tolist() == [1] + [0] * 15 and all(fit)  # Palette 1, from row 0.

    def _multiply(self, total, x, y):
        """Row k of `y` has four int8 for each column, which meet quad k of each row of `x`."""
        weights = y.view(np.int8).reshape(len(y), -1, 4).swapaxes(1, 2).reshape(x.shape[1], -1)
        total.view(np.int32)[...] += x.astype(np.int32) @ weights.astype(np.int32)
        self.products += 1


@lru_cache(4096)
def _decode(code):
    return Decoder(64, code).decode()


def _rows(first, stride, shape):
    """Return a view of memory. Addresses wrap, so a stride may be negative."""
    row = np.ctypeslib.as_array((ctypes.c_uint8 * shape[1]).from_address(first % 2**64))
    return np.lib.stride_tricks.as_strided(row, shape, (ctypes.c_int64(stride).value, 1))
