"""The options that several commands share."""

from collections.abc import Callable

import click

_EXPORT_FORMAT_HELP = {
    "auto": "auto (the default) writes a folder for from_pretrained, or a PEFT folder for an adapter.",
    "state-dict": "state-dict writes only the tensors, under their names in the training model.",
    "adapter": "adapter writes a PEFT folder.",
    "lora-merged": "lora-merged adds the adapter to the weights of --base.",
    "original": "original restores the checkpoint's own files, so that training can resume.",
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
quick_option = click.option(
    "--quick", is_flag=True, help="Check only the files and their structure, without reading tensor data."
)
base_option = click.option(
    "--base",
    metavar="MODEL",
    help="The model that training started from. It supplies the config, tokenizer and shapes if they are missing.",
)
key_option = click.option(
    "--key", metavar="KEY", help="If the checkpoint contains several models, use the one under this key or attribute."
)
accept_option = click.option(
    "--accept",
    metavar="ID",
    multiple=True,
    help="Treat the finding with this id as harmless. Applies only to findings based on a heuristic. Can be repeated.",
)
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace DST if it is an earlier output or contains only model files."
)
no_sync_option = click.option("--no-sync", is_flag=True, help="Do not wait for the output to be flushed to disk.")
ray_option = click.option(
    "--ray", metavar="ADDRESS", help="Process the data on a Ray cluster: HOST:PORT, auto, or local to start one."
)


def export_options(*formats: str) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Return a decorator that adds the parameters of `merge` and `repair`. `formats` are the choices of `--as`."""
    format_help = " ".join(_EXPORT_FORMAT_HELP[name] for name in formats)
    decorators = [
        click.argument("src"),
        click.argument("dst"),
        click.option(
            "--dtype",
            type=click.Choice(["fp32", "bf16", "fp16"]),
            help="Cast floating-point weights to this type. By default, nothing is rounded.",
        ),
        click.option("--as", "as_", type=click.Choice(formats), default="auto", help=format_help),
        base_option,
        click.option("--optimizer", is_flag=True, help="Also write each parameter's optimizer state, unsharded."),
        click.option("--lora-alpha", type=float, metavar="ALPHA", help="LoRA's alpha, if there is no adapter config."),
        click.option("--adapter-config", metavar="FILE", help="The adapter_config.json, if the checkpoint has none."),
        key_option,
        accept_option,
        click.option(
            "--max-shard-size", metavar="SIZE", default="5GB", show_default=True, help="The size limit for each file."
        ),
        overwrite_option,
        no_sync_option,
        ray_option,
        json_option,
    ]

    def decorate(function: Callable[..., int]) -> Callable[..., int]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate
