"""Real models give the host's bits on the emulated target."""

import os
from pathlib import Path

import pytest
from support.emulation import compare_with_host

import octavo
from benchmarks.workloads import calls

WORKLOADS = os.environ.get(
    "WORKLOADS", "minilm-dynamic/1x16 mobilenetv2-qdq/b1 smollm-q4-gqa/decode128"
).split()


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_real_model(workload):
    name, label = workload.split("/")
    folder = Path(os.environ["MODELS"], name)

    with octavo.InferenceSession(folder / "model.onnx", threads=2) as session:
        compare_with_host(lambda: session.run(None, calls(folder, label)[0]))
