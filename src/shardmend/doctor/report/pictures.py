"""The figures as HTML and SVG. Positions are percentages, so that the words keep their size on any screen."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby

from shardmend.doctor.report.figures import Bar, Cell, Curve, FileMap, Turn
from shardmend.logs.verdict import format_ranks

_HEIGHT = 150
_LOG_SCALE_ABOVE = 20
"""The ratio of the largest value to the smallest, beyond which a straight scale would show only the spike."""
_MARKS = {
    "safe": "safe checkpoint",
    "damaged": "damaged checkpoint",
    "late": "saved after the fault",
    "unread": "checkpoint, not read",
}
_CELLS = {"sound": "read, no fault", "unread": "complete, data not read", "damaged": "damaged", "missing": "missing"}
_SIGNS = {"damaged": "!", "missing": "?"}


def _legend(entries: Sequence[tuple[str, str]]) -> str:
    items = "".join(f'<li><i class="{style}"></i>{escape(text)}</li>' for style, text in entries)
    return f'<ul class="legend">{items}</ul>'


def curve_picture(curve: Curve) -> str:
    ends = [*curve.x, *(step for step, _ in curve.checkpoints if step >= min(curve.x)), curve.first_bad or curve.x[0]]
    span = min(ends), max(max(ends), min(ends) + 1)
    charts = [_chart("Loss", curve, curve.loss, span), _chart("Gradient norm", curve, curve.norm, span)]
    entries = [("first-bad", f"first bad {curve.axis}: {curve.first_bad:,.0f}")] if curve.first_bad is not None else []
    for state, words in _MARKS.items():
        steps = sorted(step for step, its in curve.checkpoints if its == state)
        entries += [(state, f"{words}: {', '.join(map(str, steps[-4:]))}{', and earlier' * (len(steps) > 4)}")] * bool(
            steps
        )
    is_broken = any(value is not None and math.isnan(value) for value in [*curve.loss, *curve.norm])
    return "".join(charts) + _legend(
        entries + [("gone", "NaN or infinite, which the Trainer logs as a loss of 0")] * is_broken
    )


def _chart(title: str, curve: Curve, values: Sequence[float | None], span: tuple[float, float]) -> str:
    pairs = [
        (100 * (x - span[0]) / (span[1] - span[0]), y) for x, y in zip(curve.x, values, strict=True) if y is not None
    ]
    if not pairs:
        return ""
    finite = [y for _, y in pairs if not math.isnan(y)] or [0.0]
    low, high = min(finite), max(finite)
    is_log = low > 0 and high > _LOG_SCALE_ABOVE * low
    scale = math.log if is_log else lambda y: y / 2  # halved, so that no difference overflows
    shapes = []
    for is_gone, group in groupby(pairs, lambda pair: math.isnan(pair[1])):
        run = list(group)
        if is_gone:
            width = max(run[-1][0] - run[0][0], 0.6)
            shapes.append(
                f'<rect class="gone" x="{min(run[0][0], 100 - width):.2f}" width="{width:.2f}" height="100"/>'
            )
        else:
            heights = (96 - 92 * (scale(y) - scale(low)) / (scale(high) - scale(low) or 1) for _, y in run)
            points = [f"{x:.2f},{height:.1f}" for (x, _), height in zip(run, heights, strict=True)]
            shapes.append(f'<polyline points="{points[0]} {" ".join(points)}"/>')
    return (
        f'<figure class="chart"><figcaption>{title}{", logarithmic" * is_log}</figcaption>'
        f'<div class="y"><span>{_number(high)}</span><span>{_number(low)}</span></div>'
        f'<svg height="{_HEIGHT}" role="img" aria-label="{title} by {curve.axis}">'
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none">{"".join(shapes)}</svg>'
        f"{''.join(_lines(curve, span))}</svg>"
        f'<div class="x"><span>{span[0]:,.0f}</span><span>{curve.axis}</span><span>{span[1]:,.0f}</span></div></figure>'
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def _lines(curve: Curve, span: tuple[float, float]) -> Iterator[str]:
    marks: list[tuple[float, str]] = [*curve.checkpoints]
    for step, state in marks + ([] if curve.first_bad is None else [(curve.first_bad, "first-bad")]):
        if step >= span[0]:
            x = f"{100 * (step - span[0]) / (span[1] - span[0]):.2f}%"
            yield f'<line class="{state}" x1="{x}" x2="{x}" y2="100%"><title>{step:,.0f}</title></line>'


def map_picture(file_map: FileMap) -> str:
    """A row for each kind of file, and a cell in it for each rank."""
    rows: dict[str, list[Cell]] = defaultdict(list)
    for cell in file_map.cells:
        folder, slash, name = cell.file.rpartition("/")
        starred = re.sub(rf"(?<!\d)0*{cell.rank}(?!\d)", "*", name, count=1) if cell.rank is not None else name
        rows[folder + slash + re.sub(r"\d+(?=-of-)|(?<=layer_)\d+", "*", starred)].append(cell)
    worst_first = sorted(rows.items(), key=lambda row: not any(cell.fault for cell in row[1]))
    body = "".join(
        f'<div class="row"><code>{escape(name)}</code><div class="cells">{"".join(map(_cell, cells))}</div></div>'
        for name, cells in worst_first[:16]
    )
    more = f"<p>... and {len(rows) - 16:,} more kinds of file.</p>" * (len(rows) > 16)
    states = {cell.state for cell in file_map.cells}
    legend = _legend([(state, words) for state, words in _CELLS.items() if state in states])
    return f'<figure class="map"><figcaption>{escape(file_map.path)}</figcaption>{body}{more}{legend}</figure>'


def _cell(cell: Cell) -> str:
    label = ("" if cell.rank is None else str(cell.rank)) + _SIGNS.get(cell.state, "")
    told = escape(f"{cell.file}: {cell.fault or _CELLS[cell.state]}")
    return f'<b class="{cell.state}" title="{told}">{label}</b>'


def turns_picture(turns: Sequence[Turn]) -> str:
    items = []
    for turn in turns:
        when = f"<small>+{turn.seconds:,.1f} s</small>" if turn.seconds else ""
        style, role = ("cause", " <em>(the cause)</em>") if turn.is_cause else ("follower", "")
        items.append(
            f'<li class="{style}"><b>{format_ranks(sorted(turn.ranks))}</b>: {escape(turn.what)}{role} {when}</li>'
        )
    return f'<ol class="turns">{"".join(items)}</ol>'


def bars_picture(bars: Sequence[Bar]) -> str:
    """On one scale, so that the card ends at the same place in each."""
    whole = max(max(bar.total_gib, bar.card_gib) for bar in bars)
    return "".join(_bar(bar, whole) for bar in bars)


def _bar(bar: Bar, whole: float) -> str:
    total = bar.total_gib
    styles = [
        {"free": "free", "asked for": "damaged"}.get(name, f"part{at}") for at, (name, _) in enumerate(bar.parts_gib)
    ]
    shown = [(style, name, size) for style, (name, size) in zip(styles, bar.parts_gib, strict=True) if size >= 0.05]
    parts = "".join(f'<i class="{style}" style="width:{100 * size / whole:.2f}%"></i>' for style, _, size in shown)
    sizes = [(style, f"{name} {size:,.1f}") for style, name, size in shown]
    return (
        f'<figure class="memory"><figcaption>{escape(bar.title)} ({total:,.1f} of {bar.card_gib:,.1f} GiB)</figcaption>'
        f'<div class="bar">{parts}<u style="left:{100 * bar.card_gib / whole:.2f}%"></u></div>'
        f"{_legend([*sizes, ('card', 'end of the card')])}</figure>"
    )
