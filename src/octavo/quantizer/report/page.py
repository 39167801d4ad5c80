"""A report as a web page, with no scripts and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

from octavo.quantizer.report.findings import LayerReport

_WORST = 5

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2024; --faint: #60666e; --rule: #dfe2e6;
  --paper: #fff; --bar: #4a7fb5; --worst: #c4501b }
@media (prefers-color-scheme: dark) { :root { --ink: #e8eaed; --faint: #a0a6ae; --rule: #363a40;
  --paper: #17191c; --bar: #6fa3d8; --worst: #f08a55 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin: 0 }
h2 { font-size: 1.1rem; margin: 2rem 0 0 }
h1, p, dd, td:nth-child(2) { overflow-wrap: anywhere }
p { color: var(--faint); margin: .2rem 0 .8rem }
dl { display: grid; grid-template-columns: auto 1fr; gap: .2rem 1.5rem }
dt { font-weight: 600 }
dd { margin: 0 }
dd:first-of-type { font-weight: 600 }
.chart { position: relative; display: flex; height: 11rem; margin: 1.4rem 0 0 3.6rem }
.chart a { flex: 1; min-width: 0; max-width: 4rem; display: flex; align-items: end; z-index: 1 }
.chart a:hover, tr:target { background: var(--rule) }
.chart i { display: block; width: 80%; margin: 0 auto; background: var(--bar) }
.chart .worst i { background: var(--worst) }
.chart span { position: absolute; left: 0; right: 0; border-top: 1px solid var(--rule) }
.chart b { position: absolute; right: 100%; top: -.65rem; padding-right: .5rem; font-weight: 400 }
.chart b, .axis { font-size: .8rem; color: var(--faint) }
.axis { margin: .2rem 0 0 3.6rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: .9rem;
  font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem .8rem .25rem 0; border-bottom: 1px solid var(--rule) }
td:nth-child(2) { min-width: 12rem }
.number { text-align: right; white-space: nowrap }
tr.worst td:first-child, tr.worst td:last-child { color: var(--worst); font-weight: 600 }
"""


def render(
    title: str,
    facts: Mapping[str, str],
    notes: Sequence[str],
    layers: Sequence[LayerReport],
    ranked: Sequence[LayerReport],
) -> str:
    """`ranked` are the layers that have an effect, the largest first."""
    title, worst = escape(title), ranked[:_WORST]
    terms = (f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in facts.items())
    parts = [f"<h1>{title}</h1>", f"<dl>{''.join(terms)}</dl>"]
    parts += [f"<p>{escape(note)}</p>" for note in notes]
    if worst:
        parts += [
            "<h2>Effect on the output</h2>",
            "<p>The error that the output would have if only this layer were quantized. "
            "The layers with most are orange. Click a bar to find its layer.</p>",
            _chart(layers, worst, lambda layer: layer.effect),
            "<h2>Each layer's own error</h2>",
            "<p>What the layer adds to its result, with all that lies between it and the layers "
            "before it.</p>",
            _chart(layers, worst, lambda layer: layer.own_error),
        ]
    if layers:
        parts += [
            "<h2>Layers, worst first</h2>" if worst else "<h2>Layers</h2>",
            _table(layers, worst),
        ]
    body = "\n".join(parts)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title><style>{_STYLE}</style></head>\n<body>\n{body}\n</body></html>\n"
    )


def _chart(
    layers: Sequence[LayerReport],
    worst: Sequence[LayerReport],
    height_of: Callable[[LayerReport], float | None],
) -> str:
    heights = [height_of(layer) or 0 for layer in layers]
    largest = max(filter(math.isfinite, heights), default=0) or 1
    unit = 10 ** math.floor(math.log10(largest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if largest <= 5 * unit * factor)
    count = math.ceil(largest / step)
    rules = (
        f'<span style="bottom:{i / count:.1%}"><b>{i * step:.3g}</b></span>'
        for i in range(count + 1)
    )
    bars = (
        f'<a href="#layer{number}" class="{"worst" * (layer in worst)}" '
        f'title="{number}. {escape(layer.name)}: {_figure(height_of(layer)) or "not measured"}">'
        f'<i style="height:{min(1, height / (count * step)):.1%}"></i></a>'
        for number, (layer, height) in enumerate(zip(layers, heights, strict=True), 1)
    )
    return (
        f'<div class="chart">{"".join([*rules, *bars])}</div>'
        f'<div class="axis">Relative RMS error of layers 1 to {len(layers)}, in running order</div>'
    )


def _table(layers: Sequence[LayerReport], worst: Sequence[LayerReport]) -> str:
    shown = 3 if any(layer.precision for layer in layers) else 2

    def row(tag: str, number: str, texts: Sequence[str], figures: Sequence[str]) -> str:
        cells = [f"<{tag}>{escape(text)}</{tag}>" for text in (number, *texts[:shown])]
        return "".join(cells + [f'<{tag} class="number">{text}</{tag}>' for text in figures])

    head = row("th", "#", ["Layer", "Operator", "Precision"], ["Weights", "Own error", "Effect"])
    rows = [
        f'<tr id="layer{number}" class="{"worst" * (x in worst)}">'
        + row(
            "td",
            str(number),
            [x.name, x.operator, x.precision],
            [f"{x.weights:,}", _figure(x.own_error), _figure(x.effect)],
        )
        + "</tr>"
        for number, x in sorted(enumerate(layers, 1), key=lambda n: -(n[1].effect or 0))
    ]
    return "\n".join([f'<div class="scroll"><table><tr>{head}</tr>', *rows, "</table></div>"])


def _figure(error: float | None) -> str:
    return "" if error is None else f"{error:.4f}"
