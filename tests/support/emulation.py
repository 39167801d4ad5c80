"""A pytest plugin that holds an emulated target to the host's bits. `.ci/emulated` is the caller.

A first run, on the host, leaves the results of every kernel check in the folder HOST_RESULTS. Later
runs name an EMULATED_TARGET and must match them. For Arm, all of Python runs under QEMU. For x86,
compiling stays on the host and only a plan's native call goes to Bochs.
"""

import ctypes
import hashlib
import os
import pickle
from collections import Counter, deque
from functools import partial
from pathlib import Path

from octavo.jit import cache, targets
from octavo.runtime import binding, executor, pool
from support.bochs import PROCESSORS, Core

EMULATED = os.environ.get("EMULATED_TARGET")
TARGET = targets.named(EMULATED) if EMULATED else targets.runnable()[0]
core = Core(TARGET) if EMULATED in PROCESSORS else None

_comparisons = Counter()


def compare_with_host(compute):
    """Return the arrays that `compute` gives, which must be those of the same call on the host."""
    from support.kernels import assert_same_bits

    calls = core and core.calls
    results = compute()
    assert not core or core.calls > calls, "nothing was emulated"
    assert not core or not core.tiles.is_configured, "the tile registers were not released"
    test = os.environ["PYTEST_CURRENT_TEST"]
    _comparisons[test] += 1
    name = hashlib.sha256(f"{test} {_comparisons[test]}".encode()).hexdigest()
    path = Path(os.environ["HOST_RESULTS"], name)
    if not EMULATED:
        path.write_bytes(pickle.dumps(results))
        return results
    for got, want in zip(results, pickle.loads(path.read_bytes()), strict=True):
        assert_same_bits(got, want, f"on {EMULATED} and on the host")
    return results


def _run_plans_in_bochs():
    """Act as a host whose best target is the emulated one."""

    def native(name, original=pool.native):
        # Stand-ins and renamed copies have the features of the target that they are made from.
        if targets.current().features != TARGET.features:
            return original(name)
        call = partial(core.call, cache.address(pool.load_entry_point(TARGET), name))
        return lambda *arguments: ctypes.c_int(call(*arguments)).value

    runnable = (TARGET, *(target for target in targets.runnable() if target is not TARGET))
    targets.runnable, targets.is_runnable = lambda: runnable, runnable.__contains__
    executor.native = binding.native = native
    # Workers would run on the host. Without them the caller takes every thread's share.
    pool.Pool.wake = lambda self: None
    # Bochs remembers what it has decoded, so no code may be freed for other code to take its place.
    cache._recent = deque(cache._recent)


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run one case of each kernel test")


def pytest_configure():
    if core:
        _run_plans_in_bochs()
    assert targets.current() is TARGET

    from support import kernels  # It asks which targets are runnable.

    def check(*arguments, on=(), original=kernels.check, **options):
        return compare_with_host(lambda: original(*arguments, on=[TARGET.name], **options))

    kernels.check = check


def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        firsts = {}
        for item in items:
            is_kernel_test = item.nodeid.startswith("tests/kernels/")
            firsts.setdefault(item.function if is_kernel_test else item, item)
        config.hook.pytest_deselected(items=[x for x in items if x not in firsts.values()])
        items[:] = firsts.values()


def pytest_report_header():
    where = f"in Bochs as {PROCESSORS[EMULATED]}" if core else "in QEMU" if EMULATED else "natively"
    return f"{TARGET.name} runs {where}"


def pytest_terminal_summary(terminalreporter):
    if core and TARGET.tile_registers:
        terminalreporter.write_line(f"{core.tiles.products:,} products ran in tile registers")
