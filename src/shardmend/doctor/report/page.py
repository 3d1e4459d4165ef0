"""Renders a report as one HTML page. It has no script and loads nothing, and its security policy forbids both."""

import re
from collections.abc import Iterator
from html import escape
from importlib import resources

from shardmend.doctor.report import charts
from shardmend.doctor.report.content import MARKER, RedactedReport
from shardmend.doctor.report.figures import Figures
from shardmend.doctor.report.markdown import cut_middle
from shardmend.doctor.report.sections import Section
from shardmend.doctor.screen import Paragraph

_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MAX_SECTION_BYTES = 200_000


def render_page(report: RedactedReport) -> str:
    """Return the report as HTML, with its charts."""
    title = escape(f"shardmend report: {report.title}")
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    lines = [
        "<!doctype html>",
        MARKER,
        '<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_SECURITY_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>\n{style}</style></head><body><h1>{title}</h1>",
        *(f"<dl>{''.join(map(_render_paragraph, block))}</dl>" for block in report.diagnosis),
        *_render_figures(report.figures),
        *map(_render_section, report.sections),
        f"<footer>{escape(report.footer)}</footer></body></html>\n",
    ]
    return "\n".join(lines)


def _render_paragraph(paragraph: Paragraph) -> str:
    is_code = paragraph.is_verbatim and not paragraph.colour
    text = escape(paragraph.text)
    text = f"<code>{text}</code>" if is_code else re.sub(r"`([^`]+)`", r"<kbd>\1</kbd>", text)
    return f'<dt class="{paragraph.colour or ""}">{paragraph.label}</dt><dd>{text}</dd>'


def _render_figures(figures: Figures) -> Iterator[str]:
    if figures.loss_curve or figures.layers:
        yield f"<h2>Training</h2>{charts.draw_training(figures.loss_curve, figures.layers)}"
    if figures.file_maps:
        yield f"<h2>Checkpoint files, by rank</h2>{''.join(map(charts.draw_file_map, figures.file_maps))}"
    if figures.rank_groups:
        yield f"<h2>The order in which the ranks failed</h2>{charts.draw_rank_groups(figures.rank_groups)}"
    if figures.memory_bars:
        yield f"<h2>Memory of one GPU</h2>{charts.draw_memory_bars(figures.memory_bars)}"


def _render_section(section: Section) -> str:
    heading, text = section.title, f"<pre>{escape(cut_middle(section.text, _MAX_SECTION_BYTES))}</pre>"
    if section.source:
        heading += f' <span class="source">{escape(section.source)}</span>'
    return (
        f"<details><summary>{heading}</summary>{text}</details>" if section.is_folded else f"<h2>{heading}</h2>{text}"
    )
