"""A bar chart of speed relative to a peer, as SVG."""

from collections.abc import Mapping
from xml.sax.saxutils import escape

_COLOURS = ("#0072b2", "#e69f00", "#009e73")
_LEFT, _TOP, _WIDTH, _BAR = 130, 60, 480, 16


def draw(title: str, peer: str, ratios: Mapping[str, Mapping[str, float]]) -> str:
    """`ratios[workload][backend]` is the peer's time over ours. A dashed line marks the peer."""
    backends = list(dict.fromkeys(backend for row in ratios.values() for backend in row))
    unit = _WIDTH / max(1.25, *(ratio for row in ratios.values() for ratio in row.values()))
    parts, y = [_text(10, 20, title)], _TOP
    for index, backend in enumerate(backends):
        parts += [_bar(10 + 170 * index, 32, 12, index), _text(28 + 170 * index, 44, backend)]
    for workload, row in ratios.items():
        parts.append(_text(10, y + 12, workload))
        for backend, ratio in row.items():
            parts.append(_bar(_LEFT, y, ratio * unit, backends.index(backend)))
            parts.append(_text(_LEFT + ratio * unit + 5, y + 12, f"{ratio:.2f}×"))
            y += _BAR
        y += _BAR // 2
    parts.append(f'<path d="M{_LEFT + unit:.1f} {_TOP - 5}V{y}" stroke="black" stroke-dasharray="4"/>')
    parts.append(_text(_LEFT + unit - 30, y + 14, peer))
    size = f'width="{_LEFT + _WIDTH + 70}" height="{y + 24}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y}">{escape(text)}</text>'


def _bar(x: float, y: float, width: float, series: int) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR - 2}" fill="{_COLOURS[series % len(_COLOURS)]}"/>'
