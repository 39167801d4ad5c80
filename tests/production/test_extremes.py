"""Small models that ask for a great deal. Each is refused, or else computed without that cost."""

import numpy as np
import onnx
import pytest
from support import processes
from support.small_models import model_of

import octavo
from octavo.compiler.pipeline import compile_stage
from octavo.errors import InvalidValueError, TooLargeError, UnsupportedError
from octavo.formats.onnx_reader import read_onnx
from octavo.jit import cache, compile, targets
from octavo.session.feeds import input_types

IMAGE = np.arange(48, dtype=np.float32).reshape(1, 3, 4, 4)
FAR = 2**30


def run(body, x, fuse=True, **arrays):
    shape = ", ".join(f"d{axis}" for axis in range(x.ndim))
    model = model_of(f"g (float[{shape}] x) => (float y) {{ {body} }}", **arrays)
    return octavo.InferenceSession(model, fuse=fuse).run(None, {"x": x})[0]


def repeated(step, count):
    return " ".join(step.format(this=f"x{i}", next=f"x{i + 1}") for i in range(count))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("body", "sizes"),
    [
        ("y = Tile(x, s)", [2**44]),
        ("y = Expand(x, s)", [2**40, 2**40, 1]),
        ("y = Pad(x, s)", [2**44, 2**62]),
        ("e = Expand(x, s) y = ReduceSum(e)", [2**25, 2**25, 1]),
        ("c = ConstantOfShape(s) r = ReduceSum(c) y = Add(x, r)", [2**25, 2**25]),
    ],
)
def test_huge_tensors_are_refused(body, sizes, fuse):
    with pytest.raises((TooLargeError, InvalidValueError), match=r"bytes|allocate|too |maximum"):
        run(body, np.ones(2, np.float32), fuse, s=sizes)


def test_a_limit_on_the_address_space_gives_octavos_error():
    script = """
        import resource
        from support.small_models import model_of

        def session(body, fuse):
            model = model_of(f"g (float[n, m] x) => (float y) {{ {body} }}")
            return octavo.InferenceSession(model, threads=1, fuse=fuse)

        row = np.ones((1, 12_000), np.float32)
        square = "t = Transpose(x) s = Add(x, t)"
        cases = [
            (f"{square} y = Identity(s)", row),  # An output.
            (f"{square} p = MatMul(s, s) y = ReduceMax(p)", row),  # Working memory.
            ("y = Relu(x)", np.broadcast_to(row, (12_000, 12_000))),  # A contiguous copy of a feed.
        ]
        runs = [(session(body, fuse), x) for body, x in cases for fuse in (True, False)]
        before = [each.run(None, {"x": row[:, :3]}) for each, _ in runs]
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + (256 << 20),) * 2)
        for (each, x), expected in zip(runs, before):
            try:
                each.run(None, {"x": x})
            except MemoryError as error:
                print(type(error).__name__)
            np.testing.assert_array_equal(each.run(None, {"x": row[:, :3]}), expected)
    """
    assert processes.run(script).split() == ["TooLargeError"] * 6


def test_too_many_axes_are_refused():
    with pytest.raises(UnsupportedError, match="64 axes"):
        run("y = Reshape(x, s)", np.ones(1, np.float32), s=[1] * 65)


def test_recurrent_weights_of_another_dtype_are_refused():
    weights = {"w": np.ones((1, 6, 2), "f"), "r": np.ones((1, 6, 2), np.int32)}
    with pytest.raises(octavo.OctavoError, match="one dtype"):
        run("y = GRU<hidden_size = 2>(x, w, r)", np.ones((3, 1, 2), "f"), **weights)


def test_windows_far_larger_than_the_image():
    window = f"kernel_shape = [{2 * FAR - 1}, {2 * FAR - 1}], pads = {[FAR - 1] * 4}"
    assert (run(f"y = MaxPool<{window}>(x)", IMAGE) == IMAGE[..., 3:, 3:]).all()
    spread = f"group = 3, dilations = [{FAR}, {FAR}], pads = {[FAR] * 4}"
    assert (run(f"y = Conv<{spread}>(x, w)", IMAGE, w=np.ones((3, 1, 3, 3), "f")) == IMAGE).all()
    with pytest.raises(InvalidValueError, match=r"below 2\*\*31"):
        run(f"y = Conv<strides = [{2**62}, 1]>(x, w)", IMAGE, w=np.ones((3, 3, 1, 1), "f"))


@pytest.mark.parametrize(
    ("step", "count", "definition"),
    [
        ("a{this} = Add({this}, c) {next} = Mul(a{this}, {this})", 24, lambda n: (n + 3) * n),
        ("a{this} = Div({this}, c) {next} = Add(a{this}, {this})", 40, lambda n: n // 3 + n),
        ("a{this} = Mul({this}, c) {next} = Div(a{this}, d)", 300, lambda n: n * 3 // 2),
    ],
    ids=["squares", "doubles", "nests"],
)
def test_arithmetic_on_sizes_that_grows_without_end(step, count, definition):
    body = f"x0 = Shape(x) {repeated(step, count)} y = Identity(x{count})"
    for length in (1, 0):
        expected = np.array([length])
        for _ in range(count):
            expected = definition(expected)
        assert run(body, np.ones(length, np.float32), c=[3], d=[2]) == expected


def test_a_long_recipe_that_reads_each_step_twice():
    body = f"x0 = Identity(c) {repeated('{next} = Max({this}, {this})', 1200)} y = Add(x, x1200)"
    assert (run(body, np.ones(1, np.float32), c=np.ones(20_000, np.float32)) == 2).all()


def test_names_do_not_reach_generated_code():
    name = 'hostile"); call void @abort()\n'
    model = model_of("g (float[N, 7] x) => (float[N, 7] y) { y = Softsign(x) }")
    (node,), (x,), (y,) = model.graph.node, model.graph.input, model.graph.output
    node.name = x.type.tensor_type.shape.dim[0].dim_param = x.name = node.input[0] = name
    y.name = node.output[0] = f"{name} too"
    assert (octavo.InferenceSession(model).run(None, {name: np.ones((2, 7), "f")})[0] == 0.5).all()
    loaded, generators = read_onnx(model), {}
    with cache.collecting(targets.current(), generators) as target:
        compile_stage(loaded.graph, input_types(loaded.inputs), target)
    texts = [compile.generate(generator, target).text() for generator in generators.values()]
    assert texts and not any("hostile" in text for text in texts)


def test_a_model_over_two_gigabytes(tmp_path):
    rows, width = 2**19 + 8, 4096
    with (tmp_path / "table.bin").open("wb") as file:  # All but its last row is a hole.
        file.seek((rows - 1) * width)
        file.write(bytes([7]) * width)
    model = model_of("g (int64[N] ids) => (uint8[N, 4096] y) { y = Gather(table, ids) }")
    table = model.graph.initializer.add(name="table", dims=[rows, width])
    table.data_type, table.data_location = onnx.TensorProto.UINT8, onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with octavo.InferenceSession(tmp_path / "model.onnx") as session:
        (y,) = session.run(None, {"ids": [0, rows - 1, -1, -2]})
    assert y.min(axis=1).tolist() == y.max(axis=1).tolist() == [0, 7, 7, 0]
