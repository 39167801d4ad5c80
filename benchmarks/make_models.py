"""Build a set of real quantized ONNX models, each with realistic inputs.

    python -m benchmarks.make_models OUT_DIR [NAME ...]

Each model gets a folder OUT_DIR/<name> holding model.onnx (quantized), float.onnx (the
original) and one feeds_<label>.npz per input shape. Folders that exist are skipped.
Every model is either a published file or the work of ONNX Runtime's own tools.

    minilm-dynamic    all-MiniLM-L6-v2, the published dynamic int8 file
    resnet50-qdq      ResNet-50, static QDQ, u8 activations, per-channel s8 weights
    resnet50-qop      the same in QOperator form
    espcn-qdq         2x super-resolution net, seeded weights, static QDQ, s8 activations
    mobilenetv2-qdq   MobileNetV2 1.0, seeded weights, static QDQ
    mobilenetv3-qdq   MobileNetV3 Large, static QDQ
    efficientnet-qdq  EfficientNet-B0, static QDQ
    minilm-q4         all-MiniLM-L6-v2, 4-bit MatMulNBits
    bert-dynamic      BERT base, dynamic int8
    vit-qdq           ViT-B/16, static QDQ on MatMul, Conv and Gemm
    smollm-q4         SmolLM2-135M-Instruct with a KV cache, 4-bit MatMulNBits
    minilm-fused      all-MiniLM-L6-v2, dynamic int8 with com.microsoft QAttention
    bert-fused        BERT base, dynamic int8 with com.microsoft QAttention
    smollm-q4-gqa     SmolLM2-135M-Instruct, 4-bit with com.microsoft GroupQueryAttention
"""

import argparse
import logging
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from benchmarks.models.inputs import SEED
from benchmarks.models.recipes import MODELS, Builder, run


def build(builder: Builder, target: Path) -> None:
    """Build one model; its folder appears only after every feeds file has run."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    torch.manual_seed(SEED)
    builder(partial)
    for path in sorted(partial.glob("feeds_*.npz")):
        with np.load(path) as feeds:
            outputs = run(partial / "model.onnx", dict(feeds))
        if not all(np.isfinite(output).all() for output in outputs):
            raise ValueError(f"{target.name} gives non-finite output on {path.name}")
    partial.rename(target)


def main(models: Mapping[str, Builder], description: str | None) -> None:
    """Build the models named on the command line, or all of them."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR")
    parser.add_argument("names", nargs="*", metavar="NAME")
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(models)):
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(models)}")
    logging.getLogger().setLevel(logging.WARNING)  # Importing the 4-bit quantizer sets INFO.
    torch.set_num_threads(1)
    for name in args.names or models:
        if (args.out_dir / name).exists():
            print(f"{name}: exists, skipped", flush=True)
            continue
        start = time.perf_counter()
        build(models[name], args.out_dir / name)
        print(f"{name}: built in {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main(MODELS, __doc__)
