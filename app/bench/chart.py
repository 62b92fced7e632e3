"""Draws the results as an SVG, with a panel for each figure and a bar for each server."""

import math
from collections.abc import Iterator
from html import escape

from app.bench.comparison import BARE_LOOP
from app.bench.figures import FIGURES
from app.bench.report import Score, quantity, scores
from app.bench.results import Results
from app.bench.workloads import FOOTPRINT

_COLUMNS, _PANEL_WIDTH, _MARGIN = 3, 290, 24
_BAR_LENGTH, _BAR_HEIGHT, _BAR_PITCH, _PANEL_HEADING = 170, 14, 19, 56
_RIVAL_COLORS = ("#8b949e", "#c2c9d1", "#d9a441", "#56a67a", "#b07cc6")
_STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 }
.name { font-size: 14px; font-weight: 600 } .note { fill: #656d76 }
.paper { fill: #fff } .range { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .note { fill: #9198a1 }
  .paper { fill: #0d1117 } .range { stroke: #e6edf3 }
}"""


def chart(results: Results) -> str:
    measured = {measurement.server for measurement in results.measurements} - {BARE_LOOP}
    servers = [name for name in results.servers if name in measured]
    drawn = [s for s in scores(results) if s.values and s.workload != FOOTPRINT]
    # When servers are compared, leave out the figures that only one of them has.
    drawn = [score for score in drawn if len(score.values) > 1] or drawn
    top = _MARGIN + 20 * len(servers) + 28
    panel_height = _PANEL_HEADING + _BAR_PITCH * len(servers)
    shapes = list(_legend(results, servers))
    for index, score in enumerate(drawn):
        row, column = divmod(index, _COLUMNS)
        x, y = _MARGIN + column * _PANEL_WIDTH, top + row * panel_height
        shapes += [f'<g transform="translate({x} {y})">', *_panel(score, servers), "</g>"]
    width = 2 * _MARGIN + _COLUMNS * _PANEL_WIDTH
    height = top + math.ceil(len(drawn) / _COLUMNS) * panel_height
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img">',
            f"<title>Benchmark of {escape('; '.join(servers))}</title><style>{_STYLE}</style>",
            f'<rect class="paper" width="{width}" height="{height}" rx="8"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _legend(results: Results, servers: list[str]) -> Iterator[str]:
    for index, name in enumerate(servers):
        y = _MARGIN + 20 * index
        yield _bar(_MARGIN, y, _BAR_HEIGHT, index)
        yield _text(_MARGIN + 22, y + 11, name)
    setup = (f"{key}: {results.setup[key]}" for key in ("model", "threads") if key in results.setup)
    for index, line in enumerate(["Bars are medians; lines are ranges.", *setup]):
        yield _text(_MARGIN + _PANEL_WIDTH, _MARGIN + 20 * index + 11, line, "note")


def _panel(score: Score, servers: list[str]) -> Iterator[str]:
    figure = FIGURES[score.figure]
    ratio = next((score.ratios[name] for name in servers if name in score.ratios), None)
    yield _text(0, 12, score.workload + (f" · {ratio.median:.2f}x" if ratio else ""), "name")
    better = "more" if figure.more_is_better else "less"
    yield _text(0, 28, f"{figure.label}, {better} is better", "note")
    bars = [(i, score.values[name]) for i, name in enumerate(servers) if name in score.values]
    scale = _BAR_LENGTH / (max((spread.high for _, spread in bars), default=0) or 1)
    for row, (index, spread) in enumerate(bars):
        y = 36 + row * _BAR_PITCH
        low, high = spread.low * scale, spread.high * scale
        yield _bar(0, y, max(spread.median * scale, 1), index)
        yield f'<path class="range" d="M{low:.1f} {y + _BAR_HEIGHT / 2}H{high:.1f}"/>'
        yield _text(high + 6, y + 11, quantity(spread.median, score.figure))


def _bar(x: float, y: float, length: float, server: int) -> str:
    color = _RIVAL_COLORS[(server - 1) % len(_RIVAL_COLORS)] if server else "#2f81f7"
    size = f'width="{length:.1f}" height="{_BAR_HEIGHT}"'
    return f'<rect x="{x}" y="{y}" {size} rx="2" fill="{color}"/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" class="{style}">{escape(words)}</text>'
