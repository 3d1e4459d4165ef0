import re
from collections.abc import Callable
from typing import Any

import click

from shardmend.cli import render
from shardmend.cli.options import json_option
from shardmend.findings import formatting
from shardmend.preflight.memory.config_writer import config_suffix, plan_flags, write_config
from shardmend.preflight.memory.deepspeed_setup import DeepSpeedConfig
from shardmend.preflight.memory.estimate import GIB, Estimate
from shardmend.preflight.memory.locate import find_model_config, read_config
from shardmend.preflight.memory.model import build_model
from shardmend.preflight.memory.plan import MAX_MICRO_BATCH, Option, Plan, PlanRequest, plan
from shardmend.preflight.memory.setup import GPUS_PER_NODE, Setup

_BAR_COLUMNS = 64
_ALLOWANCES = {
    "context": "CUDA context",
    "nccl": "NCCL",
    "fragmentation": "fragmentation",
    "other_ranks": "other ranks",
}
_MARKS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "logits": "L", "buffers": "B"}


def _card_size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    """A card that is sold as 40 GB has 40 GiB, so every unit is taken as binary."""
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,7}(?:\.\d+)?)\s*(?:([GM])(?:i?B)?)?\s*", text, re.IGNORECASE)
    size_bytes = int(float(match[1]) * (1 << 20 if match[2] in ("M", "m") else GIB)) if match else 0
    if not GIB <= size_bytes <= 4096 * GIB:
        raise click.BadParameter(f"{text!r} is not the size of a GPU. Give one such as 40GB or 81559MiB.")
    return size_bytes


def _count(names: str, most: int, text: str, **others: Any) -> Callable[[Callable[..., int]], Callable[..., int]]:
    return click.option(*names.split(), type=click.IntRange(1, most), metavar="N", help=text, **others)


@click.command("plan")
@click.argument("model")
@_count("--gpus --ranks --world-size", 1 << 20, "The number of GPUs, over all nodes.", required=True)
@click.option("--gpu-memory", "gpu_bytes", metavar="SIZE", callback=_card_size, help="Of one GPU.  [default: 80GB]")
@click.option(
    "--strategy",
    type=click.Choice(["single", "ddp", "zero1", "zero2", "zero3", "fsdp2"]),
    help="Without it, all that fit are ranked.",
)
@_count("--micro-batch", 1 << 20, "Sequences on one GPU in one pass.  [default: 1]")
@_count("--seq-len", 1 << 26, "Tokens in one sequence.", required=True)
@_count("--accumulation", 1 << 20, "Passes in one step.  [default: 1]")
@click.option("--checkpointing", is_flag=True, help="Recompute each layer's activations in the backward pass.")
@click.option("--lora-rank", type=click.IntRange(0, 1 << 16), default=0, metavar="N", help="LoRA on all linear layers.")
@click.option("--offload", type=click.Choice(["none", "optimizer", "all"]), help="What ZeRO keeps in the host's RAM.")
@click.option("--config", metavar="FILE", help="Take the stage, offload, buckets and batch from a DeepSpeed config.")
@click.option("--write", metavar="FILE", help="Write the chosen config: .json for ZeRO, .yaml for Accelerate.")
@json_option
def command(model: str, config: str | None, write: str | None, as_json: bool, **asked: Any) -> int:
    """Estimate the memory of training MODEL: a config.json, a model's folder, a checkpoint or a cached model's name.

    \b
    Exit codes:
      0  it fits
      1  it does not fit; nothing is written
      2  the input is unreadable or not understood
    """
    deepspeed = DeepSpeedConfig(read_config(config), config) if config else None
    result = plan(build_model(*find_model_config(model)), PlanRequest(deepspeed=deepspeed, **asked))
    written = write if result.fits else None
    if written:
        write_config(result.chosen.estimate.setup, written)
    if as_json:
        render.print_json(result.to_json() | {"written": written})
    else:
        page = render.Page()
        _summary(page, result)
        _options(page, "These fit, least communication first:", result.ranked, result.chosen.estimate.setup)
        _options(page, "These would fit:", result.remedies, result.chosen.estimate.setup)
        page.findings(result.findings)
        _closing(page, result, model, config, written)
    return 0 if result.fits else 1


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / GIB:,.1f} GiB"


def _micro_batch(largest: int) -> str:
    return f"{largest:,}" + " or more" * (largest == MAX_MICRO_BATCH)


def _bar(estimate: Estimate, gpu_bytes: int) -> str:
    """A letter for each part, + for the allowance, and | at the end of the card."""
    per_column = max(gpu_bytes, estimate.needed_bytes) / _BAR_COLUMNS
    parts = [(_MARKS[name], size) for name, size in estimate.peak.parts.items()]
    bar, total = "", 0
    for mark, size in [*parts, ("+", sum(estimate.allowance.values()))]:
        total += size
        bar = bar.ljust(round(total / per_column), mark)
    bar, end = bar.ljust(_BAR_COLUMNS, "."), round(gpu_bytes / per_column)
    return f"|{bar[:end]}|{bar[end:]}"


def _summary(page: render.Page, result: Plan) -> None:
    chosen, largest = result.chosen
    setup, rough = chosen.setup, ", roughly" * any(each.severity == "warning" for each in result.findings)
    verdict = f"{setup.label} needs {_gib(chosen.needed_bytes)} of {_gib(result.gpu_bytes)} a GPU"
    page.line(verdict, *((f"fits{rough}: ", "green") if result.fits else (f"does not fit{rough}: ", "red")))
    trained = f"; LoRA trains {chosen.trained:,}" * bool(setup.lora_rank)
    page.row("model", f"{result.model.kind}, {result.model.parameters:,} parameters{trained}")
    room = f"; the largest micro batch that fits is {_micro_batch(largest)}" if largest else ""
    page.row(
        "batch", f"{setup.micro_batch} x {setup.seq_len:,} tokens on {formatting.format_count(setup.gpus, 'GPU')}{room}"
    )
    page.row("card", _bar(chosen, result.gpu_bytes))
    page.row("peak", f"{_gib(chosen.peak.total)} allocated, in the {chosen.peak.phase}")
    page.row("", ", ".join(f"{name.capitalize()} {size / GIB:,.1f}" for name, size in chosen.peak.parts.items()))
    allowances = (
        f"{_ALLOWANCES[name]} {size / GIB:,.1f}" for name, size in chosen.allowance.items() if size > GIB / 20
    )
    page.row("+ allowed", f"{_gib(sum(chosen.allowance.values()))}: {', '.join(allowances)}")
    node = formatting.format_count(min(setup.gpus, GPUS_PER_NODE), "GPU")
    page.row("host", f"about {_gib(chosen.host_bytes)} of RAM on a node with {node}")
    page.row("disk", f"{formatting.format_bytes(chosen.checkpoint_bytes)} for each checkpoint to resume from")


def _options(page: render.Page, title: str, options: tuple[Option, ...], asked: Setup) -> None:
    if not options:
        return
    names = [option.estimate.setup.label_with_changes(asked) for option in options]
    width = max(len(title) - 2, *map(len, names))
    page.line()
    page.line(f"{title:<{width + 2}} {'GPU':>10} {'host':>12}  largest micro batch")
    for name, (each, largest) in zip(names, options, strict=True):
        page.line(
            f"  {name:<{width}} {_gib(each.needed_bytes):>10} {_gib(each.host_bytes):>12}  {_micro_batch(largest)}"
        )


def _closing(page: render.Page, result: Plan, model: str, config: str | None, written: str | None) -> None:
    setup = (result.remedies[0] if result.remedies else result.chosen).estimate.setup
    if written:
        page.line()
        page.line(written, "wrote: ", "green")
        duties = [f"a micro batch of {setup.micro_batch}", "fp32" if setup.fp32 else "bf16", "fused AdamW"]
        duties += [f"{setup.accumulation} accumulation steps"] * (setup.accumulation > 1)
        duties += ["gradient checkpointing"] * setup.checkpointing + ["LoRA"] * bool(setup.lora_rank)
        page.row("your code", f"has to set {', '.join(duties)}")
    elif result.remedies or result.ranked:
        flags = [
            *plan_flags(setup, result.gpu_bytes, config),
            f"--write=planned-{setup.strategy}{config_suffix(setup)}",
        ]
        page.next(formatting.format_command("plan", model, options=flags))
