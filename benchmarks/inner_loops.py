"""Estimate the speed of each microkernel's inner loop on cores that are not at hand.

The loop's real instructions go through llvm-mca, which simulates a core's pipelines with every
load hitting the first-level cache. The peak is the same simulation of nothing but multiplying
instructions. These are estimates from LLVM's model of each core, not measurements.

A 4-bit loop includes scaling each block of 32 products, so it cannot reach the peak. llvm-mca
takes no nested loop, so x86's loop within a block is unrolled here, as Arm's always is.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from octavo.jit.targets import TARGETS

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.assembly import inner_loops, listings
from support.nets import Net, normal, scales, whole_range
from support.targets import renamed

M, K, N, BLOCK = 128, 768, 768, 32
TURNS = 200


class Multiply(NamedTuple):
    """The quickest instructions that add `products` products into accumulator number `{}`."""

    text: str
    products: int

    def count(self, loop: list[str]) -> int:
        mnemonic = self.text.removeprefix("{{vex}} ").split()[0]
        return sum(mnemonic in line for line in loop)


class Core(NamedTuple):
    name: str
    llvm_name: str
    target: str
    integers: Multiply
    floats: Multiply


_VNNI = Multiply("vpdpbusd %zmm30, %zmm31, %zmm{}", 64)
_PAIRS = Multiply("vpmaddubsw %zmm30, %zmm31, %zmm29; vpaddw %zmm29, %zmm{0}, %zmm{0}", 64)
_VEX_VNNI = Multiply("{{vex}} vpdpbusd %ymm14, %ymm15, %ymm{}", 32)
_FMA_512 = Multiply("vfmadd231ps %zmm30, %zmm31, %zmm{}", 16)
_FMA_256 = Multiply("vfmadd231ps %ymm14, %ymm15, %ymm{}", 8)
_SDOT = Multiply("sdot v{}.4s, v30.16b, v31.16b", 16)
_USMMLA = Multiply("usmmla v{}.4s, v30.16b, v31.16b", 32)
_FMLA = Multiply("fmla v{}.4s, v30.4s, v31.4s", 4)

CORES = (
    Core("Zen 4", "znver4", "avx512vnni", _VNNI, _FMA_512),
    Core("Ice Lake server", "icelake-server", "avx512vnni", _VNNI, _FMA_512),
    Core("Skylake server", "skylake-avx512", "avx512", _PAIRS, _FMA_512),
    Core("Alder Lake", "alderlake", "avxvnni", _VEX_VNNI, _FMA_256),
    Core("Neoverse N1", "neoverse-n1", "neondot", _SDOT, _FMLA),
    Core("Neoverse V1", "neoverse-v1", "neondot", _SDOT, _FMLA),
    Core("Neoverse V1", "neoverse-v1", "i8mm", _USMMLA, _FMLA),
)
PRODUCTS = ("8-bit", "4-bit", "float32")


def product_graph(product: str) -> tuple[Net, list[object]]:
    net, rng = Net(), np.random.default_rng(0)
    if product == "8-bit":
        x = net.input(whole_range(rng, np.uint8, M, K), "m")
        return net, [net.MatMulInteger(x, whole_range(rng, np.int8, K, N))]
    x = net.input(normal(rng, M, K), "m")
    if product == "float32":
        return net, [net.MatMul(x, normal(rng, K, N))]
    weights = whole_range(rng, np.uint8, N, K // BLOCK, BLOCK // 2), scales(rng, N, K // BLOCK)
    layout = {"K": K, "N": N, "block_size": BLOCK, "accuracy_level": 4}
    return net, [net.node("com.microsoft.MatMulNBits", x, *weights, **layout)]


def listing_of(product: str, name: str) -> str:
    target = renamed(TARGETS[name], "listed")
    target.unrolls_segments = True
    return "\n".join(listings(*product_graph(product), target))


def cycles(loop: list[str], core: Core, mca: str) -> float:
    """Return the cycles of one turn. Taking a difference leaves out filling the pipeline."""

    def total(turns: int) -> int:
        architecture = TARGETS[core.target].architecture
        command = [mca, f"-mtriple={architecture}", f"-mcpu={core.llvm_name}"]
        source = "\n".join(loop).replace(";", "\n")
        report = subprocess.check_output(
            [*command, f"-iterations={turns}"], input=source, text=True
        )
        return int(re.findall(r"Total Cycles: +(\d+)", report)[0])

    return (total(2 * TURNS) - total(TURNS)) / TURNS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca", help="the llvm-mca to run, from LLVM 19 on")
    parser.add_argument("--loops", type=Path, help="a folder to write each loop's assembly to")
    parser.add_argument("targets", nargs="*", help="default: all")
    arguments = parser.parse_args()
    print("Estimated multiply-adds a cycle, and their share of the core's peak\n")
    print(f"| Core | Target | {' | '.join(PRODUCTS)} |\n|---|---|{'---:|' * len(PRODUCTS)}")
    for core in (core for core in CORES if core.target in (arguments.targets or TARGETS)):
        cells = []
        for product in PRODUCTS:
            multiply = core.floats if product == "float32" else core.integers
            # A longer loop with as many products also unpacks weights, and only few rows use it.
            loops = sorted(inner_loops(listing_of(product, core.target)), key=len)
            loop = max(loops, key=multiply.count)
            if arguments.loops:
                (arguments.loops / f"{core.target}-{product}.s").write_text("\n".join(loop) + "\n")
            rate = multiply.count(loop) / cycles(loop, core, arguments.mca)
            bare = [multiply.text.format(i) for i in range(14 if "ymm" in multiply.text else 28)]
            peak = len(bare) / cycles(bare, core, arguments.mca)
            cells.append(f"{rate * multiply.products:.0f} ({rate / peak:.0%})")
        print(f"| {core.name} | `{core.target}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
