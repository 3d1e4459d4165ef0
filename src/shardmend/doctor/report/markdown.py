"""The report for an issue tracker. All of the user's text is in code blocks, where nothing renders or notifies."""

import re

from shardmend.doctor.report.dossier import MARK, RedactedReport
from shardmend.doctor.report.sections import Section

MAX_BYTES = 60_000
"""GitHub takes 65,536 characters, and people add some of their own."""
_LEAST_BYTES = 1_500


def to_markdown(dossier: RedactedReport) -> str:
    rows = (lead + text for paragraph in dossier.diagnosis for lead, text in paragraph.rows())
    sections = [Section("Diagnosis", "\n".join(rows)), *dossier.sections]
    most = {False: MAX_BYTES, True: MAX_BYTES // 4}
    while True:
        blocks = [_block(section, most[section.is_folded]) for section in sections]
        text = "\n\n".join([f"{MARK}\n## shardmend report: {dossier.title}", *blocks, f"---\n{dossier.about}\n"])
        if len(text.encode()) <= MAX_BYTES:
            return text
        # Configs give way first, and the traceback last.
        is_folded = most[True] > _LEAST_BYTES
        most[is_folded] = most[is_folded] * 4 // 5


def _block(section: Section, most_bytes: int) -> str:
    text = shortened(f"# {section.source}\n{section.text}" if section.source else section.text, most_bytes)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    code = f"{fence}text\n{text}\n{fence}"
    if section.is_folded:
        return f"<details><summary>{section.title}</summary>\n\n{code}\n\n</details>"
    return f"### {section.title}\n\n{code}"


def shortened(text: str, most_bytes: int) -> str:
    """The middle goes: a traceback has its cause at the end."""
    data, half = text.encode(), most_bytes // 2
    if len(data) <= most_bytes:
        return text
    start, end = (part.decode(errors="ignore") for part in (data[:half], data[len(data) - half :]))
    return f"{start}\n[... {len(data) - 2 * half:,} bytes left out ...]\n{end}"
