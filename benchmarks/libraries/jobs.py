"""Run one typical job of a library. Nothing here knows of octavo.

    python -m benchmarks.libraries.jobs NAME FOLDER PASSES RESULT

A job opens its models and returns a function that gives its answer. FOLDER keeps exported models
and generated inputs. RESULT gets the answer, and the least time that one of the PASSES after the
first spent in sessions.
"""

import pickle
import sys
import time
from pathlib import Path

from benchmarks.libraries import audio, images, text

JOBS = {job.__name__.replace("_", "-"): job for job in (*text.JOBS, *images.JOBS, *audio.JOBS)}


def main(name: str, folder: str, passes: str, result: str) -> None:
    import onnxruntime

    session, spent = onnxruntime.InferenceSession, [0.0]

    def timed(method):
        def run(*arguments, **keywords):
            start = time.perf_counter()
            outputs = method(*arguments, **keywords)
            spent[-1] += time.perf_counter() - start
            return outputs

        return run

    for method in ("run", "run_with_iobinding", "run_with_ort_values"):
        setattr(session, method, timed(getattr(session, method)))
    work = JOBS[name](Path(folder))
    answer = work()
    for _ in range(int(passes)):
        spent.append(0.0)
        work()
    runtime = session.__module__.partition(".")[0]
    Path(result).write_bytes(pickle.dumps((runtime, answer, min(spent[1:] or spent))))


if __name__ == "__main__":
    main(*sys.argv[1:])
