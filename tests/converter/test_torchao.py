"""PT2E and torchao modules, which go through the exporter built on `torch.export`."""

import numpy as np
import pytest

import octavo as oc

torch = pytest.importorskip("torch")
ao = pytest.importorskip("torchao.quantization")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


def converted(module, example, path, other):
    report = oc.convert_torch(module, example, path)
    assert all(shape[0] == f"{name}_0" for name, shape in report.inputs.items())
    session = oc.InferenceSession(path)
    (actual,) = session.run(None, dict.fromkeys(report.inputs, other.numpy()))
    products = [step.arithmetic for step in session.steps() if step.kind in ("conv", "matmul")]
    return actual, products


def test_weight_only_forms_keep_their_bits(tmp_path):
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

    torch.manual_seed(0)
    configs = [
        ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)),
        ao.Int8WeightOnlyConfig(set_inductor_config=False),
        ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        PrototypeInt4WeightOnlyConfig(32, set_inductor_config=False),
    ]
    module = nn.Sequential(nn.Embedding(300, 64), *(nn.Linear(64, 64) for _ in range(3))).bfloat16()
    for layer, config in zip(module, configs, strict=True):
        ao.quantize_(layer, config, lambda *_: True)
    before, tokens = [layer.weight for layer in module], torch.randint(300, (3, 7))
    actual, products = converted(module, tokens[:1, :4], tmp_path / "m.onnx", tokens)
    np.testing.assert_allclose(actual, module(tokens).float().detach(), 0, 0.01)
    assert products == ["float32 x int8", "float32 x int4", "float32 x int4"]
    assert all(layer.weight is weight for layer, weight in zip(module, before, strict=True))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_pt2e(is_dynamic, tmp_path):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    torch.manual_seed(0)
    layers = [] if is_dynamic else [nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()]
    module, x = (
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 5)).eval(),
        torch.randn(3, 4, 4, 4),
    )
    config = x86.get_default_x86_inductor_quantization_config(
        is_dynamic=is_dynamic, reduce_range=True
    )
    exported = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    prepared = prepare_pt2e(exported.module(), x86.X86InductorQuantizer().set_global(config))
    prepared(x)
    module, other = convert_pt2e(prepared), 2 * torch.randn(5, 4, 4, 4)
    actual, products = converted(module, x, tmp_path / "m.octavo", other)
    np.testing.assert_allclose(actual, module(other).detach(), 0, 1e-5)
    assert set(products) == {"uint8 x int8"}
