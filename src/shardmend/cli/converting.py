"""What `merge` and `repair` share: their options and their answer."""

import os
from collections.abc import Callable
from typing import Any

import click

from shardmend.checkpoints.writing.result import ExportResult
from shardmend.cli import render
from shardmend.cli.options import accept_option, base_option, json_option, key_option, no_sync_option, ray_option
from shardmend.findings import formatting
from shardmend.storage.urls import is_url

_FORMS = {
    "auto": "auto (the default): a folder for from_pretrained or, for an adapter, for PEFT.",
    "state-dict": "state-dict: only the tensors, under their live names.",
    "adapter": "adapter: a PEFT folder.",
    "lora-merged": "lora-merged: --base with the adapter added to it.",
    "original": "original: the checkpoint's own files, to resume from.",
}

overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace DST, if it is an earlier output or holds only a model's files."
)


def options(*forms: str) -> Callable[[Callable[..., int]], Callable[..., int]]:
    decorators = [
        click.argument("src"),
        click.argument("dst"),
        click.option(
            "--dtype",
            type=click.Choice(["fp32", "bf16", "fp16"]),
            help="Cast the floating-point weights. Without it, nothing is rounded.",
        ),
        click.option(
            "--as", "as_", type=click.Choice(forms), default="auto", help=" ".join(map(_FORMS.__getitem__, forms))
        ),
        base_option,
        click.option(
            "--optimizer", is_flag=True, help="Also write the optimizer's state, by parameter, in full shapes."
        ),
        click.option(
            "--lora-alpha", type=float, metavar="ALPHA", help="LoRA's alpha, if there is no adapter_config.json."
        ),
        click.option("--adapter-config", metavar="FILE", help="The adapter's config, if the checkpoint has none."),
        key_option,
        accept_option,
        click.option(
            "--max-shard-size", metavar="SIZE", default="5GB", show_default=True, help="The largest output file."
        ),
        overwrite_option,
        no_sync_option,
        ray_option,
        json_option,
    ]

    def decorate(function: Callable[..., Any]) -> Callable[..., int]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def show(written: ExportResult, verb: str, colour: str) -> render.Page:
    page, size = render.Page(), formatting.format_bytes(written.size_bytes)
    tensors = (
        f"{formatting.format_count(sum(written.dtypes.values()), 'tensor')}, {size}, {render.types(written.dtypes)}"
    )
    page.line(f"{written.path} ({tensors if written.dtypes else size})", f"{verb}: ", colour)
    page.row("from", f"{written.source} ({render.origin(written)})")
    page.row("weights", render.labels(written.labels))
    if written.optimizer_tensors:
        page.row("optimizer", formatting.format_count(written.optimizer_tensors, "tensor"))
    if written.lost or not written.lost_complete:
        page.lost(written.lost, complete=written.lost_complete)
    if written.omitted:
        page.row("left out", f"{formatting.format_names(written.omitted)}, which are frozen and were never saved")
    page.row("files", formatting.format_names(written.files, 6))
    page.findings(written.findings, written.source, overcome=True)
    return page


def show_how_to_fetch(page: render.Page, path: str) -> str:
    """The frameworks load only from a disk. Returns the folder that the output will then be in."""
    if not is_url(path):
        return path
    bucket, _, key = path[5:].partition("/")
    folder = f"./{os.path.basename(path)}"
    copy = {
        "s3": ["aws", "s3", "sync", path, folder],
        "gs": ["gcloud", "storage", "rsync", "--recursive", path, folder],
        "az": ["az", "storage", "blob", "download-batch", "-s", bucket, "--pattern", os.path.join(key, "*"), "-d", "."],
    }[path[:2]]
    page.line(" ".join(map(formatting.shell_quote, copy)), "Fetch it: ")
    return f"./{key}" if path.startswith("az") else folder


def show_how_to_load(page: render.Page, written: ExportResult) -> None:
    page.line()
    if written.omitted and "config.json" in written.files:
        page.line("This is not a whole model: from_pretrained would give the weights that are left out random values.")
        return
    path = show_how_to_fetch(page, written.path)
    if "adapter_config.json" in written.files:
        call = f"peft.PeftModel.from_pretrained(base_model, {path!r})"
    elif "config.json" in written.files:
        call = f"transformers.{written.model_class or 'AutoModel'}.from_pretrained({path!r})"
    elif "model.safetensors" in written.files:
        call = f"safetensors.torch.load_file({os.path.join(path, 'model.safetensors')!r})"
    else:
        call = f"huggingface_hub.load_torch_model(model, {path!r})"
    page.line(call, "Load it: ")
