"""Real libraries give the same answers under `octavo exec` as on ONNX Runtime."""

import os
from pathlib import Path

import pytest

from benchmarks.libraries.comparison import disagreement, run_job
from benchmarks.libraries.jobs import JOBS

FOLDER = Path(os.environ["LIBRARIES_FOLDER"])


@pytest.mark.parametrize("name", JOBS)
def test_a_library_gives_the_same_answer(name):
    theirs, ours = run_job(name, FOLDER, 0), run_job(name, FOLDER, 0, exec_options=[])
    assert (theirs.runtime, ours.runtime) == ("onnxruntime", "octavo")
    assert len(theirs.answer)
    assert not disagreement(name, ours.answer, theirs.answer)
