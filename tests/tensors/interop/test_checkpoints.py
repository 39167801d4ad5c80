"""What PyTorch's quantized modules and torchao keep in a `state_dict`."""

import pickle

import numpy as np
import pytest
from support.tensors import assert_identical

import octavo as oc

torch = pytest.importorskip("torch")
nn, ao = torch.nn, torch.ao.quantization
pytestmark = pytest.mark.filterwarnings("ignore")


def saved(tensors, tmp_path):
    oc.save(tensors, tmp_path / "checkpoint")
    return oc.load(tmp_path / "checkpoint")


def test_a_state_dict_is_saved_whole(tmp_path):
    layers = {
        "linear": nn.Linear(8, 4),
        "bare": nn.Linear(8, 4, bias=False),
        "table": nn.Embedding(10, 8),
        "lstm": nn.LSTM(8, 4, bidirectional=True),
        "cell": nn.GRUCell(8, 4),
    }
    configs = dict.fromkeys(layers, ao.default_dynamic_qconfig)
    configs["table"] = ao.float_qparams_weight_only_qconfig
    model = ao.quantize_dynamic(nn.ModuleDict(layers), configs)
    model["conv"] = torch.ao.nn.quantized.Conv2d(2, 2, 1, bias=False)
    loaded = saved({"model": model.state_dict(), "epoch": 3}, tmp_path)
    expected = {
        "linear.weight": model.linear.weight(),
        "linear.bias": model.linear.bias(),
        "bare.weight": model.bare.weight(),
        "table.weight": model.table.weight(),
        "conv.weight": model.conv.weight(),
        **{
            f"lstm.{name}": x
            for name, x in (model.lstm.get_weight() | model.lstm.get_bias()).items()
        },
        **{
            f"cell.{name}": x
            for name, x in (model.cell.get_weight() | model.cell.get_bias()).items()
        },
    }
    for name, x in expected.items():
        name = name.replace("_l0_reverse", "@1").replace("_l0", "@0")
        if "@" in name:
            name = f"lstm.cells.{name[-1]}.{name[5:-2]}"
        assert_identical(loaded.pop(f"model.{name}"), oc.from_torch(x))
    assert all(name.endswith(("scale", "zero_point", "epoch")) for name in loaded)


def test_an_error_names_the_key(tmp_path):
    with pytest.raises(oc.OctavoError, match=r"'optimizer\.name', a str"):
        saved({"x": [1], "optimizer": {"name": "adam"}}, tmp_path)
    with pytest.raises(oc.OctavoError, match=r"both be saved as 'a\.b'"):
        saved({"a.b": [1], "a": {"b": [2]}}, tmp_path)


@pytest.mark.parametrize("dtype", ["quint8", "quint4x2"])
def test_float_zero_points_keep_their_values(dtype, tmp_path):
    torch.manual_seed(0)
    real, parameters = torch.randn(40, 20), (torch.rand(40) / 8 + 0.1, torch.rand(40) * 30 - 8)
    theirs = torch.quantize_per_channel(real, *parameters, 0, getattr(torch, dtype))
    x, values = oc.from_torch(theirs), theirs.dequantize().numpy()
    assert x.qscheme() == theirs.qscheme()
    assert x.q_per_channel_zero_points().tolist() == parameters[1].tolist()
    assert_identical(oc.quantize_per_channel(real, *parameters, 0, x.dtype), x)
    assert torch.equal(x.to_torch().dequantize(), theirs.dequantize())
    for move in (lambda a: a, lambda a: a[3], lambda a: a[[[1, 2], [3, 1]], :], lambda a: a.T):
        np.testing.assert_array_equal(move(x).numpy(), move(values))
        assert_identical(saved({"x": move(x)}, tmp_path)["x"], move(x))
        assert_identical(pickle.loads(pickle.dumps(move(x))), move(x))
    np.testing.assert_array_equal(x.relu().numpy(), values.clip(0))
    np.testing.assert_array_equal(oc.concat([x, x]).numpy(), np.concatenate([values] * 2))
    np.testing.assert_allclose(oc.linear(x[0], x).numpy(), values @ values[0], 1e-5, 1e-3)
    np.testing.assert_allclose(
        oc.embedding_bag([[1, 2]], x).numpy()[0], values[1:3].mean(0), 1e-6, 1e-6
    )
    x[2] = values[2].mean()
    assert abs(x[2] - values[2].mean()).max() <= parameters[0][2] / 2


def test_torchao_tensors_keep_their_values(tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

    torch.manual_seed(0)
    asymmetric = torchao.MappingType.ASYMMETRIC
    for config, dtype in (
        (torchao.Int8WeightOnlyConfig(set_inductor_config=False), oc.qint8),
        (torchao.IntxWeightOnlyConfig(torch.int8, torchao.PerGroup(16), asymmetric), oc.qint8),
        (torchao.IntxWeightOnlyConfig(torch.int4, torchao.PerGroup(32)), oc.qint4),
        (PrototypeInt4WeightOnlyConfig(32, set_inductor_config=False), oc.qint4),
    ):
        torchao.quantize_(layer := nn.Linear(64, 80, bias=False), config)
        weight, expected = (
            saved(layer.state_dict(), tmp_path)["weight"],
            layer(torch.eye(64)).detach(),
        )
        assert weight.dtype is dtype
        np.testing.assert_allclose(weight.numpy().T, expected, 0, 1e-7)
        np.testing.assert_allclose(oc.linear(np.eye(64), weight).numpy(), expected, 0, 1e-7)

    integers, (scales, offsets) = (
        torch.randint(-8, 8, (4, 64), dtype=torch.int8),
        torch.rand(2, 2, 4),
    )
    packed = integers[:, ::2] & 15 | integers[:, 1::2] << 4
    weight = torchao.Int4Tensor(packed, scales, offsets, [1, 32], integers.shape)
    expected = integers.reshape(4, 2, 32) * scales.T[..., None] + offsets.T[..., None]
    np.testing.assert_allclose(oc.from_torch(weight).numpy(), expected.flatten(1), 0, 1e-6)
