"""Comparisons as SVG, and as one HTML page that needs no other file, script or network."""

from collections.abc import Callable, Iterator, Sequence
from html import escape
from itertools import groupby
from math import ceil, floor, log10
from pathlib import Path

from retry_proxy.config.units import spell_duration
from retry_proxy.simulator.comparison import STEPS, Comparison, Points, percent, verdict

WIDTH, HEIGHT = 320, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 306, 34, 184  # the edges of the plot

_INK = "#727c88"  # all colours are mid-tones, to read on light and dark alike
# Runs often coincide, so each is drawn thinner than the one under it. The last is the subject.
_PENS = (("#8b949e", 6, 0.5), ("#d9730d", 3.5, 1), ("#2f81f7", 2, 1))
_TEXT = f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12" fill="{_INK}"'
# For each series: its title, and how a value on its axis is written.
_PANELS: dict[str, tuple[str, Callable[[float], str]]] = {
    "success": ("Requests that succeed", "{:.0%}".format),
    "fallback": ("Served by the fallback", "{:.0%}".format),
    "upstream_rate": ("Upstream requests a second", "{:,g}".format),
    "p99": ("Client's wait, p99", spell_duration),
}
_KEY = (
    "The proxy's own engine, run in virtual time. <b>Success</b> is a whole, good response from "
    "the route's upstream before the client gives up. <b>Load</b> is upstream requests for each "
    "client request. Success and wait are drawn at the time a request was sent; red shading marks "
    "the outage."
)


def poster(comparison: Comparison) -> str:
    """All the measures side by side under a legend."""
    # Requests that are all sent at once give a single point, which is not worth a panel.
    first, *_ = comparison.series.values()
    shown = [measure for measure in _PANELS if first[measure].count(None) != STEPS - 1]
    if not any(each["fallback"] for each in comparison.figures.values()):
        shown = [measure for measure in shown if measure != "fallback"]
    story = comparison.story()
    shaded = " Shaded: the outage." if comparison.scenario.upstreams[0].outage else ""
    parts = [
        f'<text y="18" font-size="16" font-weight="600">{escape(story)}</text>',
        f'<text y="38" font-size="13">Simulated: {escape(comparison.clients())}{shaded}</text>',
    ]
    pens = [colour for colour, _, _ in _PENS[-len(comparison.figures) :]]
    for index, (name, figures) in enumerate(comparison.figures.items()):
        parts.append(
            f'<g transform="translate({index * WIDTH} 68)" font-size="13">'
            f'<rect y="-7" width="20" height="5" rx="2" fill="{pens[index]}"/>'
            f'<text x="27"><tspan font-weight="600">{escape(name)}</tspan>'
            f" {percent(figures['success'])} succeed, load {figures['load']:.2f}</text></g>"
        )
    for index, panel in enumerate(shown):
        parts.append(f'<g transform="translate({index * WIDTH} 84)">{_draw(panel, comparison)}</g>')
    width, height = WIDTH * max(len(shown), len(pens)), HEIGHT + 84
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" role="img" aria-label="{escape(story)}" {_TEXT}>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _draw(measure: str, comparison: Comparison) -> str:
    (title, label), span = _PANELS[measure], comparison.span
    lines = [each[measure] for each in comparison.series.values()]
    peak = max(point or 0.0 for points in lines for point in points)
    most = 1 if measure in ("success", "fallback") else peak or 1
    grid = _round_up(most / 5)
    rows = ceil(most / grid - 1e-9)

    def x(moment: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * moment / span, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / (grid * rows), 1)

    parts = [f'<text y="16" font-size="13" font-weight="600">{escape(title)}</text>']
    if outage := comparison.scenario.upstreams[0].outage:
        start, end = min(outage.start, span), min(outage.start + outage.length, span)
        size = f'width="{x(end) - x(start):.1f}" height="{_BOTTOM - _TOP}"'
        parts.append(f'<rect x="{x(start)}" y="{_TOP}" {size} fill="#e5534b" opacity=".13"/>')
    for value in (grid * count for count in range(rows + 1)):
        parts.append(
            f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="{_INK}" opacity=".25"/>'
            f'<text x="{_LEFT - 7}" y="{y(value)}" dy="4" text-anchor="end">{label(value)}</text>'
        )
    tick = max(1, round(_round_up(span / 6)))
    for moment in range(0, span + 1, tick):
        parts.append(
            f'<text x="{x(moment)}" y="{_BOTTOM + 19}" text-anchor="middle">{moment}s</text>'
        )
    pens = _PENS[-len(lines) :]
    for points, (colour, width, opacity) in zip(lines, pens, strict=True):
        path = "".join(_strokes(points, [x((n + 0.5) * span / STEPS) for n in range(STEPS)], y))
        parts.append(
            f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{width}" '
            f'opacity="{opacity}" stroke-linecap="round" stroke-linejoin="round"/>'
        )
    return "\n".join(parts)


def _strokes(points: Points, xs: list[float], y: Callable[[float], float]) -> Iterator[str]:
    """The line breaks where nothing was measured. A point that stands alone is a dash."""
    spots = (None if point is None else (x, y(point)) for x, point in zip(xs, points, strict=True))
    for _, group in groupby(spots, key=bool):
        if stroke := [f"{spot[0]} {spot[1]}" for spot in group if spot]:
            yield f"M{'L'.join(stroke)}{'m-2 0h4' if len(stroke) == 1 else ''}"


def _round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** floor(log10(value))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= value * (1 - 1e-9))


def page(subject: str, comparisons: Sequence[Comparison]) -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>Simulation of {escape(subject)}</title>\n<style>\n{style}</style>",
            f"<header><h1>Simulation of {escape(subject)}</h1><p>{_KEY}</p></header>",
            *map(_section, comparisons),
            "<section><h2>Verdict</h2>",
            *(f"<p>{escape(line)}</p>" for line in verdict(comparisons)),
            "</section>",
            "</html>\n",
        ]
    )


def _section(comparison: Comparison) -> str:
    name, (headings, *rows) = escape(comparison.scenario.name), comparison.table()
    body = "".join(_row("td", row) for row in rows)
    table = f"<table><thead>{_row('th', headings)}</thead><tbody>{body}</tbody></table>"
    return f'<section id="{name}"><h2>{name}</h2>\n{poster(comparison)}{table}</section>'


def _row(tag: str, texts: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"
