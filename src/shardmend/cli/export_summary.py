"""Prints what `merge` or `repair` wrote, and how to load it."""

import os

from shardmend.checkpoints.writing.result import ExportResult
from shardmend.cli import render
from shardmend.findings.formatting import format_bytes, format_count, format_names, shell_quote
from shardmend.storage.urls import is_url

_MAX_LISTED_FILES = 6


def print_export(page: render.Page, result: ExportResult, verdict: str, colour: str) -> None:
    """Print the verdict, the contents of the output and the findings."""
    contents = format_bytes(result.size_bytes)
    if result.dtypes:
        tensors = format_count(sum(result.dtypes.values()), "tensor")
        contents = f"{tensors}, {contents}, {render.format_dtypes(result.dtypes)}"
    page.line(f"{result.path} ({contents})", f"{verdict}: ", colour)
    page.row("from", f"{result.source} ({render.format_origin(result)})")
    page.row("weights", render.format_labels(result.labels))
    if result.optimizer_tensors:
        page.row("optimizer", format_count(result.optimizer_tensors, "tensor"))
    if result.lost or not result.lost_complete:
        page.lost_weights(result.lost, all_named=result.lost_complete)
    if result.omitted:
        page.row("left out", f"{format_names(result.omitted)}, which are frozen and were never saved")
    page.row("files", format_names(result.files, _MAX_LISTED_FILES))
    page.findings(result.findings, result.source, repaired=True)
    page.line()


def print_download_command(page: render.Page, path: str) -> str:
    """Print how to download an output in a bucket, which the frameworks cannot load. Return the output's local path."""
    if not is_url(path):
        return path
    scheme, _, location = path.partition("://")
    local_path = f"./{os.path.basename(path)}"
    if scheme == "s3":
        words = ["aws", "s3", "sync", path, local_path]
    elif scheme == "gs":
        words = ["gcloud", "storage", "rsync", "--recursive", path, local_path]
    else:
        container, _, key = location.partition("/")
        pattern = os.path.join(key, "*")
        words = ["az", "storage", "blob", "download-batch", "-s", container, "--pattern", pattern, "-d", "."]
        local_path = f"./{key}"
    page.line(" ".join(map(shell_quote, words)), "Fetch it: ")
    return local_path


def print_load_call(page: render.Page, result: ExportResult) -> None:
    """Print the line of Python that loads the output."""
    if result.omitted and "config.json" in result.files:
        page.line("This is not a whole model: from_pretrained would give the weights that are left out random values.")
        return
    path = print_download_command(page, result.path)
    if result.library == "sentence_transformers":
        call = f"sentence_transformers.{result.model_class}({path!r})"
    elif "adapter_config.json" in result.files:
        call = f"peft.PeftModel.from_pretrained(base_model, {path!r})"
    elif "config.json" in result.files:
        call = f"{result.library}.{result.model_class or 'AutoModel'}.from_pretrained({path!r})"
    elif "model.safetensors" in result.files:
        call = f"safetensors.torch.load_file({os.path.join(path, 'model.safetensors')!r})"
    else:
        call = f"huggingface_hub.load_torch_model(model, {path!r})"
    page.line(call, "Load it: ")
