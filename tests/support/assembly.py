"""The assembly of a graph's kernels, for targets that the host need not run."""

import re
from unittest import mock

from octavo.compiler.pipeline import compile_stage
from octavo.jit import cache
from octavo.jit.compile import generate, machine, parse


def listings(net, outputs, target):
    texts = {}

    def load(key, generator, wanted, original=cache.load):
        if wanted is not target:
            original(key, generator, wanted)
        elif key not in texts:
            module = generate(generator, target)
            texts[key] = machine(target).emit_assembly(parse(module))
            for other, its_generator in module.imports.items():
                load(other, its_generator, target)

    with mock.patch.object(cache, "load", load):
        compile_stage(net.graph(*outputs), net.types, target)
    return list(texts.values())


def inner_loops(listing):
    """Return the instructions of each block that branches back to its own start."""
    loops = re.finditer(r"^(\.?LBB\w+):.*\n((?:\t.*\n)*?\t\S+\t.*\1\n)", listing, re.MULTILINE)
    return [re.findall(r"^\t(?!#|//)(.+)", loop[2], re.MULTILINE) for loop in loops]
