"""Write the pages that come from the catalogue and the symptoms: `make docs`. With `--check`, name the stale ones."""

import re
import sys
from pathlib import Path

from shardmend.explain.symptoms.table import AREAS, SYMPTOMS
from shardmend.findings import advice_only
from shardmend.findings.catalogue import all_rules
from shardmend.findings.finding import Rule

UNSEEN = sorted(value.id for value in vars(advice_only).values() if isinstance(value, Rule))
FINDINGS = """\
# Findings

Every finding has one of these ids, in text and in `--json`. Ids are stable; messages are not.
`shardmend explain ID` prints an entry. `make docs` generates this page from `src/shardmend/findings`.
"""
TROUBLESHOOTING = """\
# Troubleshooting

If the run left a log or a checkpoint, start with [`doctor`](doctor.md), which joins them into one answer:

```sh
shardmend doctor RUN
```

Otherwise find the symptom, and run the command under it; words in capitals stand for your own. Causes are listed
with the likeliest first. No command can detect those marked †: use the test in their row.

[`shardmend explain`](explain.md) finds the same entries from your own words. If none fits, see
[Debugging switches](debugging.md). `make docs` generates this page from `src/shardmend/explain/symptoms`.
"""


def link(symptom, page=""):
    anchor = re.sub(r"[^\w -]", "", symptom.title.lower()).replace(" ", "-")
    return f"[{symptom.title}]({page}#{anchor})"


def findings():
    yield FINDINGS
    for rule in sorted(all_rules().values()):
        kind = "No command detects this." if rule.id in UNSEEN else f"Usual severity: {rule.severity}."
        yield f"## `{rule.id}`\n\n{kind}\n\n{rule.explanation}\n"
        if rule.fix:
            yield f"**Fix:** {rule.fix}\n"
        if shown := [symptom for symptom in SYMPTOMS.values() if rule.id in (cause.id for cause in symptom.causes)]:
            yield f"**Symptoms:** {'; '.join(link(symptom, 'troubleshooting.md') for symptom in shown)}.\n"


def troubleshooting():
    yield TROUBLESHOOTING
    yield "| Area | Symptoms |\n|---|---|"
    yield "".join(f"| {area} | {'<br>'.join(map(link, symptoms))} |\n" for area, symptoms in AREAS.items())
    rules = all_rules()
    for area, symptoms in AREAS.items():
        yield f"## {area}\n"
        for symptom in symptoms:
            yield f"### {symptom.title}\n"
            if symptom.commands:
                yield "\n".join(["```sh", *symptom.commands, "```\n"])
            yield "| Cause | It is this one if | Fix |\n|---|---|---|"
            for cause in symptom.causes:
                rule = rules[cause.id]
                name = f"[{rule.id}](findings.md#{rule.id}){' †' * (rule.id in UNSEEN)}"
                yield f"| {name} | {cause.confirmation} | {rule.fix or rule.explanation} |"
            yield ""


def main(folder, *, check):
    pages = {folder / f"{page.__name__}.md": "\n".join(page()).rstrip() + "\n" for page in (findings, troubleshooting)}
    stale = [path for path, text in pages.items() if not path.exists() or path.read_text("utf-8") != text]
    if check and stale:
        sys.exit(f"Run `make docs`. These are stale: {', '.join(path.name for path in stale)}")
    for path in stale:
        path.write_text(pages[path], "utf-8")


if __name__ == "__main__":
    main(Path(__file__).parent, check="--check" in sys.argv)
