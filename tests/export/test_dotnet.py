"""The C# sources, on the .NET SDK in $DOTNET_ROOT. `make test-dotnet` installs one."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.decoders import decoder
from support.exports import AWKWARD_NAME, lookup_model

import octavo

pytestmark = pytest.mark.toolchain

ENVIRONMENT = {
    "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
    "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE": "1",
    "DOTNET_GENERATE_ASPNET_CERTIFICATE": "false",
    "DOTNET_NOLOGO": "1",
    "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
}
# Nothing is fetched, and no build server stays behind.
OPTIONS = ["--disable-build-servers", "-p:UseAppHost=false", "-p:NuGetAudit=false"]
NO_SOURCES = "<configuration><packageSources><clear/></packageSources></configuration>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dotnet")
    models = {"model": lookup_model(), "other": lookup_model(-1, AWKWARD_NAME)}
    for name, model in (models | {"decoder": decoder("group query")}).items():
        octavo.export_library(model, folder, name=name)
    (folder / "nuget.config").write_text(NO_SOURCES)
    return folder


def run(project, folder):
    command = [Path(os.environ["DOTNET_ROOT"], "dotnet"), "run", "--project", project, *OPTIONS]
    command += ["-p:TreatWarningsAsErrors=true", "-p:LangVersion=12"]
    environment = os.environ | ENVIRONMENT
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


def test_the_example(folder):
    first, *others = run("other-example", folder)
    assert first.startswith("output 0: [1, 4], starting with ")
    assert others == ["output 1: [1, 4]", "integers: 6 10 11 255", "restored: -1 0 0.25 61.25"]


def write_expected_tensors(folder):
    x = (np.random.default_rng(0).integers(-4000, 4000, (5, 37, 19)) / 20).astype(np.float32)
    x.tofile(folder / "x")
    for name in ("qint8", "quint8", "qint32"):
        dtype = getattr(octavo, name)
        tensors = {-1: octavo.quantize_per_tensor(octavo.tensor(x), 0.1, 1, dtype)}
        for axis, length in enumerate(x.shape):
            points = np.arange(1, length + 1)
            scales = np.float32(points) / np.float32(10)
            tensors[axis] = octavo.quantize_per_channel(
                octavo.tensor(x), scales, points, axis, dtype
            )
        for axis, q in tensors.items():
            parts = [np.asarray(part).tobytes() for part in (q.int_repr(), q.dequantize())]
            (folder / f"{name}{axis}").write_bytes(b"".join(parts))


def test_tensors_and_models(folder):
    write_expected_tensors(folder)
    (project := folder / "tests").mkdir()
    shutil.copy(Path(__file__).with_name("Tests.cs"), project)
    text = (folder / "model-example" / "Example.csproj").read_text()
    text = text.replace("../ModelModel.cs", "../*.cs").replace("../libmodel.so", "../*.so")
    (project / "Tests.csproj").write_text(text)
    assert run("tests", folder) == ["passed"]
