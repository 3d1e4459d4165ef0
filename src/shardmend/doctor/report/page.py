"""The report as one page. It has no script and loads nothing, and its policy would refuse either."""

import re
from collections.abc import Iterator
from html import escape
from importlib import resources
from itertools import groupby

from shardmend.doctor.report import pictures
from shardmend.doctor.report.dossier import MARK, RedactedReport
from shardmend.doctor.report.figures import Figures
from shardmend.doctor.report.markdown import shortened
from shardmend.doctor.report.sections import Section
from shardmend.doctor.screen import Paragraph

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_BYTES = 200_000


def to_page(dossier: RedactedReport) -> str:
    title = escape(f"shardmend report: {dossier.title}")
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    blocks = [list(block) for has_text, block in groupby(dossier.diagnosis, lambda one: bool(one.text)) if has_text]
    lines = [
        "<!doctype html>",
        MARK,
        '<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>\n{style}</style></head><body><h1>{title}</h1>",
        *(f"<dl>{''.join(map(_paragraph, block))}</dl>" for block in blocks),
        *_pictures(dossier.figures),
        *map(_section, dossier.sections),
        f"<footer>{escape(dossier.about)}</footer></body></html>\n",
    ]
    return "\n".join(lines)


def _paragraph(paragraph: Paragraph) -> str:
    is_code = paragraph.is_verbatim and not paragraph.colour
    text = escape(paragraph.text)
    text = f"<code>{text}</code>" if is_code else re.sub(r"`([^`]+)`", r"<kbd>\1</kbd>", text)
    return f'<dt class="{paragraph.colour or ""}">{paragraph.lead}</dt><dd>{text}</dd>'


def _pictures(figures: Figures) -> Iterator[str]:
    if figures.curve:
        yield f"<h2>Training</h2>{pictures.curve_picture(figures.curve)}"
    if figures.maps:
        yield f"<h2>Files, by rank</h2>{''.join(map(pictures.map_picture, figures.maps))}"
    if figures.turns:
        yield f"<h2>The order in which ranks failed</h2>{pictures.turns_picture(figures.turns)}"
    if figures.bars:
        yield f"<h2>Memory of one GPU</h2>{pictures.bars_picture(figures.bars)}"


def _section(section: Section) -> str:
    text = f"<pre>{escape(shortened(section.text, _MOST_BYTES))}</pre>"
    source = f' <span class="source">{escape(section.source)}</span>' * bool(section.source)
    if section.is_folded:
        return f"<details><summary>{section.title}{source}</summary>{text}</details>"
    return f"<h2>{section.title}{source}</h2>{text}"
