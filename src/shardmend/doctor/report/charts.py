"""Draws the figures as HTML and SVG. Positions are percentages, so that text keeps its size on any screen."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby, pairwise

from shardmend.doctor.report.figures import FileCell, FileMap, LossCurve, MemoryBar, RankGroup
from shardmend.logs.verdict import format_ranks
from shardmend.runs.drift.layers import LayerTable, format_change

_CHART_HEIGHT_PX = 150
_MAX_LINEAR_RATIO = 20
"""If the largest value exceeds the smallest by more than this factor, a linear scale would show only the spike."""
_MIN_BAND_PERCENT = 0.6
_MAX_STEPS_IN_LEGEND = 4
_MAX_FILE_ROWS = 16
_MIN_VISIBLE_GIB = 0.05
_MIN_HEAT_RATIO = 10
_MAX_HEAT_RATIO = 1000
"""The shades of the heat map span a factor between these two, so noise looks flat and an outlier hides nothing."""
_CHECKPOINT_STATES = {
    "safe": "safe checkpoint",
    "damaged": "damaged checkpoint",
    "after-fault": "saved after the fault",
    "unread": "checkpoint, not read",
}
_FILE_STATES = {"intact": "intact", "unread": "complete, data not read", "damaged": "damaged", "missing": "missing"}
_FILE_SYMBOLS = {"damaged": "!", "missing": "?"}


def draw_training(curve: LossCurve | None, layers: LayerTable | None) -> str:
    """Draw the loss, the heat map of the layers and the gradient norm, on one axis if all are by step."""
    steps = layers.steps if layers else ()
    if curve is None:
        return f'<div class="with-layers">{_draw_heat_map(layers, steps[0], steps[-1])}</div>' if layers else ""
    marks, legend = _mark_loss_curve(curve)
    # The few checkpoints that a long run keeps would be too narrow to see on the axis of its loss.
    shares_axis = bool(steps) and curve.axis == "step" and steps[-1] - steps[0] > (max(curve.x) - min(curve.x)) / 4
    all_x = [*curve.x, *(x for x, _ in marks), *(steps if shares_axis else ())]
    limits = min(all_x), max(*all_x, min(all_x) + 1)
    loss = _draw_chart("Loss", curve, curve.loss, marks, limits) + _draw_legend(legend)
    gradient_norm = _draw_chart("Gradient norm", curve, curve.grad_norm, marks, limits)
    if layers is None:
        return loss + gradient_norm
    heat_map = _draw_heat_map(layers, *(limits if shares_axis else (steps[0], steps[-1])))
    return f'<div class="with-layers">{loss}{heat_map}{gradient_norm}</div>'


def _mark_loss_curve(curve: LossCurve) -> tuple[list[tuple[float, str]], list[tuple[str, str]]]:
    """Return the marks for the checkpoints and the first bad step, and their legend."""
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
    return marks, legend


def _draw_chart(
    title: str,
    curve: LossCurve,
    values: Sequence[float | None],
    marks: list[tuple[float, str]],
    limits: tuple[float, float],
) -> str:
    left, right = limits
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


def _draw_heat_map(table: LayerTable, left: float, right: float) -> str:
    """Draw a row for each layer, with a cell for each interval between two checkpoints. Shades are logarithmic."""
    changes = [change for row in table.rows for change in row.changes if change and math.isfinite(change)] or [1.0]
    high = min(max(changes), _MAX_HEAT_RATIO * statistics.median(changes))
    low = min(max(min(changes), high / _MAX_HEAT_RATIO), high / _MIN_HEAT_RATIO)
    rows = []
    for row in table.rows:
        cells = []
        for (start, stop), change, is_flagged in zip(pairwise(table.steps), row.changes, row.flags, strict=True):
            if change is None:
                continue
            heat = math.log(min(max(change, low), high) / low, high / low)
            css_class = "flagged" if is_flagged or math.isinf(change) else "hot" if heat > 0.6 else "cool"
            place = (
                f"left:{100 * (start - left) / (right - left):.2f}%;width:{100 * (stop - start) / (right - left):.2f}%"
            )
            text = escape(format_change(change))
            tooltip = f"{escape(row.name)}, steps {start:,} to {stop:,}: {text}"
            cells.append(
                f'<b class="{css_class}" style="{place};--heat:{heat:.0%}" title="{tooltip}"><i>{text}</i></b>'
            )
        name = escape(row.name)
        rows.append(f'<code title="{name}"><bdi>{name}</bdi></code><div class="heat">{"".join(cells)}</div>')
    legend = [("shades", f"from {format_change(low)} to {format_change(high)} of the layer's norm")]
    if any(any(row.flags) for row in table.rows):
        legend.append(("flagged", "a tensor of the layer becomes abnormal"))
    return (
        '<figure class="chart layers"><figcaption>Change of each layer between checkpoints, in a sample of its weights'
        f'</figcaption>{"".join(rows)}<div class="x"><span>{left:,.0f}</span><span>step</span>'
        f"<span>{right:,.0f}</span></div></figure>{_draw_legend(legend)}"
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
