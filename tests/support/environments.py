"""A Python like this one in which ONNX Runtime is not installed."""

import sys
import venv
from pathlib import Path

import octavo


def python_without_onnxruntime(folder):
    """Make an environment of links to all the other packages, and return its interpreter."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "octavo").symlink_to(Path(octavo.__file__).parent)
    for source in (Path(entry) for entry in sys.path if entry.endswith("-packages")):
        for path in source.glob("*"):
            is_wanted = not path.name.startswith("onnxruntime") and path.suffix != ".pth"
            if is_wanted and not (packages / path.name).exists():
                (packages / path.name).symlink_to(path)
    return folder / "bin" / "python"
