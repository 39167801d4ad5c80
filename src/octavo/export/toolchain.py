"""The platform that a library is for, and the linker: the system's `cc`, or `$CC`."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm

from octavo.errors import InvalidValueError, UnsupportedError
from octavo.export.glue.systems import Linux, MacOS, System, Windows
from octavo.jit import targets
from octavo.jit.targets.target import Target

_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# A word in a triple, the first that it has, and the system that this means.
_SYSTEMS = {
    "android": "",
    "linux": "linux",
    "mingw": "mingw",
    "windows-gnu": "mingw",
    "windows": "msvc",
    "darwin": "macos",
    "macos": "macos",
}
_TRIPLES = {
    "linux": "unknown-linux-gnu",
    "mingw": "w64-windows-gnu",
    "msvc": "pc-windows-msvc",
    "macos": "apple-macosx11.0.0",
}


@dataclass(frozen=True)
class Platform:
    architecture: str
    system_name: str

    @classmethod
    def parse(cls, triple: str) -> Platform:
        architecture = _ARCHITECTURES.get(triple.partition("-")[0])
        system_name = next((name for word, name in _SYSTEMS.items() if word in triple), "")
        if not architecture or not system_name:
            raise UnsupportedError(
                f"a library cannot be made for {triple!r}; name x86_64 or aarch64 and Linux, "
                "Windows or macOS, as in aarch64-linux-gnu"
            )
        return cls(architecture, system_name)

    @property
    def triple(self) -> str:
        return f"{self.architecture}-{_TRIPLES[self.system_name]}"

    @property
    def system(self) -> System:
        return {"linux": Linux(), "macos": MacOS()}.get(self.system_name, Windows())

    def library_file(self, name: str) -> str:
        known = {"linux": f"lib{name}.so", "macos": f"lib{name}.dylib"}
        return known.get(self.system_name, f"{name}.dll")

    def link_arguments(self, name: str) -> list[str]:
        """A linker for Windows writes an import library too."""
        library = self.library_file(name)
        options = {
            "linux": [
                f"-Wl,-soname,{library}",
                "-Wl,--as-needed,--no-undefined",
                "-pthread",
                "-lm",
            ],
            "macos": [f"-Wl,-install_name,@rpath/{library}"],
            "mingw": [f"-Wl,--out-implib,{name}.lib", "-static-libgcc"],
            "msvc": ["-lmsvcrt", "-llegacy_stdio_definitions"],
        }
        return ["-shared", "-o", library, f"{name}.o", *options[self.system_name]]


@dataclass(frozen=True)
class Toolchain:
    """`obstacle` says why `compiler` cannot link for the platform, if it cannot."""

    platform: Platform
    targets: Sequence[Target]
    compiler: Sequence[str]
    obstacle: str

    def command(self, name: str) -> list[str]:
        return [*(["cc"] if self.obstacle else self.compiler), *self.platform.link_arguments(name)]

    def link(self, name: str, folder: Path) -> str:
        """Link the folder's object file, and return what went wrong, if anything did."""
        if self.obstacle:
            return self.obstacle
        result = _call(self.command(name), folder)
        said = result.stderr.strip() or f"exit status {result.returncode}"
        return f"the linker failed ({said})" if result.returncode else ""


def find_toolchain(target_names: Sequence[str], triple: str | None) -> Toolchain:
    """The platform is the compiler's own, unless a triple or the targets name another."""
    compiler, own, obstacle = _find_compiler()
    platform = Platform.parse(triple or own or llvm.get_process_triple())
    named = [targets.named(name) for name in target_names if name != "all"]
    architectures = {target.architecture for target in named} - {""}
    if len(architectures := architectures | ({platform.architecture} if triple else set())) > 1:
        raise InvalidValueError(
            f"one library cannot be for both {' and '.join(sorted(architectures))}; "
            "export the model once for each"
        )
    platform = replace(platform, architecture=min(architectures, default=platform.architecture))
    if own and (not _is_known(own) or Platform.parse(own) != platform):
        obstacle = f"{compiler[0]} links for {own}"
    return Toolchain(platform, _targets_for(platform, target_names), compiler, obstacle)


def _targets_for(platform: Platform, names: Sequence[str]) -> list[Target]:
    """Return them best first. Another machine's default is its least target that has vectors."""
    own = [t for t in targets.TARGETS.values() if t.architecture in ("", platform.architecture)]
    if not names and platform.architecture != targets.host_architecture():
        return [target for target in own if target.architecture][-1:]
    names = names or [targets.current().name]
    chosen = [target for target in own if target.name in names or "all" in names]
    return [t for t in own if t in chosen or any(t.name == other.fallback for other in chosen)]


def _find_compiler() -> tuple[list[str], str, str]:
    """Return its command, and either its triple or why it has none."""
    given = os.environ.get("CC", "").strip() or "cc"
    try:
        program, *options = [given] if shutil.which(given) else shlex.split(given)
        if (found := shutil.which(program)) is None:
            return [], "", f"there is no {program} to link with"
        compiler = [str(Path(found).absolute()), *options]
        result = _call([*compiler, "-dumpmachine"], None)
    except (OSError, ValueError) as error:
        return [], "", f"{given} cannot be run ({error})"
    if result.returncode or not result.stdout.strip():
        return [], "", f"{given} does not answer -dumpmachine, as GCC and Clang do"
    return compiler, result.stdout.strip(), ""


def _is_known(triple: str) -> bool:
    try:
        return bool(Platform.parse(triple))
    except UnsupportedError:
        return False


def _call(command: Sequence[str], folder: Path | None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
