"""The examples in the docs run, and their links lead somewhere.

A page's Python blocks run in order in one process, in a folder that holds the demo's models as
model.onnx and float.onnx, inputs for them as batch.npz, and a tiny language model as smollm.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.command import octavo
from support.decoders import write_folder

from octavo.cli.demo import DIGITS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
DOWNLOADS = "huggingface_hub"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("octavo ")]


def scripts():
    for page in PAGES:
        # Ray opens ports on the machine's outside address, so it is tested apart, in isolation.
        found = [block for block in blocks(page, "python") if "import ray" not in block]
        if offline := [block for block in found if DOWNLOADS not in block]:
            yield pytest.param("\n".join(offline), id=page.name)
        if offline != found:
            yield pytest.param("\n".join(found), id=f"{page.name}+hub", marks=pytest.mark.download)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    path = tmp_path_factory.mktemp("digits") / "int8.onnx"
    assert octavo("quantize", DIGITS / "float.onnx", path).code == 0
    return path


@pytest.fixture
def folder(tmp_path, monkeypatch, quantized):
    shutil.copy(quantized, tmp_path / "model.onnx")
    shutil.copy(DIGITS / "float.onnx", tmp_path)
    np.savez(
        tmp_path / "batch.npz", image=np.load(DIGITS / "images.npz")["calibration"] / np.float32(16)
    )
    write_folder(tmp_path / "smollm", "group query")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("script", list(scripts()))
def test_python(script, folder):
    if "import torch" in script:
        pytest.importorskip("torch")
    (folder / "example.py").write_text(script)
    result = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands(page, folder):
    for arguments in commands(page):
        code, _, err = octavo(*arguments)
        assert code == 0, f"{arguments}: {err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
