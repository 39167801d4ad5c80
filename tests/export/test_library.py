"""What `export_library` and `octavo export` write, and what they refuse."""

import shlex
import subprocess

import numpy as np
import pytest
from support.command import octavo as command
from support.exports import lookup_model
from support.small_models import model_of

import octavo
from octavo.errors import FileAccessError, InvalidValueError, UnsupportedError
from octavo.export.sources import checked_name
from octavo.export.toolchain import find_toolchain


def test_names_from_the_model_are_not_in_the_sources(pair):
    sources = [file for file in pair[1].files if file.suffix in (".h", ".c", ".cs", ".csproj")]
    assert len(sources) > 5
    for text in (file.read_text() for file in sources):
        assert "int x" not in text and "pixels" not in text and text.isascii()


def test_a_session_opens_the_weights(pair):
    feeds = {"ids": np.int64([2]), "pixels": np.uint8([[10, 12, 14, 16]])}
    y, _ = octavo.InferenceSession(pair[0].weights).run(None, feeds)
    assert y.tolist() == [[8, 10, 12, 14]]


def test_without_a_linker_the_message_says_what_to_run(tmp_path, monkeypatch):
    (source := tmp_path / "m.onnx").write_bytes(lookup_model().SerializeToString())
    folder = tmp_path / "My Net"
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-compiler")
        result = command("export", source, folder, "--json")
    report = result.json()
    assert report["name"] == "my_net" and report["library"] is None
    assert report["link_command"] in result.err and "no-such-compiler" in result.err
    subprocess.run(shlex.split(report["link_command"]), cwd=folder, check=True)
    listing = subprocess.check_output(["readelf", "-d", folder / "libmy_net.so"], text=True)
    assert [line.split()[-1] for line in listing.splitlines() if "NEEDED" in line] == [
        "[libc.so.6]"
    ]


def test_an_object_file_for_another_system(tmp_path):
    with pytest.warns(UserWarning, match="cc links for .* aarch64-apple"):
        exported = octavo.export_library(lookup_model(), tmp_path, triple="arm64-apple-darwin")
    assert exported.object_file.read_bytes()[:8] == bytes.fromhex("cffaedfe0c000001")


def test_all_operators_without_native_code_are_listed(tmp_path):
    text = """g (float[N, N] x) => (float y, int64[2, M] z) {
        y = Det(x)
        places = NonZero(x)
        found = Unique(places)
        z = Add(places, found)
    }"""
    (kept := tmp_path / "model.h").write_text("earlier")
    with pytest.raises(UnsupportedError, match=r"no native code: Det .*NonZero .*Unique"):
        octavo.export_library(model_of(text), tmp_path, name="model")
    assert list(tmp_path.iterdir()) == [kept] and kept.read_text() == "earlier"


def test_a_port_that_c_cannot_hold_is_refused(tmp_path):
    model = model_of("g (string[N] x) => (string[N] y) { y = Identity(x) }")
    with pytest.raises(UnsupportedError, match=r'input "x" is tensor\(string\)'):
        octavo.export_library(model, tmp_path / "new")
    assert not any(tmp_path.iterdir())


def test_the_model_is_not_overwritten(tmp_path):
    octavo.pack(lookup_model(), packed := tmp_path / "net.octavo")
    with pytest.raises((FileAccessError, InvalidValueError), match=r"net\.octavo"):
        octavo.export_library(packed, tmp_path, name="net")
    assert list(tmp_path.iterdir()) == [packed]


@pytest.mark.parametrize("name", ["", "2x", "a-b", "a\n", "../x", "Net", "stdio", "x" * 65, 5])
def test_a_name_must_be_an_identifier(name, tmp_path):
    with pytest.raises(InvalidValueError, match="cannot name a library"):
        checked_name(name, tmp_path)


@pytest.mark.parametrize(
    ("folder", "name"), [("3d-Net", "model_3d_net"), ("m", "model_m"), ("日本", "model")]
)
def test_any_folder_gives_a_name(folder, name, tmp_path):
    assert checked_name(None, tmp_path / folder) == name


def test_amx_brings_the_target_to_use_if_the_system_refuses_it():
    chosen = find_toolchain(["avx2", "amx"], None).targets
    assert [target.name for target in chosen] == ["amx", "avx512vnni", "avx2"]


@pytest.mark.parametrize(
    ("targets", "triple", "message"),
    [
        (["avx2", "neondot"], None, "both aarch64 and x86_64"),
        (["avx2"], "aarch64-linux-gnu", "both aarch64 and x86_64"),
        (["sse9"], None, "no target 'sse9'"),
        ([], "riscv64-linux-gnu", "cannot be made for"),
    ],
)
def test_impossible_platforms(targets, triple, message):
    with pytest.raises(octavo.OctavoError, match=message):
        find_toolchain(targets, triple)
