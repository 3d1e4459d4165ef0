"""The `diff` command."""

from itertools import islice
from typing import Any

import click

from shardmend.api.diff import diff
from shardmend.cli import render
from shardmend.cli.options import accept_option, json_option, ray_option
from shardmend.findings.finding import only_errors
from shardmend.findings.formatting import format_count, shorten

_MAX_LISTED_TENSORS = 8


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--key", metavar="KEY", help="If A contains several models, use the one under this key or attribute.")
@accept_option
@ray_option
@json_option
def command(a: str, b: str, as_json: bool, **options: Any) -> int:
    """Compare the weights, config, tokenizer and chat template of the checkpoints A and B, in any layouts.

    \b
    Exit codes:
      0  equal, or equal after rounding
      1  different, or one of them is damaged
      2  an input is unreadable or not understood
    """
    with render.progress_bar("Comparing") as progress:
        result = diff(a, b, progress=progress, **options)
    exit_code = 1 if only_errors(result.findings) else 0
    if as_json:
        render.print_json(result.to_json())
        return exit_code
    page = render.Page()
    if result.damaged:
        page.line(" and ".join(result.damaged), "damaged: ", "red")
    page.line(f"{result.a} and {result.b}", f"{result.verdict}: ", "red" if result.verdict == "different" else "green")
    counts = {
        "equal": result.equal,
        "equal after rounding": result.rounded,
        "different": len(result.different),
        "not comparable": len(result.incomparable),
    }
    page.row("tensors", ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count))
    for name, distance in islice(result.different.items(), _MAX_LISTED_TENSORS):
        text = f"differs in {format_count(distance.elements, 'value')}, "
        text += "some not finite" if distance.max_absolute is None else f"by at most {distance.max_absolute:.3g}"
        if distance.relative is not None:
            text += f" ({100 * distance.relative:.3g}% of its norm in total)"
        page.line(f"    {shorten(name, 70)} {text}")
    page.findings(result.findings)
    return exit_code
