"""The platforms that exported libraries are tested on, and a model to export for them."""

import os
import subprocess
from typing import NamedTuple

import numpy as np
import pytest

import octavo
from benchmarks import replay
from support.small_models import model_of

# It would end a string, a comment or a line in C or C#, or be expanded by printf or a template.
AWKWARD_NAME = '*/ "; int x; /* \\ %s%n @name@ é\n#error\x1b[2J'


class Platform(NamedTuple):
    compiler: str = "cc"
    targets: tuple[str, ...] = ()
    runner: tuple[str, ...] = ()
    options: tuple[str, ...] = ("-pthread",)

    def export(self, model, folder, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CC", self.compiler)
            options = {"name": "model", "targets": self.targets} | options
            return octavo.export_library(model, folder, **options)

    def build(self, source, *libraries):
        return replay.build(source, libraries, *self.options, compiler=self.compiler)

    def run(self, program, *arguments, code=0):
        """Return what it printed."""
        command = [*self.runner, program, *map(str, arguments)]
        quiet = {"WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe="}
        result = subprocess.run(
            command, capture_output=True, text=True, cwd=program.parent, env=os.environ | quiet
        )
        assert result.returncode == code, result.stderr
        return result.stderr if code else result.stdout


NATIVE = Platform()
VALGRIND = ("valgrind", "-q", "--error-exitcode=9", "--leak-check=full", "--fair-sched=yes")
QEMU_ARM = ("qemu-aarch64-static", "-L", "/usr/aarch64-linux-gnu", "-cpu")
OTHER_PLATFORMS = {
    "valgrind": Platform(targets=("avx2",), runner=(*VALGRIND, "--errors-for-leak-kinds=all")),
    "arm": Platform("aarch64-linux-gnu-gcc", ("all",), (*QEMU_ARM, "max")),
    "windows": Platform(
        "x86_64-w64-mingw32-gcc", (), ("wine",), ("-Wl,-Bstatic", "-lpthread", "-static-libgcc")
    ),
}


def lookup_model(sign=1, name="ids"):
    """`y = sign * table[ids] + (pixels - 10) / 2`, with 0 to 11 in the table, and `y` quantized."""
    text = """g (int64[N] ids, uint8[N, 4] pixels) => (float[N, 4] y, int8[N, 4] q) {
        rows = Gather(table, ids)
        shades = DequantizeLinear(pixels, scale, zero)
        y = Add(rows, shades)
        q = QuantizeLinear<axis = -1>(y, scales, zeros)
    }"""
    arrays = {"table": sign * np.arange(12, dtype=np.float32).reshape(3, 4)}
    arrays |= {"scales": np.float32([1, 2, 4, 0.5]), "zeros": np.int8([0, 1, -2, 3])}
    model = model_of(text, scale=np.float32(0.5), zero=np.uint8(10), **arrays)
    model.graph.input[0].name = model.graph.node[0].input[1] = name
    model.graph.node[0].name = name
    return model
