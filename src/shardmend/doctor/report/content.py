"""Assembles everything that a report shows, and redacts it. This is the only way for text to reach a report."""

import contextlib
import getpass
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from shardmend.doctor.diagnosis import RunDiagnosis
from shardmend.doctor.facts import RunFacts
from shardmend.doctor.report.allowlist import Omissions
from shardmend.doctor.report.figures import Figures, build_figures
from shardmend.doctor.report.log_excerpts import find_quoted_lines, find_strings, omit_private_quotes
from shardmend.doctor.report.redaction import Redactor
from shardmend.doctor.report.sections import Section, build_sections
from shardmend.doctor.screen import Paragraph, lay_out
from shardmend.findings.formatting import format_count
from shardmend.runs.log_files import read_head

T = TypeVar("T")

MARKER = "<!-- shardmend report -->"
"""Both formats start with this, so that an earlier report can be recognised."""
REVIEW_REMINDER = "Patterns can miss a secret or a name in an error message, so read the report before you post it."
_MAX_SCRIPTS_READ = 20
_MAX_LOGS_READ = 4
_UNREDACTED_FIELDS = frozenset(
    {"id", "severity", "status", "cause", "title", "label", "colour", "state", "axis", "css_class"}
)
"""These fields hold only our own words, which must stay as they are even if a user is named `disk`."""


class RedactedReport(NamedTuple):
    """Holds a report's content, in which all text is redacted."""

    title: str
    diagnosis: list[list[Paragraph]]
    sections: list[Section]
    figures: Figures
    fields: dict[str, object]
    """The fields of `doctor --json`."""
    replaced: dict[str, int]
    """The number of distinct values that were replaced, by kind."""
    left_out: dict[str, int]
    """The numbers of commands and of distinct values that the excerpts do not show."""

    def describe_left_out(self) -> str:
        """Return a phrase such as "2 commands and 1 value"."""
        commands, values = self.left_out["commands"], self.left_out["values"]
        return f"{format_count(commands, 'command')} and {format_count(values, 'value')}"

    def describe_replaced(self) -> str:
        """Return a phrase such as "host names: 2; user names: 1"."""
        return (
            "; ".join(f"{kind}: {count:,}" for kind, count in self.replaced.items()) or "nothing was found to replace"
        )

    @property
    def footer(self) -> str:
        """Return the closing paragraph, which says what the report leaves out and what it replaces."""
        return (
            "This report shows only the parts of scripts, configs and code that are known to be harmless, which leaves "
            f"out {self.describe_left_out()}. Secrets and names are replaced by numbered placeholders "
            f"({self.describe_replaced()}). The report holds no weights and no Python script, and shardmend did not "
            f"send it anywhere. {REVIEW_REMINDER}"
        )


def build_redacted_report(diagnosis: RunDiagnosis) -> RedactedReport:
    """Return the report on a diagnosed run."""
    facts, next_steps, omissions = diagnosis.facts, diagnosis.next_steps, Omissions()
    actions = {action: purpose for action, purpose in next_steps.actions.items() if action.command != "report"}
    diagnosis = replace(diagnosis, next_steps=replace(next_steps, actions=actions))
    sections = build_sections(facts, omissions)
    excerpted = omit_private_quotes(diagnosis, omissions)
    unredacted = RedactedReport(
        title={"healthy": "no fault found", "unchecked": "not checked"}.get(diagnosis.status, diagnosis.cause_id),
        diagnosis=lay_out(excerpted),
        sections=sections,
        figures=build_figures(diagnosis),
        fields=excerpted.to_json(),
        replaced={},
        left_out={"commands": omissions.omitted_commands, "values": len(omissions.omitted_values)},
    )
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    _map_texts(unredacted, collect)
    if facts.log:  # other log lines may show that a bare word in an excerpt is a host or user name
        texts += map(read_head, facts.log.run.files[:_MAX_LOGS_READ])
    texts += [line.text for line in find_quoted_lines(diagnosis)]
    user_texts = _read_user_texts(facts)
    hosts, users = _find_local_names()
    passwords = omissions.find_possible_passwords(user_texts, texts)
    redactor = Redactor(dict.fromkeys([*texts, *user_texts]), [*sorted(facts.record.hosts), *hosts], users, passwords)
    return _map_texts(unredacted, redactor.redact)._replace(replaced=redactor.count_replaced())


def _read_user_texts(facts: RunFacts) -> list[str]:
    """Read the run's scripts and configs, whose secrets and names an error message may repeat."""
    linted = facts.configs.report.files if facts.configs else ()
    texts = [facts.record.launch.text] if facts.record.launch else []
    for path in list(dict.fromkeys([*linted, *facts.inventory.configs]))[:_MAX_SCRIPTS_READ]:
        if path.endswith(".py"):
            texts.append("\n".join(find_strings(read_head(path))))
        elif not path.endswith(".ipynb"):
            texts.append(read_head(path))
    return texts


def _find_local_names() -> tuple[list[str], list[str]]:
    """Return this machine's host name and user name, which may appear anywhere in a path."""
    with contextlib.suppress(OSError, KeyError):
        return [socket.gethostname()], [getpass.getuser()]
    return [], []


def _map_texts(value: T, function: Callable[[str], str]) -> T:
    """Return a copy of nested named tuples, lists and dictionaries, with the function applied to every text."""
    result: Any = value
    if isinstance(value, str):
        result = function(value)
    elif isinstance(value, dict):
        result = {key: item if key in _UNREDACTED_FIELDS else _map_texts(item, function) for key, item in value.items()}
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        result = type(value)(**_map_texts(value._asdict(), function))
    elif isinstance(value, list | tuple):
        result = type(value)(_map_texts(item, function) for item in value)
    return cast(T, result)
