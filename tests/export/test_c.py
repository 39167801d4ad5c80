"""C programs that call exported libraries. `make test-export` runs them on other platforms."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.decoders import decoder
from support.exports import NATIVE, OTHER_PLATFORMS, QEMU_ARM, Platform, lookup_model
from support.small_models import MODELS, model_of

import octavo
from benchmarks import replay
from octavo.jit import targets

INTERFACE = Path(__file__).with_name("interface.c")
# Other shapes for each small model. The last is long enough to be shared among threads.
SHAPES = {
    "encoder": [{"ids": (1, 1)}, {"ids": (0, 3)}, {"ids": (9, 300)}],
    "convolutions": [{"x": (1, 6, 3, 4)}, {"x": (3, 6, 61, 50)}],
    "attention": [{"x": (3, 150, 16), "mask": (3, 1, 1, 150)}],
}


def replayed(platform, model, calls, folder, fed_back=(), **options):
    exported = platform.export(model, folder, **options)
    session = octavo.InferenceSession(model)
    recording = replay.record(session, calls, folder / "recording", dict(fed_back))
    program = platform.build(replay.REPLAY, exported)
    return json.loads(platform.run(program, exported.weights, recording, 3))


@pytest.mark.parametrize("name", SHAPES)
def test_a_library_gives_the_bits_of_a_session(platform, name, tmp_path):
    model, feeds = MODELS[name]()
    others = [{n: np.resize(feeds[n], shape) for n, shape in each.items()} for each in SHAPES[name]]
    report = replayed(platform, model, [feeds, *others, feeds], tmp_path)
    assert report["target"] in targets.TARGETS


def test_a_cache_that_is_fed_back_grows_in_place(platform, tmp_path):
    rng, empty = np.random.default_rng(0), np.zeros((2, 1, 0, 16), np.float32)
    counts = [5, *[1] * 70, 3, 1]
    calls = [
        {"input_ids": rng.integers(0, 256, (2, count)), "attention_mask": np.ones((2, total), int)}
        for count, total in zip(counts, np.cumsum(counts), strict=True)
    ]
    calls[0] |= {"past_key": empty, "past_value": empty}
    caches = {"past_key": 1, "past_value": 2}
    report = replayed(platform, decoder("group query"), calls, tmp_path, caches)
    # The first run makes the caches, the second gives them room, and one more outgrows that.
    assert report["in place"] == len(caches) * (len(calls) - 3)


def test_shapes_that_break_an_assumption_get_a_general_plan(tmp_path):
    text = "g (float[N] x) => (float[M] y) { y = Slice(x, start, end) }"
    calls = [{"x": np.arange(n, dtype=np.float32)} for n in (2000, 0, 2, 5, 9)]
    assert replayed(NATIVE, model_of(text, start=[3], end=[-2]), calls, tmp_path)


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        ("g () => (float y) { y = Constant<value_float = 2.5>() }", {}),
        (
            "g (float16[N] x, bool unused) => (float16[N] x, int64[1] n) { n = Shape(x) }",
            {"x": np.float16([1, 2, 3]), "unused": np.array(True)},
        ),
    ],
    ids=["no inputs", "an input is an output"],
)
def test_models_that_compute_nothing(text, feeds, tmp_path):
    assert replayed(NATIVE, model_of(text), [feeds, feeds], tmp_path)


def test_samples_give_plans_for_an_input_of_any_rank(tmp_path):
    model = model_of("g (float[] x) => (float[] y) { y = Relu(x) }")
    for port in (model.graph.input[0], model.graph.output[0]):
        port.type.tensor_type.ClearField("shape")
    with pytest.raises(octavo.OctavoError, match=r"no declared rank.*--inputs"):
        octavo.export_library(model, tmp_path)
    calls = [{"x": np.full(shape, -1, np.float32)} for shape in ((3,), (2, 5), (7,), (9, 4))]
    assert replayed(NATIVE, model, calls, tmp_path, samples=calls[:2])


def test_each_setting_of_a_switch_has_a_plan(tmp_path):
    text = """g (float[1, 2, T, 4] new, float[1, 2, P, 4] past, bool use) => (present) {
        present = If(use) <
            then_branch = later () => (a) { a = Concat<axis = 2>(past, new) },
            else_branch = first () => (b) { b = Abs(new) }> }"""
    new = np.linspace(-1, 1, 8, dtype=np.float32).reshape(1, 2, 1, 4)
    calls = [{"new": new + i, "use": np.array(i % 4 > 0)} for i in range(7)]
    calls[0]["past"] = new
    assert replayed(NATIVE, model_of(text), calls, tmp_path, {"past": 0})


def test_samples_give_plans_for_the_branches_that_a_number_chooses(tmp_path):
    text = """g (float[N, 4] x, int8 rate) => (y) {
        is_high = Greater(rate, low)
        y = If(is_high) <
            then_branch = high () => (a) { a = Relu(x) },
            else_branch = other () => (b) { b = ReduceMax<keepdims = 0>(x) }> }"""
    model, x = model_of(text, low=np.int8(8)), np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
    with pytest.raises(octavo.OctavoError, match=r"If .*--inputs"):
        octavo.export_library(model, tmp_path)
    pairs = [(2, 16), (2, 8), (3, 0), (1, 127), (3, 9)]
    calls = [{"x": x[:n], "rate": np.array(rate, np.int8)} for n, rate in pairs]
    assert replayed(NATIVE, model, calls, tmp_path, samples=calls[:2])
    # No plan was made for a negative number, whose byte must not be read as 128 or more.
    negative = [{"x": x, "rate": np.array(-1, np.int8)}]
    recording = replay.record(octavo.InferenceSession(model), negative, tmp_path / "recording")
    said = NATIVE.run(tmp_path / "replay.exe", "model.octavo", recording, 1, code=1)
    assert "no plan of this library holds" in said


def spoil_weights(exported):
    contents, folder = bytearray(exported.weights.read_bytes()), exported.weights.parent
    (folder / "copy.octavo").write_bytes(contents)
    (folder / "empty.octavo").write_bytes(b"")
    (folder / "short.octavo").write_bytes(contents[:-1])
    contents[-1] ^= 1
    (folder / "damaged.octavo").write_bytes(contents)


def test_the_interface(platform, pair):
    spoil_weights(pair[0])
    assert platform.run(platform.build(INTERFACE, *pair)) == "passed\n"


def test_two_object_files_link_into_one_program(platform, pair):
    spoil_weights(pair[0])
    objects = [replace(exported, library=exported.object_file) for exported in pair]
    assert platform.run(platform.build(INTERFACE, *objects)) == "passed\n"


def test_the_example(platform, pair, tmp_path):
    source = pair[1].header.parent / "other-example" / "example.c"
    weights = shutil.copy(pair[1].weights, tmp_path / "weights")
    lines = platform.run(platform.build(source, pair[1]), weights).splitlines()
    assert (
        lines[0].startswith("output 0: [1, 4], starting with ") and lines[1] == "output 1: [1, 4]"
    )


def test_the_best_target_is_chosen(tmp_path):
    calls = [{"ids": np.int64([1]), "pixels": np.uint8([[1, 2, 3, 4]])}]
    report = replayed(NATIVE, lookup_model(), calls, tmp_path, targets="all")
    assert report["target"] == targets.runnable()[0].name


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("built_on", "emulator", "chosen"),
    [
        (
            Platform(targets=("avx512vnni", "avx2")),
            ("qemu-x86_64-static", "-cpu"),
            {"Haswell,check=off": "avx2", "Nehalem": None},
        ),
        (
            OTHER_PLATFORMS["arm"]._replace(targets=("neondot",)),
            QEMU_ARM,
            {"neoverse-n1": "neondot", "cortex-a72": None},
        ),
    ],
    ids=["x86", "arm"],
)
def test_older_processors(built_on, emulator, chosen, tmp_path):
    model, feeds = MODELS["encoder"]()
    exported = built_on.export(model, tmp_path)
    recording = replay.record(octavo.InferenceSession(model), [feeds], tmp_path / "recording")
    command = built_on.build(replay.REPLAY, exported), exported.weights, recording, 2
    for processor, target in chosen.items():
        said = Platform(runner=(*emulator, processor)).run(*command, code=0 if target else 1)
        assert (f'"{target}"' if target else "has none of the library's targets") in said
