"""One function for each model, which fills a folder."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
import transformers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from onnxruntime import quantization as ortq

from benchmarks.models.export import (
    BATCH,
    BATCH_SEQUENCE,
    CachedDecoder,
    export,
    export_single,
    pretrained,
)
from benchmarks.models.inputs import (
    CENTRED,
    IMAGENET,
    SEED,
    Feeds,
    pixels,
    save_feeds,
    text_feeds,
    token_ids,
)
from benchmarks.models.mobile import efficientnet_b0, mobilenetv3
from benchmarks.models.quantize import (
    quantize_4bit,
    quantize_dynamic,
    quantize_fused,
    quantize_static,
)

Builder = Callable[[Path], None]

MINILM = "Xenova/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(model: Path, feeds: Feeds, outputs: Sequence[str] | None = None) -> list[NDArray[Any]]:
    """Run a model once in ONNX Runtime on one thread."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return list(ort.InferenceSession(model, options).run(outputs, feeds))


def image_classifier(
    model: torch.nn.Module,
    out: Path,
    norm: tuple[Sequence[float], Sequence[float]] = IMAGENET,
    *,
    dynamo: bool = False,
    **options: Any,
) -> None:
    """Export and statically quantize a 224x224 classifier; feeds of batch 1 and 8."""
    export_single(model, out, {"pixel_values": pixels(2, norm)}, "logits", BATCH, dynamo=dynamo)
    quantize_static(out, pixels(32, norm, augment=True), **options)
    for batch in (1, 8):
        save_feeds(out, f"b{batch}", {"pixel_values": pixels(batch, norm)})


def minilm_original(out: Path) -> None:
    """Write the published float MiniLM and its feeds."""
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model.onnx"), out / "float.onnx")
    for batch, length in ((1, 16), (1, 128), (16, 128)):
        save_feeds(out, f"{batch}x{length}", text_feeds(MINILM, batch, length))


def minilm_dynamic(out: Path) -> None:
    """all-MiniLM-L6-v2 exactly as published for transformers.js."""
    minilm_original(out)
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), out / "model.onnx")


def minilm_q4(out: Path) -> None:
    """The published float all-MiniLM-L6-v2, quantized here to 4 bits."""
    minilm_original(out)
    quantize_4bit(out)


def minilm_fused(out: Path) -> None:
    """The published float all-MiniLM-L6-v2, fused and quantized here."""
    minilm_original(out)
    quantize_fused(out, heads=12, hidden=384)


def bert_original(out: Path) -> None:
    """Write the float BERT base, uncased, and its feeds."""
    repo = "google-bert/bert-base-uncased"
    model = pretrained("BertModel", repo, add_pooling_layer=False, attn_implementation="eager")
    export_single(model, out, text_feeds(repo, 2, 16), "last_hidden_state", BATCH_SEQUENCE)
    for length in (128, 384):
        save_feeds(out, f"1x{length}", text_feeds(repo, 1, length))


def bert_dynamic(out: Path) -> None:
    """BERT base in standard operators."""
    bert_original(out)
    quantize_dynamic(out)


def bert_fused(out: Path) -> None:
    """BERT base in ONNX Runtime's fused operators."""
    bert_original(out)
    quantize_fused(out, heads=12, hidden=768)


def resnet50_qdq(out: Path) -> None:
    """ResNet-50 v1.5 in QDQ form."""
    image_classifier(pretrained("ResNetForImageClassification", "microsoft/resnet-50"), out)


def resnet50_qop(out: Path) -> None:
    """ResNet-50 v1.5 in QOperator form."""
    model = pretrained("ResNetForImageClassification", "microsoft/resnet-50")
    image_classifier(model, out, quant_format=ortq.QuantFormat.QOperator)


def mobilenetv2_qdq(out: Path) -> None:
    """MobileNetV2 with seeded weights and batch norm statistics measured on photographs."""
    config = transformers.MobileNetV2Config(tf_padding=False)
    config.num_labels = 1000
    model = transformers.MobileNetV2ForImageClassification(config)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            # A positive shift before ReLU6 keeps a random net from amplifying rounding noise.
            layer.momentum = None
            torch.nn.init.uniform_(layer.weight, 0.5, 1.0)
            torch.nn.init.normal_(layer.bias, 0.0 if "reduce_1x1" in name else 1.0, 0.2)
    with torch.no_grad():
        model.train()(torch.from_numpy(pixels(16, CENTRED, augment=True)))
    image_classifier(model, out, CENTRED)


def mobilenetv3_qdq(out: Path) -> None:
    """MobileNetV3 Large: hard-swish, squeeze-excite and 5x5 depthwise convolutions."""
    image_classifier(mobilenetv3(), out)


def efficientnet_qdq(out: Path) -> None:
    """EfficientNet-B0: SiLU, and squeeze-excite in every block."""
    image_classifier(efficientnet_b0(), out)


def espcn_qdq(out: Path) -> None:
    """A 360p to 720p upscaler: SpaceToDepth, five 3x3 convolutions, DepthToSpace."""
    rng = np.random.default_rng(SEED)
    node, info = onnx.helper.make_node, onnx.helper.make_tensor_value_info
    widths = (12, 32, 32, 32, 32, 48)
    nodes = [node("SpaceToDepth", ["pixel_values"], ["x0"], "unshuffle", blocksize=2)]
    weights = []
    for i, (before, after) in enumerate(pairwise(widths)):
        kernel = rng.normal(0, (2 / (9 * before)) ** 0.5, (after, before, 3, 3))
        for name, array in ((f"w{i}", kernel), (f"b{i}", rng.normal(0, 0.05, after))):
            weights.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
        inputs = [f"x{i}", f"w{i}", f"b{i}"]
        nodes.append(node("Conv", inputs, [f"y{i}"], f"conv{i}", kernel_shape=[3, 3], pads=[1] * 4))
        if after != widths[-1]:
            nodes.append(node("Relu", [f"y{i}"], [f"x{i + 1}"], f"relu{i}"))
    last = nodes[-1].output[0]
    nodes.append(node("DepthToSpace", [last], ["upscaled"], "shuffle", blocksize=4, mode="CRD"))
    source = info("pixel_values", onnx.TensorProto.FLOAT, ["batch", 3, 360, 640])
    result = info("upscaled", onnx.TensorProto.FLOAT, ["batch", 3, 720, 1280])
    graph = onnx.helper.make_graph(nodes, "espcn", [source], [result], weights)
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), out / "float.onnx")
    unit, size = ((0, 0, 0), (1, 1, 1)), (360, 640)
    quantize_static(out, pixels(16, unit, size, augment=True), activation_type=ortq.QuantType.QInt8)
    save_feeds(out, "1x3x360x640", {"pixel_values": pixels(1, unit, size)})


def vit_qdq(out: Path) -> None:
    """ViT-B/16 at 224x224."""
    repo = "google/vit-base-patch16-224"
    model = pretrained("ViTForImageClassification", repo, attn_implementation="eager")
    image_classifier(model, out, CENTRED, op_types_to_quantize=["MatMul", "Conv", "Gemm"])


def decoder_feeds(ids: NDArray[np.int64], past: Feeds, *, positions: bool) -> Feeds:
    """Return the inputs that continue a cache with `ids`."""
    batch, length = ids.shape
    seen = next(iter(past.values())).shape[2]
    feeds: Feeds = {"input_ids": ids, "attention_mask": np.ones((batch, seen + length), np.int64)}
    if positions:
        feeds["position_ids"] = np.tile(np.arange(seen, seen + length, dtype=np.int64), (batch, 1))
    return feeds | past


def smollm_cache(batch: int, length: int) -> Feeds:
    """Return an all-zero KV cache."""
    config = transformers.AutoConfig.from_pretrained(SMOLLM)
    shape = (batch, config.num_key_value_heads, length, config.head_dim)
    return {
        f"past_key_values.{layer}.{kind}": np.zeros(shape, np.float32)
        for layer in range(config.num_hidden_layers)
        for kind in ("key", "value")
    }


def smollm_feeds(out: Path, *, positions: bool) -> None:
    """Write a 128-token prefill, and the next decode step with that prefill's real cache."""
    ids, empty = token_ids(SMOLLM, 1, 129), smollm_cache(1, 0)
    prefill = decoder_feeds(ids[:, :128], empty, positions=positions)
    present = [name.replace("past_key_values", "present") for name in empty]
    filled = dict(zip(empty, run(out / "model.onnx", prefill, present), strict=True))
    save_feeds(out, "prefill128", prefill)
    save_feeds(out, "decode128", decoder_feeds(ids[:, 128:], filled, positions=positions))


def smollm_q4(out: Path) -> None:
    """SmolLM2-135M-Instruct exported from torch, with attention in standard operators."""
    model = pretrained("LlamaForCausalLM", SMOLLM, attn_implementation="eager")
    past = smollm_cache(2, 7)
    present = [name.replace("past_key_values", "present") for name in past]
    axes = {
        **dict.fromkeys(("input_ids", "position_ids", "logits"), BATCH_SEQUENCE),
        "attention_mask": {0: "batch", 1: "total"},
        **{name: {0: "batch", 2: "past"} for name in past},
        **{name: {0: "batch", 2: "total"} for name in present},
    }
    example = decoder_feeds(token_ids(SMOLLM, 2, 5), past, positions=True)
    export(CachedDecoder(model), out, example, ["logits", *present], axes, dynamo=False)
    quantize_4bit(out)
    smollm_feeds(out, positions=True)


def smollm_q4_gqa(out: Path) -> None:
    """SmolLM2-135M-Instruct from the onnxruntime-genai model builder's CPU defaults."""
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        source = Path(hf_hub_download(SMOLLM, name)).parent
    for precision, name in (("fp32", "float.onnx"), ("int4", "model.onnx")):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
            command += ["-i", str(source), "-o", folder, "-p", precision, "-e", "cpu"]
            command += ["--extra_options", "hf_token=false"]
            result = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, check=False
            )
            if result.returncode:
                raise RuntimeError(f"the model builder failed:\n{result.stderr[-2000:]}")
            onnx.save(onnx.load(Path(folder) / "model.onnx"), out / name)
    smollm_feeds(out, positions=False)


MODELS: dict[str, Builder] = {
    "minilm-dynamic": minilm_dynamic,
    "resnet50-qdq": resnet50_qdq,
    "resnet50-qop": resnet50_qop,
    "espcn-qdq": espcn_qdq,
    "mobilenetv2-qdq": mobilenetv2_qdq,
    "mobilenetv3-qdq": mobilenetv3_qdq,
    "efficientnet-qdq": efficientnet_qdq,
    "minilm-q4": minilm_q4,
    "bert-dynamic": bert_dynamic,
    "vit-qdq": vit_qdq,
    "smollm-q4": smollm_q4,
    "minilm-fused": minilm_fused,
    "bert-fused": bert_fused,
    "smollm-q4-gqa": smollm_q4_gqa,
}
