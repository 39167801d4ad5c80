"""Models from the Hub and from recordings, and samples that are only token ids."""

import numpy as np
import onnx
import pytest
from support.float_models import encoder, linear, normal, quantize, sentences
from support.onnx_text import parse

from octavo import OctavoError
from octavo.formats.onnx_external import ModelFiles
from octavo.quantizer.folders import quantize_folder
from octavo.quantizer.progress import quiet
from octavo.session.recordings import add_recording


def test_a_name_on_the_hub(tmp_path, target, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    (folder := tmp_path / "snapshot" / "onnx").mkdir(parents=True)
    onnx.save(encoder(), folder / "model.onnx")
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: folder.parent)
    monkeypatch.setattr(hub, "list_repo_files", lambda _: ["onnx/model.onnx", "onnx/q4.onnx"])
    report = quantize("owner/encoder", target)
    assert report.original.name == "owner/encoder"
    assert report.original.bytes == (folder / "model.onnx").stat().st_size
    with pytest.raises(OctavoError, match="does not exist"):
        quantize("missing.onnx", target)


def test_token_ids_are_enough(target):
    text = """g (int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] position_ids,
        float[b, 2, past, 4] past_key) => (float[b, n, 32] y, float[b, 2, past, 4] present) {
        ids = Add(input_ids, position_ids)  seen = Mul(ids, attention_mask)
        e = Gather(table, seen)  y = MatMul(e, w)  present = Identity(past_key) }"""
    model = parse(text, table=normal(0, 100, 32), w=normal(1, 32, 32))
    report = quantize(model, target, samples=[[1, 5, 9, 2], np.arange(7)])
    assert report.measured == 2 and 0 < report.error < 0.05


def test_each_recorded_model_is_quantized_on_its_own_samples(tmp_path):
    models = encoder(), linear(normal(0, 8, 8))
    ran, idle = (add_recording(tmp_path, x.SerializeToString(), ModelFiles(None)) for x in models)
    for number, feeds in enumerate(sentences(3)):
        np.savez(ran.samples / f"{number}.npz", **feeds)
    idle.quantized.write_bytes(b"from an earlier recording")
    outcomes = {x.recording.name: x for x in quantize_folder(tmp_path, quiet, threads=1)}
    assert outcomes[ran.name].report.within_budget and ran.quantized.exists()
    assert "never ran" in outcomes[idle.name].reason and not idle.quantized.exists()
