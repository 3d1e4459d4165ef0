import os
import sys

import click

from shardmend.cli import render
from shardmend.cli.options import json_option
from shardmend.explain.answer import Answer, Likely, all_ids, explain, symptom_json
from shardmend.explain.symptoms.table import AREAS, SYMPTOMS
from shardmend.findings import formatting
from shardmend.findings.catalogue import all_rules
from shardmend.findings.errors import ShardmendError

_MOST_PIPED_BYTES = 1 << 20
_MOST_IN_FULL = 2
_MOST_SHOWN = 6


def _ids(context: click.Context, _parameter: click.Parameter, begun: str) -> list[str]:
    return [] if context.params.get("typed") else [name for name in all_ids() if name.startswith(begun)]


# "exit code -9" has no option in it.
@click.command("explain", context_settings={"ignore_unknown_options": True})
@click.argument("typed", nargs=-1, metavar="[ID_OR_WORDS]...", shell_complete=_ids)
@json_option
def command(typed: tuple[str, ...], as_json: bool) -> int:
    """Explain a finding's id, an error line, or a symptom in plain English. `-` is stdin. Alone, it lists the symptoms.

    \b
      shardmend explain ckpt-truncated
      shardmend explain 'OOM at step 200'
      shardmend explain 'RuntimeError: CUDA error: invalid device ordinal'

    \b
    Exit codes:
      0  explained
      2  no match; ids that are spelt alike are listed
    """
    if not typed:
        _list_symptoms(as_json)
        return 0
    text = _piped() if typed == ("-",) else " ".join(typed)
    answer = explain(text)
    if answer.match == "none":
        _no_match(answer, text, as_json)
        return 2
    if as_json:
        render.print_json(answer.to_json())
    else:
        _show(render.Page(), answer)
    return 0


def _piped() -> str:
    data = sys.stdin.buffer.read(_MOST_PIPED_BYTES + 1)
    if len(data) > _MOST_PIPED_BYTES:
        raise ShardmendError("That is more than 1 MiB of text.", "Pipe a whole log to `shardmend logs -`.")
    return data.decode("utf-8", "replace")


def _list_symptoms(as_json: bool) -> None:
    if as_json:
        render.print_json({"symptoms": list(map(symptom_json, SYMPTOMS.values())), "ids": sorted(all_rules())})
        return
    page = render.Page()
    page.line("Give a finding's id, an error line, your own words, or one of these symptoms.")
    page.line()
    for area, symptoms in AREAS.items():
        page.prose(", ".join(symptom.id for symptom in symptoms), f"{area:<18}")


def _no_match(answer: Answer, text: str, as_json: bool) -> None:
    message = f"{formatting.shorten(' '.join(text.split()), 60)!r} is no known id, error or symptom."
    if answer.near:
        fix = f"Did you mean {', '.join(answer.near)}?"
    elif os.path.exists(text):
        fix = f"That is a path. For a log, run: {formatting.format_command('logs', text)}"
    else:
        fix = "Say what goes wrong and when, or give the whole log to `shardmend logs`. For a list: shardmend explain"
    page = render.Page(stderr=as_json)
    page.line(message, "no match: ", "red")
    page.line(f"  {fix}")
    if as_json:
        render.print_json({"error": message, "fix": fix, **answer.to_json()})
    else:
        _related(page, answer)
        page.next(*(formatting.format_command("explain", name) for name in answer.near[:1]))


def _show(page: render.Page, answer: Answer) -> None:
    if len(answer.causes) == 1:
        _one(page, answer.causes[0], answer.match)
    else:
        subject = answer.symptom.title if answer.symptom else "What fits these words"
        page.line(f"{subject}. The likeliest cause first:", f"{answer.symptom.id}: " if answer.symptom else "")
        _several(page, answer.causes)
    _related(page, answer)
    page.next(*answer.commands)


def _related(page: render.Page, answer: Answer) -> None:
    for index, symptom in enumerate(answer.related[:3]):
        if not index:
            page.line()
        page.line(f"{symptom.id} ({symptom.title})", "      " if index else "See:  ")


def _one(page: render.Page, cause: Likely, match: str) -> None:
    lead = {"id": f"{cause.rule.severity}: ", "error": "perhaps: " if cause.tell else "cause: "}.get(match, "closest: ")
    page.line(cause.rule.id, lead)
    page.prose(cause.rule.explanation, indent=2)
    if cause.tell:
        page.prose(cause.tell, indent=2)
    if cause.rule.fix:
        page.prose(cause.rule.fix, "fix: ")


def _several(page: render.Page, causes: tuple[Likely, ...]) -> None:
    for number, (rule, tell) in enumerate(causes[:_MOST_SHOWN], 1):
        if 1 < number <= _MOST_IN_FULL + 1:
            page.line()
        if number > _MOST_IN_FULL:
            page.prose(f"{rule.id}: {tell or rule.explanation}", f"{number}. ")
            continue
        page.prose(f"{rule.id}: {rule.explanation}", f"{number}. ")
        for lead, text in (("tell: ", tell), ("fix:  ", rule.fix)):
            if text:
                page.prose(text, lead, indent=3)
    if rest := causes[_MOST_SHOWN:]:
        page.prose(", ".join(cause.rule.id for cause in rest), "Less often: ")
