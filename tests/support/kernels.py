"""Hold a graph's kernels to its NumPy definition, on each target and number of threads."""

import numpy as np

from octavo.jit import targets
from support.fences import fenced
from support.nets import step_kinds
from support.targets import EVERY_TARGET

HOST = targets.runnable()[0].name
# The host's code, and the code that differs most from it.
TWO_TARGETS = (HOST, "avx2" if HOST in ("amx", "avx512vnni") else "avx512vnni")


def check(net, outputs, kind, *more_feeds, on=TWO_TARGETS, tolerance=0.0):
    """Run on the net's own feeds and `more_feeds`, and return the first target's results.

    The plan must have a step of this `kind` and none in NumPy. Floats may differ from the
    definition by `tolerance`, relative to each one's size plus the typical size.
    """
    outputs = outputs if isinstance(outputs, list) else [outputs]
    feed_sets = [net.feeds, *more_feeds]
    expected = [y for feeds in feed_sets for y in net.unfused(outputs, feeds)]
    firsts = {}
    for name in on:
        target = EVERY_TARGET[name]
        for threads, after in ((1, True), (2, False), (3, True)):
            with fenced(target, after=after):
                program = net.program(*outputs, threads=threads)
                kinds = step_kinds(program, net.feeds)
                results = [y for feeds in feed_sets for y in program.run(feeds)]
            assert kind in kinds and "numpy" not in kinds, kinds
            first = firsts.setdefault(target.has_fma, results)
            for number, (got, same, want) in enumerate(zip(results, first, expected, strict=True)):
                where = f"result {number} on {name} with {threads} threads"
                assert_agrees(got, want, tolerance, where)
                assert_same_bits(got, same, where)
    return next(iter(firsts.values()))


def assert_agrees(got, want, tolerance=0.0, where=""):
    if not tolerance or want.dtype.kind != "f":
        np.testing.assert_array_equal(got, want, where, strict=True)
        return
    sizes = np.abs(want.astype(np.float64))
    finite = sizes[sizes < 1e30]
    typical = np.sqrt(np.mean(finite**2)) if finite.size else 0
    np.testing.assert_allclose(got, want, tolerance, tolerance * typical, True, where, strict=True)


def assert_same_bits(got, want, where=""):
    """The sign and payload of a NaN are the processor's own choice."""
    bits = [np.where(x == x, x, np.ones((), x.dtype)).view(f"u{x.itemsize}") for x in (got, want)]
    np.testing.assert_array_equal(*bits, where, strict=True)
    np.testing.assert_array_equal(got == got, want == want, where)
