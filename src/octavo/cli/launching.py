"""Start the program that `octavo exec` names. This imports little, since the program waits."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from octavo.compat.switch import switching_variables
from octavo.errors import FileAccessError, MissingFileError


def launch(command: Sequence[str], variables: Mapping[str, str], *, owns_process: bool) -> NoReturn:
    """The process is not ours to replace if another Python program has called `main`."""
    environment = {**os.environ, **switching_variables(os.environ), **variables}
    try:
        # The program takes this process over, and so gets its signals. Windows cannot do that.
        if owns_process and os.name == "posix":
            os.execve(command[0], [*command], environment)
        import subprocess

        sys.exit(subprocess.run(command, env=environment, check=False).returncode)
    except OSError as error:
        raise FileAccessError(f'"{command[0]}" cannot be run: {error.strerror}') from error


def command_for(program: str, *, is_module: bool = False) -> list[str]:
    if is_module:
        return [sys.executable, "-m", program]
    found = shutil.which(program)
    if program == "-" or (Path(program).exists() and not (found and _is_not_python(found))):
        return [sys.executable, program]
    if not found:
        raise MissingFileError(f'"{program}" is neither a script nor a command on the PATH')
    return [found]


def _is_not_python(executable: str) -> bool:
    """Whether a file is a native program, or a script for another interpreter."""
    with Path(executable).open("rb") as file:
        line = file.readline(256)
    return b"\0" in line or (line.startswith(b"#!") and b"python" not in line)
