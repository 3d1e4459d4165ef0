"""Write the pages that are generated from the source: `make docs`. With `--check`, only name those that are stale."""

import re
import sys
from pathlib import Path

import click

from shardmend.cli.main import COMMANDS, cli
from shardmend.explain.symptoms.table import AREAS, SYMPTOMS
from shardmend.findings import advice_only
from shardmend.findings.catalogue import all_rules
from shardmend.findings.finding import Rule

UNDETECTED = {value.id for value in vars(advice_only).values() if isinstance(value, Rule)}
COMMANDS_INTRODUCTION = """\
# Commands

Options and their choices may also be spelt as the frameworks do: `--world_size`, `ZeRO3`, `bfloat16`.
`make docs` generates this page from each command's `--help`.
"""
FINDINGS_INTRODUCTION = """\
# Findings

Every finding has one of these ids, in text and in `--json`. Ids are stable, and messages are not.
`shardmend explain ID` prints an entry. `make docs` generates this page from the rules in the source.
"""
TROUBLESHOOTING_INTRODUCTION = """\
# Troubleshooting

If the run left a log or a checkpoint, start with [`doctor`](diagnosing.md):

```sh
shardmend doctor RUN
```

Otherwise find the symptom, and run the command under it. Words in capitals are placeholders. The most likely cause is
listed first. No command can detect those marked †, so use the test in their row.

`shardmend explain` searches the same entries. If none fits, try the
[debugging switches](diagnosing.md#when-the-log-does-not-show-the-cause). `make docs` generates this page from
`src/shardmend/explain/symptoms`.
"""


def link(symptom, page=""):
    anchor = re.sub(r"[^\w -]", "", symptom.title.lower()).replace(" ", "-")
    return f"[{symptom.title}]({page}#{anchor})"


def commands():
    yield COMMANDS_INTRODUCTION
    parent = click.Context(cli, info_name="shardmend", terminal_width=100, **cli.context_settings)
    for name in COMMANDS:
        context = click.Context(cli.get_command(parent, name), parent, info_name=name)
        yield f"## {name}\n\n```text\n{context.get_help()}\n```\n"


def findings():
    yield FINDINGS_INTRODUCTION
    for _, rule in sorted(all_rules().items()):
        kind = "No command detects this." if rule.id in UNDETECTED else f"Usual severity: {rule.severity}."
        yield f"## `{rule.id}`\n\n{kind}\n\n{rule.explanation}\n"
        if rule.fix:
            yield f"**Fix:** {rule.fix}\n"
        symptoms = [symptom for symptom in SYMPTOMS.values() if rule.id in (cause.id for cause in symptom.causes)]
        if symptoms:
            yield f"**Symptoms:** {'; '.join(link(symptom, 'troubleshooting.md') for symptom in symptoms)}.\n"


def troubleshooting():
    yield TROUBLESHOOTING_INTRODUCTION
    yield "| Area | Symptoms |\n|---|---|"
    yield "".join(f"| {area} | {'<br>'.join(map(link, symptoms))} |\n" for area, symptoms in AREAS.items())
    rules = all_rules()
    for area, symptoms in AREAS.items():
        yield f"## {area}\n"
        for symptom in symptoms:
            yield f"### {symptom.title}\n"
            if symptom.commands:
                yield "\n".join(["```sh", *symptom.commands, "```\n"])
            yield "| Cause | How to confirm it | Fix |\n|---|---|---|"
            for cause in symptom.causes:
                rule = rules[cause.id]
                name = f"[{rule.id}](findings.md#{rule.id})"
                if rule.id in UNDETECTED:
                    name += " †"
                yield f"| {name} | {cause.confirmation} | {rule.fix or rule.explanation} |"
            yield ""


def main(folder, *, check):
    pages = {}
    for page in (commands, findings, troubleshooting):
        pages[folder / f"{page.__name__}.md"] = "\n".join(page()).rstrip() + "\n"
    stale = [path for path, text in pages.items() if not path.exists() or path.read_text("utf-8") != text]
    if check and stale:
        sys.exit(f"Run `make docs`. These are stale: {', '.join(path.name for path in stale)}")
    for path in stale:
        path.write_text(pages[path], "utf-8")


if __name__ == "__main__":
    main(Path(__file__).parent, check="--check" in sys.argv)
