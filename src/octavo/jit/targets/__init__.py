"""The instruction sets, and the choice among them."""

import os
import platform
import sys
import sysconfig
from functools import cache

from octavo.errors import InvalidValueError, UnsupportedError
from octavo.jit.targets.amx import Amx
from octavo.jit.targets.arm import I8mm, NeonDot
from octavo.jit.targets.target import Target
from octavo.jit.targets.x86 import Avx2, Avx512, Avx512Vnni, AvxVnni

# Best first.
TARGETS = {t.name: t() for t in (Amx, Avx512Vnni, AvxVnni, Avx512, Avx2, I8mm, NeonDot, Target)}


def host_architecture() -> str:
    """Return this process's architecture. Windows on Arm also runs Python built for x86-64."""
    windows = sys.platform == "win32"
    machine = sysconfig.get_platform().removeprefix("win-") if windows else platform.machine()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def is_runnable(target: Target) -> bool:
    """Asking may get the process a permission, so a user's choice asks about no other target."""
    return target.architecture in ("", host_architecture()) and target.is_supported()


@cache
def runnable() -> tuple[Target, ...]:
    """Return the targets that this processor can execute, best first."""
    return tuple(filter(is_runnable, TARGETS.values()))


def named(name: str) -> Target:
    if name not in TARGETS:
        raise InvalidValueError(f"there is no target {name!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name]


def current() -> Target:
    """Return the target that OCTAVO_TARGET names, or else the best for this processor."""
    if not (name := os.environ.get("OCTAVO_TARGET")):
        return runnable()[0]
    if not is_runnable(named(name)):
        choices = ", ".join(target.name for target in runnable())
        raise UnsupportedError(f"this processor cannot run OCTAVO_TARGET={name}; it runs {choices}")
    return named(name)
