"""Implements `--accept`, which overrules findings that are based on a heuristic."""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import replace

from shardmend.findings import catalogue
from shardmend.findings.errors import ShardmendError
from shardmend.findings.finding import Finding
from shardmend.findings.formatting import shorten

Accept = str | Iterable[str]
"""One finding's id, several ids joined by commas, or a collection of ids."""


def parse_accept(accept: Accept) -> frozenset[str]:
    """Return the ids that the user accepts. Raises `ShardmendError` for an id that no finding has."""
    values = [accept] if isinstance(accept, str) else accept
    ids = frozenset(word.strip(" []") for value in values for word in value.split(","))
    for finding_id in sorted(ids - catalogue.RULES.keys()):  # `all_rules` is slow, so try the loaded rules first
        if finding_id not in catalogue.all_rules():
            fix = "Pass the id that is shown in square brackets after the finding's message."
            if similar := difflib.get_close_matches(finding_id, catalogue.RULES, n=1):
                fix += f" The most similar id is {similar[0]}."
            raise ShardmendError(f"--accept names {shorten(finding_id, 60)!r}, which is not the id of a finding.", fix)
    return ids


def apply_accepted(finding: Finding, accepted: Collection[str]) -> Finding:
    """Turn a heuristic finding whose id is accepted into a warning that says so. Proven faults stay as they are."""
    if finding.heuristic and finding.id in accepted:
        return replace(finding, severity="warning", fix=None, accepted=True)
    return finding


def unaccepted_heuristics(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings that `--accept` could overrule, and has not."""
    return [finding for finding in findings if finding.heuristic and not finding.accepted]


def accepted_ids(findings: Iterable[Finding]) -> list[str]:
    """Return the ids of the findings that were overruled, sorted."""
    return sorted({finding.id for finding in findings if finding.accepted})


def accept_options(ids: Iterable[str]) -> list[str]:
    """Return the command-line arguments that accept these ids."""
    return [word for finding_id in sorted(set(ids)) for word in ("--accept", finding_id)]
