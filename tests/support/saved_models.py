"""Helpers that save small models with Transformers, and read what a command reports about them."""

import json
import shlex

from live.common import llama


def save_llama(folder, change=None, **settings):
    """Save a small Llama with `save_pretrained`, after `change(model)` has edited its weights."""
    model = llama(**settings).requires_grad_(False)
    if change:
        change(model)
    model.save_pretrained(folder)
    return folder


def manifest_of(folder):
    return json.loads((folder / "shardmend.json").read_text())


def accepted_in(result):
    return {finding.id for finding in result.findings if finding.accepted}


def follow_advice(cli, *words):
    """Run a command, then each command that it suggests, and assert that none of those is refused."""
    commands = cli(*words, "--json").json["commands"]
    for command in commands:
        answer = cli(*shlex.split(command)[1:])
        assert answer.code == (3 if "--allow-partial" in command else 0), f"{command}\n{answer.err}"
    return commands
