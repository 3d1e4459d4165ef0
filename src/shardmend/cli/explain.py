"""The `explain` command."""

import os
import sys

import click

from shardmend.cli import render
from shardmend.cli.options import json_option
from shardmend.explain.answer import Answer, PossibleCause, all_ids, explain
from shardmend.explain.symptoms.table import AREAS, SYMPTOMS
from shardmend.findings.catalogue import all_rules
from shardmend.findings.errors import ShardmendError
from shardmend.findings.formatting import format_command, shorten

_MAX_STDIN_BYTES = 1 << 20
_MAX_DETAILED_CAUSES = 2
_MAX_LISTED_CAUSES = 6
_MAX_RELATED_SYMPTOMS = 3


def _complete_id(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
    return [] if context.params.get("words") else [name for name in all_ids() if name.startswith(prefix)]


# Unknown options are words too: the "-9" of "exit code -9" is not an option.
@click.command("explain", context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, metavar="[ID_OR_WORDS]...", shell_complete=_complete_id)
@json_option
def command(words: tuple[str, ...], as_json: bool) -> int:
    """Explain a finding's id, an error message, or a symptom that you describe in your own words.

    Pass `-` to read the text from stdin. Without arguments, list the known symptoms.

    \b
    Examples:
      shardmend explain ckpt-truncated
      shardmend explain 'OOM at step 200'
      shardmend explain 'RuntimeError: CUDA error: invalid device ordinal'

    \b
    Exit codes:
      0  an explanation was found
      2  nothing matches; similar ids or symptoms are listed
    """
    if not words:
        _list_symptoms(as_json)
        return 0
    text = _read_stdin() if words == ("-",) else " ".join(words)
    answer = explain(text)
    if answer.match == "none":
        _print_no_match(answer, text, as_json)
        return 2
    if as_json:
        render.print_json(answer.to_json())
        return 0
    page = render.Page()
    if len(answer.causes) == 1:
        _print_only_cause(page, answer)
    else:
        title = answer.symptom.title if answer.symptom else "Several findings match"
        page.line(f"{title}. The most likely cause is first:", f"{answer.symptom.id}: " if answer.symptom else "")
        _print_causes(page, answer.causes)
    _print_related(page, answer)
    page.next(*answer.commands)
    return 0


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(_MAX_STDIN_BYTES + 1)
    if len(data) > _MAX_STDIN_BYTES:
        raise ShardmendError("The text on stdin is longer than 1 MiB.", "Pipe a whole log to `shardmend logs -`.")
    return data.decode("utf-8", "replace")


def _list_symptoms(as_json: bool) -> None:
    if as_json:
        symptoms = [symptom.to_json() for symptom in SYMPTOMS.values()]
        render.print_json({"symptoms": symptoms, "ids": sorted(all_rules())})
        return
    page = render.Page()
    page.line("Pass a finding's id, an error message, a description of the problem, or one of these symptoms.")
    page.line()
    for area, area_symptoms in AREAS.items():
        page.prose(", ".join(symptom.id for symptom in area_symptoms), f"{area:<18}")


def _print_no_match(answer: Answer, text: str, as_json: bool) -> None:
    message = f"{shorten(' '.join(text.split()), 60)!r} is not a known id, error or symptom."
    if answer.similar_ids:
        fix = f"Did you mean {', '.join(answer.similar_ids)}?"
    elif os.path.exists(text):
        fix = f"That is a path. To analyse a log, run: {format_command('logs', text)}"
    else:
        fix = (
            "Say what goes wrong and when, or pass the log to `shardmend logs`. `shardmend explain` lists the symptoms."
        )
    page = render.Page(stderr=as_json)
    page.line(message, "no match: ", "red")
    page.line(f"  {fix}")
    if as_json:
        render.print_json({"error": message, "fix": fix, **answer.to_json()})
        return
    _print_related(page, answer)
    if answer.similar_ids:
        page.next(format_command("explain", answer.similar_ids[0]))


def _print_related(page: render.Page, answer: Answer) -> None:
    if answer.related:
        page.line()
    for index, symptom in enumerate(answer.related[:_MAX_RELATED_SYMPTOMS]):
        page.line(f"{symptom.id} ({symptom.title})", "      " if index else "See:  ")


def _print_only_cause(page: render.Page, answer: Answer) -> None:
    cause = answer.causes[0]
    if answer.match == "id":
        lead = f"{cause.rule.severity}: "
    elif answer.match == "error":
        lead = "possible cause: " if cause.confirmation else "cause: "
    else:
        lead = "closest match: "
    page.line(cause.rule.id, lead)
    page.prose(cause.rule.explanation, indent=2)
    page.prose(cause.confirmation or "", indent=2)
    page.prose(cause.rule.fix or "", "fix: ")


def _print_causes(page: render.Page, causes: tuple[PossibleCause, ...]) -> None:
    for number, cause in enumerate(causes[:_MAX_LISTED_CAUSES], 1):
        if number > _MAX_DETAILED_CAUSES:
            page.prose(f"{cause.rule.id}: {cause.confirmation or cause.rule.explanation}", f"{number}. ")
            continue
        page.prose(f"{cause.rule.id}: {cause.rule.explanation}", f"{number}. ")
        page.prose(cause.confirmation or "", "sign: ", indent=3)
        page.prose(cause.rule.fix or "", "fix:  ", indent=3)
        if number < len(causes):
            page.line()
    page.prose(", ".join(cause.rule.id for cause in causes[_MAX_LISTED_CAUSES:]), "Less often: ")
