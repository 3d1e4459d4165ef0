from itertools import islice

import click

from shardmend.api.diff import diff
from shardmend.cli import render
from shardmend.cli.options import accept_option, json_option, ray_option
from shardmend.findings import formatting
from shardmend.findings.finding import only_errors

_SHOWN = 8


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--key", metavar="KEY", help="Take A's tensors under this key or attribute, where it has several models.")
@accept_option
@ray_option
@json_option
def command(a: str, b: str, key: str | None, accept: tuple[str, ...], ray: str | None, as_json: bool) -> int:
    """Compare the models in A and B, whatever their layouts: weights, config, tokenizer and chat template.

    \b
    Exit codes:
      0  equal, or equal after rounding
      1  different, or one of them is damaged
      2  an input is unreadable or not understood
    """
    with render.progress_bar("Comparing") as progress:
        answer = diff(a, b, key=key, accept=accept, progress=progress, ray=ray)
    if as_json:
        render.print_json(answer.to_json())
        return int(bool(only_errors(answer.findings)))
    page = render.Page()
    if answer.damaged:
        page.line(" and ".join(answer.damaged), "damaged: ", "red")
    page.line(f"{answer.a} and {answer.b}", f"{answer.verdict}: ", "red" if answer.verdict == "different" else "green")
    counts = {
        "equal": answer.equal,
        "equal after rounding": answer.rounded,
        "different": len(answer.different),
        "not comparable": len(answer.incomparable),
    }
    page.row("tensors", ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count))
    for name, distance in islice(answer.different.items(), _SHOWN):
        largest = (
            "values that are not finite" if distance.max_absolute is None else f"at most {distance.max_absolute:.3g}"
        )
        relative = "" if distance.relative is None else f", {100 * distance.relative:.3g}% of its norm"
        page.line(
            f"    {formatting.shorten(name, 70)}: {formatting.format_count(distance.elements, 'value')} apart, "
            f"{largest}{relative}"
        )
    page.findings(answer.findings)
    return int(bool(only_errors(answer.findings)))
