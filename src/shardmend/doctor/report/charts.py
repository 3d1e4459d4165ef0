"""Draws the figures as HTML and SVG. Positions are percentages, so that text keeps its size on any screen."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby

from shardmend.doctor.report.figures import FileCell, FileMap, LossCurve, MemoryBar, RankGroup
from shardmend.logs.verdict import format_ranks

_CHART_HEIGHT_PX = 150
_MAX_LINEAR_RATIO = 20
"""If the largest value exceeds the smallest by more than this factor, a linear scale would show only the spike."""
_MIN_BAND_PERCENT = 0.6
_MAX_STEPS_IN_LEGEND = 4
_MAX_FILE_ROWS = 16
_MIN_VISIBLE_GIB = 0.05
_CHECKPOINT_STATES = {
    "safe": "safe checkpoint",
    "damaged": "damaged checkpoint",
    "after-fault": "saved after the fault",
    "unread": "checkpoint, not read",
}
_FILE_STATES = {"intact": "intact", "unread": "complete, data not read", "damaged": "damaged", "missing": "missing"}
_FILE_SYMBOLS = {"damaged": "!", "missing": "?"}


def draw_loss_curve(curve: LossCurve) -> str:
    """Draw the loss and the gradient norm, with the checkpoints and the first bad step."""
    start = min(curve.x)
    marks: list[tuple[float, str]] = [(mark.step, mark.state) for mark in curve.checkpoints if mark.step >= start]
    legend = []
    if curve.first_bad is not None:
        marks.append((curve.first_bad, "first-bad"))
        legend.append(("first-bad", f"first bad {curve.axis}: {curve.first_bad:,.0f}"))
    for state, description in _CHECKPOINT_STATES.items():
        if steps := sorted(mark.step for mark in curve.checkpoints if mark.state == state):
            text = f"{description}: {', '.join(map(str, steps[-_MAX_STEPS_IN_LEGEND:]))}"
            legend.append((state, f"{text}, and earlier" if len(steps) > _MAX_STEPS_IN_LEGEND else text))
    if any(value is not None and math.isnan(value) for value in [*curve.loss, *curve.grad_norm]):
        legend.append(("non-finite", "NaN or infinite, which the Trainer logs as a loss of 0"))
    loss_chart = _draw_chart("Loss", curve, curve.loss, marks)
    return loss_chart + _draw_chart("Gradient norm", curve, curve.grad_norm, marks) + _draw_legend(legend)


def _draw_chart(title: str, curve: LossCurve, values: Sequence[float | None], marks: list[tuple[float, str]]) -> str:
    all_x = [*curve.x, *(x for x, _ in marks)]
    left, right = min(all_x), max(*all_x, min(all_x) + 1)
    points = [(100 * (x - left) / (right - left), y) for x, y in zip(curve.x, values, strict=True) if y is not None]
    if not points:
        return ""
    finite = [y for _, y in points if not math.isnan(y)] or [0.0]
    low, high = min(finite), max(finite)
    is_logarithmic = low > 0 and high > _MAX_LINEAR_RATIO * low
    scale = math.log if is_logarithmic else lambda y: y / 2  # halved, so that no difference overflows
    shapes = []
    for is_nan, segment in groupby(points, lambda point: math.isnan(point[1])):
        xs, ys = zip(*segment, strict=True)
        if is_nan:
            width = max(xs[-1] - xs[0], _MIN_BAND_PERCENT)
            shapes.append(
                f'<rect class="non-finite" x="{min(xs[0], 100 - width):.2f}" width="{width:.2f}" height="100"/>'
            )
        else:
            heights = (96 - 92 * (scale(y) - scale(low)) / (scale(high) - scale(low) or 1) for y in ys)
            corners = [f"{x:.2f},{height:.1f}" for x, height in zip(xs, heights, strict=True)]
            shapes.append(f'<polyline points="{corners[0]} {" ".join(corners)}"/>')
    lines = []
    for step, css_class in marks:
        x = f"{100 * (step - left) / (right - left):.2f}%"
        lines.append(f'<line class="{css_class}" x1="{x}" x2="{x}" y2="100%"><title>{step:,.0f}</title></line>')
    caption = f"{title}, logarithmic" if is_logarithmic else title
    return (
        f'<figure class="chart"><figcaption>{caption}</figcaption>'
        f'<div class="y"><span>{_format_tick(high)}</span><span>{_format_tick(low)}</span></div>'
        f'<svg height="{_CHART_HEIGHT_PX}" role="img" aria-label="{title} by {curve.axis}">'
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none">{"".join(shapes)}</svg>{"".join(lines)}</svg>'
        f'<div class="x"><span>{left:,.0f}</span><span>{curve.axis}</span><span>{right:,.0f}</span></div></figure>'
    )


def _format_tick(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def _draw_legend(entries: Iterable[tuple[str, str]]) -> str:
    items = "".join(f'<li><i class="{css_class}"></i>{escape(text)}</li>' for css_class, text in entries)
    return f'<ul class="legend">{items}</ul>'


def draw_file_map(file_map: FileMap) -> str:
    """Draw a checkpoint as a row for each kind of file, with a cell for each rank. Rows with faults come first."""
    rows: dict[str, list[FileCell]] = defaultdict(list)
    for cell in file_map.cells:
        folder, slash, name = cell.file.rpartition("/")
        if cell.rank is not None:
            name = re.sub(rf"(?<!\d)0*{cell.rank}(?!\d)", "*", name, count=1)
        rows[folder + slash + re.sub(r"\d+(?=-of-)|(?<=layer_)\d+", "*", name)].append(cell)
    body = ""
    for pattern in sorted(rows, key=lambda pattern: not any(cell.fault for cell in rows[pattern]))[:_MAX_FILE_ROWS]:
        cells = "".join(map(_draw_cell, rows[pattern]))
        body += f'<div class="row"><code>{escape(pattern)}</code><div class="cells">{cells}</div></div>'
    if len(rows) > _MAX_FILE_ROWS:
        body += f"<p>... and {len(rows) - _MAX_FILE_ROWS:,} more kinds of file.</p>"
    states = {cell.state for cell in file_map.cells}
    legend = _draw_legend((state, description) for state, description in _FILE_STATES.items() if state in states)
    return f'<figure class="map"><figcaption>{escape(file_map.path)}</figcaption>{body}{legend}</figure>'


def _draw_cell(cell: FileCell) -> str:
    rank = "" if cell.rank is None else cell.rank
    tooltip = escape(f"{cell.file}: {cell.fault or _FILE_STATES[cell.state]}")
    return f'<b class="{cell.state}" title="{tooltip}">{rank}{_FILE_SYMBOLS.get(cell.state, "")}</b>'


def draw_rank_groups(groups: Sequence[RankGroup]) -> str:
    """Draw the order in which the ranks failed."""
    items = []
    for group in groups:
        text = f"<b>{format_ranks(sorted(group.ranks))}</b>: {escape(group.ending)}"
        if group.is_cause:
            text += " <em>(the cause)</em>"
        if group.seconds_after_first:
            text += f" <small>+{group.seconds_after_first:,.1f} s</small>"
        items.append(f'<li class="{"cause" if group.is_cause else "secondary"}">{text}</li>')
    return f'<ol class="ranks">{"".join(items)}</ol>'


def draw_memory_bars(bars: Sequence[MemoryBar]) -> str:
    """Draw the bars on one scale, so that the GPU's capacity is at the same place in each."""
    scale_gib = max(max(bar.total_gib, bar.capacity_gib) for bar in bars)
    figures = []
    for bar in bars:
        segments, legend = "", []
        for index, part in enumerate(bar.parts):
            if part.gib >= _MIN_VISIBLE_GIB:
                css_class = part.css_class or f"part{index}"
                segments += f'<i class="{css_class}" style="width:{100 * part.gib / scale_gib:.2f}%"></i>'
                legend.append((css_class, f"{part.name} {part.gib:,.1f}"))
        caption = f"{escape(bar.title)} ({bar.total_gib:,.1f} of {bar.capacity_gib:,.1f} GiB)"
        figures.append(
            f'<figure class="memory"><figcaption>{caption}</figcaption>'
            f'<div class="bar">{segments}<u style="left:{100 * bar.capacity_gib / scale_gib:.2f}%"></u></div>'
            f"{_draw_legend([*legend, ('capacity', 'capacity of the GPU')])}</figure>"
        )
    return "".join(figures)
