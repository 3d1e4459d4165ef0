"""Renders a report for an issue tracker. All of the user's text is in code blocks, so it mentions and loads nothing."""

import re

from shardmend.doctor.report.content import MARKER, RedactedReport
from shardmend.doctor.report.sections import Section
from shardmend.doctor.screen import wrap

_MAX_BYTES = 60_000
"""GitHub allows 65,536 characters, and people add some of their own."""
_MIN_FOLDED_BYTES = 1_500


def render_markdown(report: RedactedReport) -> str:
    """Return the report as Markdown that fits in an issue. Configs are shortened first, and the traceback last."""
    screen = "\n".join(margin + text for margin, text, _ in wrap(report.diagnosis))
    sections = [Section("Diagnosis", screen), *report.sections]
    max_open_bytes, max_folded_bytes = _MAX_BYTES, _MAX_BYTES // 4
    while True:
        blocks = [_render_section(one, max_folded_bytes if one.is_folded else max_open_bytes) for one in sections]
        text = "\n\n".join([f"{MARKER}\n## shardmend report: {report.title}", *blocks, f"---\n{report.footer}\n"])
        if len(text.encode()) <= _MAX_BYTES:
            return text
        if max_folded_bytes > _MIN_FOLDED_BYTES:
            max_folded_bytes = max_folded_bytes * 4 // 5
        else:
            max_open_bytes = max_open_bytes * 4 // 5


def cut_middle(text: str, max_bytes: int) -> str:
    """Shorten a text by removing its middle, because a traceback has its cause at the end."""
    data, half = text.encode(), max_bytes // 2
    if len(data) <= max_bytes:
        return text
    start, end = (part.decode(errors="ignore") for part in (data[:half], data[len(data) - half :]))
    return f"{start}\n[... {len(data) - 2 * half:,} bytes left out ...]\n{end}"


def _render_section(section: Section, max_bytes: int) -> str:
    text = cut_middle(f"# {section.source}\n{section.text}" if section.source else section.text, max_bytes)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    code = f"{fence}text\n{text}\n{fence}"
    if section.is_folded:
        return f"<details><summary>{section.title}</summary>\n\n{code}\n\n</details>"
    return f"### {section.title}\n\n{code}"
