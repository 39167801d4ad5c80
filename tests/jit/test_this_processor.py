"""One kernel of each family on the target that this processor chooses. CI runs this under QEMU."""

import hashlib
import json
import os
import sys
from pathlib import Path

import pytest
from support.families import FAMILIES
from support.kernels import HOST, assert_agrees

from octavo.compiler.pipeline import compile_stage
from octavo.errors import InvalidValueError, UnsupportedError
from octavo.jit import targets
from octavo.jit.targets.amx import Amx
from octavo.jit.targets.x86 import Avx512Vnni


def test_the_choice(monkeypatch):
    monkeypatch.delenv("OCTAVO_TARGET", raising=False)
    assert targets.current().name == os.environ.get("EXPECTED_TARGET", HOST)
    assert targets.runnable()[-1].name == "generic"


def test_a_choice_that_the_processor_lacks_is_refused(monkeypatch):
    for name, target in targets.TARGETS.items():
        monkeypatch.setenv("OCTAVO_TARGET", name)
        if target in targets.runnable():
            assert targets.current() is target
        else:
            with pytest.raises(UnsupportedError, match=f"cannot run OCTAVO_TARGET={name}.*generic"):
                targets.current()
    monkeypatch.setenv("OCTAVO_TARGET", "sse")
    with pytest.raises(InvalidValueError, match="choose from amx, avx512vnni"):
        targets.current()


@pytest.mark.skipif(
    (sys.platform, targets.host_architecture()) != ("linux", "x86_64"), reason="nobody is asked"
)
def test_amx_needs_the_permission_of_linux(monkeypatch):
    """Linux refuses on a processor without AMX, whatever that is said to have."""
    amx = targets.named("amx")
    allowed = amx in targets.runnable()
    monkeypatch.setattr(Avx512Vnni, "is_supported", lambda self: True)
    assert amx.is_supported() == allowed


def test_choosing_another_target_asks_for_no_permission(monkeypatch):
    monkeypatch.setenv("OCTAVO_TARGET", "generic")
    monkeypatch.setattr(Amx, "is_supported", lambda self: pytest.fail("it asked"))
    monkeypatch.setattr(targets, "is_runnable", targets.is_runnable.__wrapped__)
    monkeypatch.setattr(targets, "runnable", targets.runnable.__wrapped__)
    assert targets.current().name == "generic"


@pytest.mark.parametrize("family", FAMILIES)
def test_results(family):
    net, outputs = FAMILIES[family]()
    for got, want in zip(net.program(*outputs, threads=2).run(net.feeds), outputs, strict=True):
        assert_agrees(got, net[want], 2e-5)


def test_code_for_another_architecture_compiles_here():
    """A cache may be warmed for other machines. LLVM aborts on what it cannot assemble."""
    net, outputs = FAMILIES["8-bit product"]()
    other = "neondot" if targets.host_architecture() == "x86_64" else "avx2"
    assert compile_stage(net.graph(*outputs), net.types, targets.named(other))[1].steps


def test_the_bits_are_those_of_another_processor():
    """The first run with DIGESTS set records them in that file, and later runs must match."""
    if not (path := os.environ.get("DIGESTS")):
        pytest.skip("there is no other processor to compare with")
    digests = {}
    for family, make in FAMILIES.items():
        net, outputs = make()
        results = net.program(*outputs).run(net.feeds)
        digests[family] = hashlib.sha256(b"".join(y.tobytes() for y in results)).hexdigest()
    if not Path(path).exists():
        Path(path).write_text(json.dumps(digests))
    assert digests == json.loads(Path(path).read_text())
