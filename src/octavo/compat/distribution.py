"""What `importlib.metadata` says of `onnxruntime` after the switch."""

import importlib.metadata
import os
from pathlib import Path

from octavo.compat.switch import VERSION

_FILES = {
    "METADATA": f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {VERSION}\n"
    "Summary: Octavo, with ONNX Runtime's interface\n",
    "top_level.txt": "onnxruntime\n",
}


class Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
