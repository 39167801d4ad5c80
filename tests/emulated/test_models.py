"""Real models give the host's bits on the emulated target."""

import os
from pathlib import Path

import pytest
from support.emulation import EMULATED, NATIVE, core
from support.kernels import assert_same_bits
from support.targets import choosing

import octavo
from benchmarks.workloads import calls

WORKLOADS = os.environ.get(
    "WORKLOADS", "minilm-dynamic/1x16 mobilenetv2-qdq/b1 smollm-q4-gqa/decode128"
).split()


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_real_model(workload):
    name, label = workload.split("/")
    folder = Path(os.environ["MODELS"], name)

    def outputs(target):
        with choosing(target), octavo.InferenceSession(folder / "model.onnx", threads=2) as session:
            before = core.calls
            results = session.run(None, calls(folder, label)[0])
        assert (core.calls > before) == (target is EMULATED)
        return results

    for got, want in zip(outputs(EMULATED), outputs(NATIVE), strict=True):
        assert_same_bits(got, want)
