import multiprocessing
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pytest
from support import processes
from support.small_models import attention, encoder, model_of, stages

import octavo
from octavo.errors import ClosedError, InvalidModelError
from octavo.jit import cache

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def product_chain(layers, width):
    nodes = " ".join(f"x{i + 1} = MatMul(x{i}, w)" for i in range(layers))
    text = f"g (float[N, {width}] x0) => (float[N, {width}] x{layers}) {{ {nodes} }}"
    return model_of(text, w=np.roll(np.eye(width, dtype=np.float32), 1, 1))


def tokens(seed):
    """Long enough that the steps are shared among threads."""
    return {"ids": np.random.default_rng(seed).integers(0, 11, (1 + seed % 3, 200 + 37 * seed))}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    onnx.save(encoder()[0], folder / "model.onnx")
    octavo.pack(folder / "model.onnx", folder / "model.octavo")
    return folder


@pytest.fixture(scope="module")
def expected(files):
    session = octavo.InferenceSession(files / "model.onnx", threads=1)
    return [session.run(None, tokens(seed))[0] for seed in range(8)]


def test_eight_threads_share_a_session(files, expected):
    session = octavo.InferenceSession(files / "model.octavo", threads=2)

    def serve(first):
        seeds = [(first + i) % 8 for i in range(100)]
        return all(np.array_equal(session.run(None, tokens(s))[0], expected[s]) for s in seeds)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(serve, range(8)))


def test_eight_threads_reach_uncompiled_stages_together():
    model, feeds = stages()
    session, together = octavo.InferenceSession(model), threading.Barrier(8)

    def serve(number):
        together.wait()
        return session.run(None, feeds | {"choice": np.array(number % 2 == 0)})[0]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(serve, range(8)))
    oracle = octavo.InferenceSession(model, fuse=False)
    for number, result in enumerate(results):
        want = oracle.run(None, feeds | {"choice": np.array(number % 2 == 0)})[0]
        np.testing.assert_allclose(result, want, 1e-4, 1e-5)
    assert len(session._engine.variants[0].rest.variants) == 2  # One for each choice.


def test_closing_while_others_run(files, expected):
    session, running = octavo.InferenceSession(files / "model.octavo"), threading.Event()

    def serve():
        with pytest.raises(ClosedError):
            while np.array_equal(session.run(None, tokens(7))[0], expected[7]):
                running.set()

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(serve) for _ in range(4)]
        running.wait(60)
        session.close()
        for future in futures:
            future.result()


def test_a_fork_while_other_threads_run_and_compile(files, expected):
    session, stop = octavo.InferenceSession(files / "model.onnx", threads=2), threading.Event()

    def stay_busy():
        while not stop.is_set():
            session.run(None, tokens(7))
            with cache.lock:
                stop.wait(0.002)

    def child():
        assert np.array_equal(session.run(None, tokens(7))[0], expected[7])
        assert any(thread.name == "octavo" for thread in threading.enumerate())
        octavo.InferenceSession(files / "model.octavo").run(None, tokens(0))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(stay_busy)
        try:
            for _ in range(5):
                process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
                process.start()
                process.join(120)
                assert process.exitcode == 0
        finally:
            stop.set()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method, files, expected):
    with multiprocessing.get_context(method).Pool(2) as pool:
        for name in ("model.onnx", "model.octavo"):
            session = octavo.InferenceSession(files / name, threads=2)
            session.run(None, tokens(7))
            results = pool.map(partial(session.run, None), map(tokens, range(8)), chunksize=4)
            assert all(map(np.array_equal, (outputs[0] for outputs in results), expected))


@pytest.mark.parametrize("fuse", [True, False])
def test_a_pickle_of_an_onnx_model_stands_alone(fuse, tmp_path):
    model, feeds = encoder()
    onnx.save(model, path := tmp_path / "model.onnx")
    session = octavo.InferenceSession(path, threads=3, fuse=fuse)
    path.unlink()
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(session))))
    assert (copy._threads, copy._fuse) == (3, fuse)
    assert np.array_equal(copy.run(None, feeds)[0], session.run(None, feeds)[0])


def test_a_pickle_of_a_packed_model_names_its_file(tmp_path):
    octavo.pack(encoder()[0], path := tmp_path / "model.octavo")
    pickled = pickle.dumps(octavo.InferenceSession(path))
    assert len(pickled) < path.stat().st_size / 3
    octavo.pack(attention()[0], path)
    with pytest.raises(InvalidModelError, match="has changed"):
        pickle.loads(pickled)


def test_ctrl_c_ends_a_long_run_and_the_session_still_works(tmp_path):
    onnx.save(product_chain(1024, 1024), tmp_path / "long.onnx")
    script = """
        import signal
        from octavo.runtime.executor import Executor
        signal.signal(signal.SIGINT, signal.default_int_handler)
        session = octavo.InferenceSession(sys.argv[1], threads=2)
        calls, call = [], Executor.call_native

        def announced(self, *arguments):
            calls.append(arguments)
            if len(calls) == 2:
                print("running", flush=True)
            return call(self, *arguments)

        Executor.call_native = announced
        try:
            session.run(None, {"x0": np.ones((8192, 1024), "f")})
        except KeyboardInterrupt:
            Executor.call_native, x = call, np.arange(1024, dtype="f")[None]
            print(len(calls) < 500, np.array_equal(session.run(None, {"x0": x})[0], x))
    """
    process = processes.start(script, tmp_path / "long.onnx")
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert processes.finish(process) == "True True"


def test_the_interpreter_exits_cleanly_while_daemon_threads_run(files):
    script = """
        import atexit, threading
        feeds, started = {"ids": np.ones((8, 2000), np.int64)}, threading.Event()
        atexit.register(lambda: print(session.run(None, feeds)[0].shape))
        session = octavo.InferenceSession(sys.argv[1], threads=4)

        def serve():
            while session.run(None, feeds):
                started.set()

        for _ in range(3):
            threading.Thread(target=serve, daemon=True).start()
        started.wait()
    """
    for _ in range(3):
        assert processes.run(script, files / "model.octavo") == "(8, 2000, 19)"


@linux_only
def test_memory_is_flat_over_runs_of_varied_shapes(files):
    script = """
        session, ids = octavo.InferenceSession(sys.argv[1], threads=2), np.ones(999, np.int64)
        shapes = [(rows, length) for rows in range(1, 20) for length in range(1, 20)]
        for run in range(105_000):
            if run == 5000:
                before = status("VmRSS")
            rows, length = shapes[run // 4 % len(shapes)]
            session.run(None, {"ids": ids[: rows * length].reshape(rows, length)})
        print(status("VmRSS") - before)
    """
    assert int(processes.run(script, files / "model.octavo")) < 1e6


@linux_only
@pytest.mark.parametrize("name", ["wide.onnx", "wide.octavo"])
def test_memory_and_handles_are_flat_over_opens(name, tmp_path):
    onnx.save(product_chain(2, 512), tmp_path / "wide.onnx")
    octavo.pack(tmp_path / "wide.onnx", tmp_path / "wide.octavo")
    script = """
        for number in range(220):
            if number == 20:
                before = np.array([status("VmRSS"), status("Threads"), len(os.listdir("/dev/fd"))])
            session = octavo.InferenceSession(sys.argv[1], threads=2)
            session.run(None, {"x0": np.ones((64, 512), "f")})
            if number % 2:  # The others are only dropped.
                session.close()
        print(*[status("VmRSS"), status("Threads"), len(os.listdir("/dev/fd"))] - before)
    """
    memory, threads, handles = map(int, processes.run(script, tmp_path / name).split())
    assert memory < 3e6 and threads == 0 and handles <= 0
