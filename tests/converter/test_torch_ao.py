"""Modules of `torch.ao.quantization`, which go through the TorchScript exporter."""

import numpy as np
import pytest

import octavo as oc

torch = pytest.importorskip("torch")
nn, ao = torch.nn, torch.ao.quantization
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def results(path, *inputs):
    session = oc.InferenceSession(path)
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return session.run(None, feeds)


def arithmetic(path):
    steps = oc.InferenceSession(path).steps()
    return {step.arithmetic for step in steps if step.kind in ("conv", "depthwise", "matmul")}


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected.detach().numpy(), 0, tolerance)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quantize, self.dequantize = ao.QuantStub(), ao.DeQuantStub()
        self.conv, self.norm, self.relu = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()
        self.inner = nn.Sequential(
            nn.Conv2d(8, 8, 1, bias=False), nn.Hardswish(), nn.BatchNorm2d(8)
        )
        self.add, self.linear = torch.ao.nn.quantized.FloatFunctional(), nn.Linear(16, 5)

    def forward(self, image):
        x = nn.functional.max_pool2d(self.relu(self.norm(self.conv(self.quantize(image)))), 2)
        x = self.add.add_relu(x, self.inner(x))
        left, right = x.chunk(2, 1)
        x = nn.functional.adaptive_avg_pool2d(torch.cat([right, left], 1), (2, 1))
        return self.dequantize(self.linear(x.reshape(x.size(0), -1)))


def statically(module, x, *fused):
    module = ao.fuse_modules(module.eval(), list(fused)) if fused else module.eval()
    module.qconfig = ao.get_default_qconfig("x86")
    for part in module.modules():
        if isinstance(part, nn.ConvTranspose2d):
            part.qconfig = ao.default_qconfig
    module = ao.prepare(module)
    module(x)
    return ao.convert(module)


@pytest.mark.parametrize(("style", "extension"), [("eager", ".onnx"), ("fx", ".OCTAVO")])
def test_a_static_model_runs_on_integer_kernels(style, extension, tmp_path):
    x, path = torch.randn(6, 3, 16, 16), tmp_path / f"net{extension}"
    if style == "eager":
        module = statically(Net(), x, "conv", "norm", "relu")
    else:
        from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

        prepared = prepare_fx(Net().eval(), ao.get_default_qconfig_mapping("x86"), (x,))
        prepared(x)
        module = convert_fx(prepared)
    report = oc.convert_torch(module, x[:1], path)
    assert report.inputs == {"image": ["image_0", 3, 16, 16]}
    assert arithmetic(path) == {"uint8 x int8"}
    assert_close(results(path, x)[0], module(x), 1.01 * module.linear.scale)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, 2, 1, groups=2), (2, 4, 9)),
        (lambda: nn.ConvTranspose2d(4, 3, 3, 2, 1, 1), (2, 4, 5, 5)),
        (lambda: nn.Sequential(nn.LayerNorm(6), nn.LeakyReLU(0.2), nn.Dropout()), (2, 4, 6)),
        (
            lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.ReLU6(True), nn.Sigmoid()),
            (2, 4, 3, 3),
        ),
    ],
)
def test_static_layers_are_within_a_step(layer, shape, tmp_path):
    x = torch.randn(shape)
    module = statically(nn.Sequential(ao.QuantStub(), layer()), x)
    quantized = module[0](x)
    oc.convert_torch(module[1], quantized, tmp_path / "layer.onnx", dynamic_axes={})
    expected = module(x)
    assert_close(
        results(tmp_path / "layer.onnx", x)[0], expected.dequantize(), 1.01 * expected.q_scale()
    )


def test_a_bias_too_large_for_int32_stays_float(tmp_path):
    x, linear = torch.randn(4, 8), nn.Linear(8, 3)
    linear.weight.data[0], linear.bias.data[0] = 1e-12, 50
    module = statically(nn.Sequential(ao.QuantStub(), linear, ao.DeQuantStub()), x)
    assert oc.convert_torch(module, x, tmp_path / "m.onnx").errors["output"] < 0.01


@pytest.mark.parametrize("reduce_range", [True, False])
def test_a_dynamic_linear_rounds_as_the_module_does(reduce_range, tmp_path):
    module = ao.quantize_dynamic(
        nn.Sequential(nn.Linear(16, 8)), {"0": ao.per_channel_dynamic_qconfig}
    )
    if not reduce_range:
        # Without VNNI, PyTorch is exact on 8-bit inputs only if the weights are small.
        weight = module[0].weight().dequantize()
        module[0].set_weight_bias(torch.quantize_per_tensor(weight, 0.01, 0, torch.qint8), None)
        module[0].version = 3
    oc.convert_torch(module, torch.randn(2, 3, 16), tmp_path / "m.onnx")
    assert arithmetic(tmp_path / "m.onnx") == {"uint8 x int8"}
    for size in (1, 1e-4, 0):
        x = torch.randn(4, 5, 16) * size
        assert_close(results(tmp_path / "m.onnx", x)[0], module(x), 1e-6)


class Tagger(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.embedding, self.recurrent = nn.Embedding(50, 8), recurrent
        self.linear = nn.Linear(6 * (1 + recurrent.bidirectional), 4)

    def forward(self, tokens, scale=1.0):
        outputs, state = self.recurrent(self.embedding(tokens))
        return {"tags": self.linear(outputs) * scale, "state": state}


@pytest.mark.parametrize(
    ("recurrent", "weights"),
    [
        (lambda: nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True), "default"),
        (lambda: nn.GRU(8, 6), "float16"),
    ],
)
def test_dynamic_recurrent_models(recurrent, weights, tmp_path):
    configs = dict.fromkeys(("recurrent", "linear"), getattr(ao, f"{weights}_dynamic_qconfig"))
    configs["embedding"] = ao.float_qparams_weight_only_qconfig
    module = ao.quantize_dynamic(Tagger(recurrent()), configs)
    example = {"tokens": torch.randint(50, (2, 5)), "scale": 2.0}
    report = oc.convert_torch(module, example, tmp_path / "m.onnx")
    assert next(iter(report.errors)) == "tags"
    tokens = torch.randint(50, (3, 7))
    expected = torch.utils._pytree.tree_leaves(module(tokens, 2.0))
    for actual, wanted in zip(results(tmp_path / "m.onnx", tokens), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("cell", ["LSTMCell", "GRUCell", "RNNCell"])
def test_dynamic_cells(cell, tmp_path):
    module = ao.quantize_dynamic(nn.Sequential(getattr(nn, cell)(1, 1)))
    report = oc.convert_torch(module, torch.randn(3, 1), tmp_path / "m.onnx", dynamic_axes={})
    assert max(report.errors.values()) < 1e-5


@pytest.mark.parametrize("bits", ["", "_4bit"])
def test_embedding_bags(bits, tmp_path):
    """PyTorch's 4-bit kernel reads parameters that it has rounded to float16."""
    config = getattr(ao, f"float_qparams_weight_only_qconfig{bits}")
    bags = nn.Sequential(nn.EmbeddingBag(20, 8, mode="sum"))
    module = ao.quantize_dynamic(bags, {"0": config})[0]
    axes = {"indices": [0], "offsets": [0], "per_sample_weights": [0]}
    example = torch.arange(6), torch.tensor([0, 2]), torch.rand(6)
    oc.convert_torch(module, example, tmp_path / "m.onnx", dynamic_axes=axes)
    other = torch.randint(20, (9,)), torch.tensor([0, 3, 3, 4, 9]), torch.rand(9)
    assert_close(results(tmp_path / "m.onnx", *other)[0], module(*other), 2e-3 if bits else 1e-5)


class Branching(nn.Module):
    def __init__(self, extra):
        super().__init__()
        linear = nn.Linear(4, 4, bias=False).requires_grad_(False)
        linear.weight.zero_()
        self.linear, self.extra = ao.quantize_dynamic(nn.Sequential(linear)), extra

    def forward(self, x):
        return self.linear(x) + self.extra(x)


def test_an_axis_that_the_trace_made_a_constant_is_fixed(tmp_path):
    module = Branching(lambda x: float(x.shape[1]))
    report = oc.convert_torch(module, torch.ones(2, 3, 4), tmp_path / "m.onnx")
    assert (report.inputs, module.training) == ({"x": ["x_0", 3, 4]}, True)


def test_a_model_that_differs_from_the_module_is_not_written(tmp_path):
    module = Branching(lambda x: x * (1.5 if torch.jit.is_tracing() else 1))
    with pytest.raises(ValueError, match=r'"output".*differs.*by 50\.0%'):
        oc.convert_torch(module, torch.ones(2, 4), tmp_path / "m.onnx", dynamic_axes={})
    assert not list(tmp_path.iterdir())
    oc.convert_torch(module, torch.ones(2, 4), tmp_path / "m.onnx", dynamic_axes={}, max_error=0.6)


class Chaotic(nn.Module):
    """Any difference in rounding grows until the outputs have nothing in common."""

    def __init__(self, fault):
        super().__init__()
        self.linear, self.fault = ao.quantize_dynamic(nn.Sequential(nn.Linear(32, 32))), fault

    def forward(self, x):
        for step in range(8):
            x = torch.sin(8 * self.linear(x))
            x = x * (1 + self.fault * (torch.jit.is_tracing() and step == 2))
        return x


def test_a_sensitive_model_is_checked_step_by_step(tmp_path):
    x, path = torch.randn(4, 32), tmp_path / "m.onnx"
    assert oc.convert_torch(Chaotic(1e-3), x, path, dynamic_axes={}).errors["output"] > 0.5
    with pytest.raises(ValueError, match=r'"input of Linear call 4" differs'):
        oc.convert_torch(Chaotic(0.5), x, path, dynamic_axes={})


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None, 1), {}, "takes a torch.nn.Module"),
        ((abs, np.ones(4)), {}, "no torch.Tensor"),
        ((abs, torch.ones(2, 5)), {}, "fails on the example"),
        ((abs, torch.ones(2, 4)), {"dynamic_axes": {"y": [0]}}, "inputs are x"),
        ((abs, torch.ones(2, 4)), {"dynamic_axes": {"x": [2]}}, "no axis 2"),
        ((abs, torch.ones(2, 4)), {"max_error": -1}, "max_error"),
        ((torch.lgamma, torch.ones(2, 4)), {}, "cannot export.*lgamma"),
    ],
)
def test_errors(arguments, options, message, tmp_path):
    extra, example = arguments
    with pytest.raises(oc.OctavoError, match=message):
        oc.convert_torch(extra and Branching(extra), example, tmp_path / "m.onnx", **options)
