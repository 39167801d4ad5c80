import numpy as np
import onnx
import pytest
from support.onnx_text import parse

import octavo as oc
from octavo.formats.onnx_atan2 import complete_atan2
from octavo.formats.onnx_reader import read_onnx

SLOPE = "slope = Div(y, x)  acute = Atan(slope)"
TORCH = f"""{SLOPE}  above = Greater(y, zero)  left = Less(x, zero)
    up = Add(acute, pi)  down = Sub(acute, pi)  back = Where(above, up, down)
    angle = Where(left, back, acute)"""
SPELLINGS = {
    "branches": TORCH,
    "converted constants": "p = CastLike(pi, y) " + TORCH.replace("pi)", "p)"),
    "arithmetic": f"""{SLOPE}  left = Less(x, zero)  turns = CastLike(left, x)  side = Sign(y)
        half = Mul(turns, pi)  turn = Mul(half, side)  angle = Add(acute, turn)""",
}
GUARDED = TORCH.replace("angle", "raw") + "  bad = IsNaN(raw)  angle = Where(bad, zero, raw)"
CORNERS = np.array([[y, x] for v in (0.0, np.inf) for y in (v, -v) for x in (v, -v)]).T
NAMES = {np.float16: "float16", np.float32: "float", np.float64: "double"}


def model_of(nodes, dtype=np.float32):
    ports = "g ({0}[n] y, {0}[n] x) => ({0}[n] angle)".format(NAMES[dtype])
    return parse(f"{ports} {{ {nodes} }}", zero=np.array(0, dtype), pi=np.array(np.pi, dtype))


def angles(model, y, x, dtype=np.float32, fuse=False):
    feeds = {"y": np.array(y, dtype), "x": np.array(x, dtype)}
    return oc.InferenceSession(model, threads=1, fuse=fuse).run(None, feeds)[0]


@pytest.mark.parametrize("dtype", NAMES)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_two_zeros_or_infinities_have_the_angle_of_atan2(spelling, dtype):
    got = angles(model_of(SPELLINGS[spelling], dtype), *CORNERS, dtype)
    np.testing.assert_allclose(got, np.arctan2(*CORNERS), 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("fuse", [False, True])
def test_only_the_corners_change(fuse):
    y, x = [0, 0, 1, np.nan, 0, 0], [0, -0.0, -1, 0, np.nan, -1]
    # On the negative axis the graph has a value of its own, on the other side of the branch cut.
    want = [0, np.pi, 0.75 * np.pi, np.nan, np.nan, -np.pi]
    np.testing.assert_allclose(angles(model_of(TORCH), y, x, fuse=fuse), want, 1e-6)


def phases_of(nodes):
    text = f"""g (float[1, n] signal) => (float[1, m, 11] angle) {{
        bins = STFT(signal, step, , length)
        x = Gather<axis = 3>(bins, real)  y = Gather<axis = 3>(bins, imaginary)  {nodes} }}"""
    sizes = {"step": 5, "length": 20, "real": 0, "imaginary": 1}
    constants = {name: np.array(size, np.int64) for name, size in sizes.items()}
    return parse(text, zero=np.float32(0), pi=np.float32(np.pi), **constants)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("nodes", [*SPELLINGS.values(), GUARDED])
def test_the_real_bins_of_a_spectrum_have_the_phase_of_the_source(nodes, fuse):
    signal = np.random.default_rng(0).normal(size=(1, 80)).astype(np.float32)
    want = np.angle(np.fft.rfft(np.lib.stride_tricks.sliding_window_view(signal, 20, 1)[:, ::5]))
    assert (want[..., [0, 10]] > 3).any(axis=1).all()
    session = oc.InferenceSession(phases_of(nodes), threads=1, fuse=fuse)
    np.testing.assert_allclose(session.run(None, {"signal": signal})[0], want, atol=1e-4)


@pytest.mark.parametrize("fuse", [False, True])
def test_the_phase_of_silence_is_finite(fuse, tmp_path):
    onnx.save(phases_of(TORCH), tmp_path / "m.onnx")
    oc.pack(tmp_path / "m.onnx", tmp_path / "m.octavo")
    feeds = {"signal": np.zeros((1, 40), np.float32)}
    for name in ("m.onnx", "m.octavo"):
        with oc.InferenceSession(tmp_path / name, threads=1, fuse=fuse) as session:
            assert np.isin(np.abs(session.run(None, feeds)[0]), np.float32([0, np.pi])).all()
            assert not (fuse and any(step.faults for step in session.check_steps(feeds)))


def test_an_atan2_in_a_branch_is_found():
    branch = f"b () => (float[n] inner) {{ {TORCH.replace('angle', 'inner')} }}"
    nodes = f"yes = Less(zero, pi)  angle = If<then_branch = {branch}, else_branch = {branch}>(yes)"
    assert angles(model_of(nodes), [0], [0]) == 0


@pytest.mark.parametrize(
    "nodes",
    [
        "angle = Div(y, x)",
        f"{SLOPE}  angle = Identity(acute)",
        TORCH.replace("Less(x,", "Less(y,"),
        TORCH.replace("Sub(acute", "Add(acute"),
        TORCH.replace("angle", "unused") + "  angle = Add(unused, slope)",
    ],
)
def test_any_other_zero_over_zero_is_nan(nodes):
    assert np.isnan(angles(model_of(nodes), [0], [0]))


def test_a_graph_that_tests_for_nan_keeps_its_own_answer():
    assert not angles(model_of(GUARDED), *CORNERS).any()


@pytest.mark.parametrize("model", [model_of(TORCH), phases_of(TORCH), phases_of(GUARDED)])
def test_completing_twice_changes_nothing(model):
    graph = read_onnx(model).graph
    nodes = graph.nodes()
    assert complete_atan2(graph).nodes() == nodes
