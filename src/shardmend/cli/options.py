"""The options that several commands share."""

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
base_option = click.option(
    "--base",
    metavar="MODEL",
    help="The model that training started from: for its config, tokenizer and shapes, where the checkpoint has none.",
)
no_sync_option = click.option("--no-sync", is_flag=True, help="Do not wait for the output to reach the disk.")
ray_option = click.option(
    "--ray", metavar="ADDRESS", help="Do the bulk work on this Ray cluster: HOST:PORT, auto, or local to start one."
)
accept_option = click.option(
    "--accept",
    metavar="ID",
    multiple=True,
    help="Overrule the finding with this id, where its evidence is a heuristic. May be given several times.",
)
key_option = click.option(
    "--key", metavar="KEY", help="Take the tensors under this key or attribute, where there are several models."
)
