"""All that a report holds, redacted."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from shardmend.doctor.report.figures import Figures, figures_of
from shardmend.doctor.report.omissions import Omissions
from shardmend.doctor.report.quotes import quoted_lines, strings_in, without_private_quotes
from shardmend.doctor.report.redaction import Redactor, own_names
from shardmend.doctor.report.sections import Section, sections_of
from shardmend.doctor.screen import Paragraph, paragraphs
from shardmend.doctor.story import RunDiagnosis
from shardmend.doctor.texts import head_of
from shardmend.findings.formatting import format_count

T = TypeVar("T")

MARK = "<!-- shardmend report -->"
"""In the first lines of both forms."""
READ_IT_FIRST = "In error messages, secrets and names are recognised by their form, so read it before you post it."
_MOST_FILES_STUDIED = 20
_OURS = frozenset({"id", "severity", "status", "cause", "title", "lead", "colour", "state", "axis"})
"""Fields that only ever hold our own words, which a user named `disk` must not change."""


class RedactedReport(NamedTuple):
    title: str
    diagnosis: list[Paragraph]
    sections: list[Section]
    figures: Figures
    fields: dict[str, object]
    """Those of `doctor --json`."""
    replaced: dict[str, int]
    left_out: dict[str, int]
    """How many commands and how many different values the excerpts do not show."""

    @property
    def left_out_in_words(self) -> str:
        return (
            f"{format_count(self.left_out['commands'], 'command')} and {format_count(self.left_out['values'], 'value')}"
        )

    @property
    def about(self) -> str:
        counts = "; ".join(f"{kind}: {count:,}" for kind, count in self.replaced.items())
        replaced = f"Replaced by numbered stand-ins: {counts}." if counts else "Nothing was found to replace."
        return (
            f"Scripts, configs and code are shown only as far as they are known to be harmless, which leaves out "
            f"{self.left_out_in_words}. {replaced} This report holds no weights and no Python script, and was sent "
            f"nowhere. {READ_IT_FIRST}"
        )


def build_redacted_report(story: RunDiagnosis) -> RedactedReport:
    title = {"healthy": "no fault found", "unchecked": "not checked"}.get(story.status, story.cause_id)
    others = {line: why for line, why in story.commands.items() if not line.startswith("shardmend report ")}
    story = replace(story, commands=others)
    omissions = Omissions()
    sections = sections_of(story, omissions)
    told = without_private_quotes(story, omissions)
    raw = RedactedReport(title, paragraphs(told), sections, figures_of(story), told.to_json(), {}, omissions.counts)
    texts: list[str] = []

    def note(text: str) -> str:
        texts.append(text)
        return text

    _mapped(raw, note)
    # A log gives away names in lines that are not quoted, and those names may be in the lines that are.
    texts += map(head_of, story.evidence.log.run.files[:4]) if story.evidence.log else ()
    texts += [line.text for line in quoted_lines(story)]
    written = _written_by_the_user(story)
    hosts, users = own_names()
    hosts = [*sorted(story.evidence.recorded.hosts), *hosts]
    redactor = Redactor(dict.fromkeys([*texts, *written]), hosts, users, omissions.possible_passwords(written, texts))
    return _mapped(raw, redactor)._replace(replaced=dict(redactor.replaced))


def _written_by_the_user(story: RunDiagnosis) -> list[str]:
    """Read the run's scripts and configs, whose secrets and names an error message may repeat."""
    evidence = story.evidence
    linked = evidence.linted.report.files if evidence.linted else ()
    texts = [evidence.recorded.launch.value] if evidence.recorded.launch else []
    for path in list(dict.fromkeys([*linked, *evidence.texts.configs]))[:_MOST_FILES_STUDIED]:
        if path.endswith(".py"):
            texts.append("\n".join(strings_in(head_of(path))))
        elif not path.endswith(".ipynb"):
            texts.append(head_of(path))
    return texts


def _mapped(value: T, change: Callable[[str], str]) -> T:
    """The same records, lists and dictionaries, with every text changed."""
    changed: Any = value
    if isinstance(value, str):
        changed = change(value)
    elif isinstance(value, dict):
        changed = {key: item if key in _OURS else _mapped(item, change) for key, item in value.items()}
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        changed = type(value)(**_mapped(value._asdict(), change))
    elif isinstance(value, list | tuple):
        changed = type(value)(_mapped(item, change) for item in value)
    return cast(T, changed)
