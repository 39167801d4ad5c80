"""Convert a dynamically quantized BERT and a static ResNet-18 from `torch.ao`, and race them.

Each quantized layer is also converted by itself and run on the input that it gets in PyTorch, since
whole models amplify a rounding that goes the other way. The output is Markdown.
"""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import octavo as oc
from benchmarks.tensors import race

TEXT = Path(__file__).with_name("models") / "sample.txt"


def dynamic_bert() -> tuple[Any, dict[str, Any]]:
    import torch
    from transformers import AutoModel, AutoTokenizer

    name = "google-bert/bert-base-uncased"
    tokenize = AutoTokenizer.from_pretrained(name)
    tokens = tokenize(TEXT.read_text(), max_length=128, truncation=True, return_tensors="pt")
    model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}), dict(tokens)


def static_resnet18() -> tuple[Any, dict[str, Any]]:
    """The weights are random, with batch statistics that suit them."""
    import torch
    from torch.ao.quantization import get_default_qconfig_mapping
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    nn = torch.nn

    def convolution(inputs: int, outputs: int, size: int, stride: int) -> Any:
        filters = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return nn.Sequential(filters, nn.BatchNorm2d(outputs, momentum=1.0))

    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            first, second = (
                convolution(inputs, outputs, 3, stride),
                convolution(outputs, outputs, 3, 1),
            )
            self.path = nn.Sequential(*first, nn.ReLU(), *second)
            self.shortcut = (
                convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Sequential()
            )

        def forward(self, x: Any) -> Any:
            return nn.functional.relu(self.path(x) + self.shortcut(x))

    torch.manual_seed(0)
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = (*convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
    model, images = (
        nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head),
        torch.randn(4, 3, 224, 224),
    )
    model(images)
    prepared = prepare_fx(model.eval(), get_default_qconfig_mapping("x86"), (images,))
    prepared(images)
    return convert_fx(prepared), {"input": images[:1]}


def layer_errors(module: Any, inputs: dict[str, Any], path: Path) -> list[float]:
    """Return each layer's largest difference: in steps if it is quantized, else relative."""
    seen = []
    hooks = [
        layer.register_forward_hook(lambda layer, given, y: seen.append((layer, given[0], y)))
        for layer in module.modules()
        if hasattr(layer, "_weight_bias") and hasattr(layer, "scale")
    ]
    module(**inputs)
    for hook in hooks:
        hook.remove()
    errors = []
    for layer, x, y in seen:
        report = oc.convert_torch(layer, x, path, dynamic_axes={})
        (actual,) = oc.InferenceSession(path).run(
            None, dict.fromkeys(report.inputs, x.dequantize().numpy())
        )
        unit = y.q_scale() if y.is_quantized else y.abs().max().item()
        errors.append(float(np.abs(actual - y.dequantize().numpy()).max() / unit))
    return errors


def main() -> None:
    warnings.simplefilter("ignore")
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=oc.get_num_threads())
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    print(
        "| Model | Octavo, ms | PyTorch, ms | Speed | Output error | Layers | Largest in a layer |"
    )
    print(f"|{'---|' * 7}")
    for make in (dynamic_bert, static_resnet18):
        module, inputs = make()
        with tempfile.TemporaryDirectory() as folder:
            report = oc.convert_torch(module, inputs, Path(folder, "model.onnx"))
            errors = layer_errors(module, inputs, Path(folder, "layer.onnx"))
            with oc.InferenceSession(report.path, threads=threads) as session:
                feeds = {name: x.numpy() for name, x in inputs.items()}
                own, theirs = race(partial(session.run, None, feeds), partial(module, **inputs))
        times = f"{own / 1000:.1f} | {theirs / 1000:.1f} | {theirs / own:.2f}"
        whole = max(report.errors.values())
        print(f"| {make.__name__} | {times} | {whole:.1%} | {len(errors)} | {max(errors):.2g} |")


if __name__ == "__main__":
    main()
