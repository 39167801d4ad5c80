"""A pytest plugin that runs tests as if the host had the x86 target that EMULATED_TARGET names.

Compiling stays on the host, and only a plan's native call goes to the emulator. Every kernel check
compares that target's bits with those of the host's own best target. `.ci/emulated` is the caller.
"""

import ctypes
import os
from functools import partial

from octavo.jit import cache, targets
from octavo.runtime import binding, executor, pool
from support.bochs import PROCESSORS, Core

NATIVE = targets.runnable()[0]
EMULATED = targets.named(os.environ["EMULATED_TARGET"])
core = Core(PROCESSORS[EMULATED.name])


def _entry_point(name, native=pool.native):
    if targets.current().features != EMULATED.features:
        return native(name)
    call = partial(core.call, cache.address(pool.load_entry_point(EMULATED), name))
    return lambda *arguments: ctypes.c_int(call(*arguments)).value


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run one case of each kernel test")


def pytest_configure():
    runnable = (EMULATED, *(target for target in targets.runnable() if target is not EMULATED))
    targets.runnable = lambda: runnable
    executor.native = binding.native = _entry_point
    # Workers would run on the host. Without them the caller takes every thread's share.
    pool.Pool.wake = lambda self: None

    from support import kernels  # It asks which targets are runnable.

    def check(*arguments, on=(), original=kernels.check, **options):
        calls = core.calls
        results = original(*arguments, on=(EMULATED.name, NATIVE.name), **options)
        assert core.calls > calls, "nothing was emulated"
        return results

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
    return f"{EMULATED.name} runs in Bochs as {PROCESSORS[EMULATED.name]}, beside {NATIVE.name}"
