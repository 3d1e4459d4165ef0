"""The `fsdp_config` section. FSDP1 and FSDP2 share it, and each ignores the other's keys."""

from collections.abc import Iterator

from shardmend.findings import configs as rules
from shardmend.preflight.configs.accelerate import keys
from shardmend.preflight.configs.accelerate.values import (
    bad,
    check_boolean,
    check_choice,
    check_count,
    ignored_key,
    whole,
)
from shardmend.preflight.configs.deepspeed.job import as_boolean
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import Node

_RESHARDING = ("FULL_SHARD", "HYBRID_SHARD")
_NUMBERED = {
    "sharding_strategy": keys.STRATEGIES,
    "backward_prefetch": keys.PREFETCHES[:2],
    "state_dict_type": keys.STATE_DICTS,
    "reshard_after_forward": keys.STRATEGIES,
}


def _full_name(key: str) -> str:
    return key if key.startswith("fsdp") else f"fsdp_{key}"


class Fsdp:
    """The section's settings, by their names without the prefix, which is optional."""

    def __init__(self, section: Node) -> None:
        self.section = section
        self._nodes = {_full_name(node.key): node for node in section}
        self.is_second = whole(self["version"]) == 2

    def __getitem__(self, name: str) -> Node:
        return self._nodes.get(f"fsdp_{name}") or self.section[f"fsdp_{name}"]

    def choice(self, name: str, default: str = "") -> str:
        node, numbered = self[name], _NUMBERED.get(name, ())
        number = whole(node) or 0
        return numbered[number - 1] if 0 < number <= len(numbered) else str(node.value or default).upper()

    def check_choice(self, name: str, choices: tuple[str, ...]) -> Iterator[Issue]:
        if self.choice(name) not in choices:
            yield from check_choice(self[name], choices)

    @property
    def resolved(self) -> dict[str, str]:
        kept = as_boolean(self["reshard_after_forward"].value) is False
        second = f"FSDP2, weights {'kept' if kept else 'resharded'} after forward"
        return {
            "sharding": second if self.is_second else f"FSDP1, {self.choice('sharding_strategy', 'FULL_SHARD')}",
            "wrapping": self.choice("auto_wrap_policy", "NO_WRAP"),
            "offload": "parameters to cpu" if as_boolean(self["offload_params"].value) else "none",
        }


def check_fsdp(fsdp: Fsdp) -> Iterator[Issue]:
    for node in fsdp.section:
        if _full_name(node.key) not in keys.FSDP:
            yield ignored_key(node, keys.FSDP)
    yield from _values(fsdp)
    yield from _second_version(fsdp) if fsdp.is_second else _first_version(fsdp)
    # The launcher tests these two for truth before it parses them, so any text counts as true.
    efficient, sync = fsdp["cpu_ram_efficient_loading"], fsdp["sync_module_states"]
    if sync and not sync.value and (efficient.value or not efficient):
        state = "on by default" if not efficient else "on" if efficient.value is True else "quoted, so it counts as on"
        message = f"{sync.key} is off while {efficient.key} is {state}. The launcher refuses that."
        yield sync.issue(rules.FSDP_SYNC_REQUIRED, message)
    layer, policy = fsdp["transformer_layer_cls_to_wrap"], fsdp.choice("auto_wrap_policy", "NO_WRAP")
    if layer.value and policy in ("NO_WRAP", "SIZE_BASED_WRAP"):
        outcome = "the whole model is one unit" if policy == "NO_WRAP" else "modules are wrapped by size"
        yield layer.issue(rules.FSDP_NO_WRAP, f"{layer.key} is not used, and {outcome}.")


def _values(fsdp: Fsdp) -> Iterator[Issue]:
    if fsdp["version"] and whole(fsdp["version"]) not in (1, 2):
        yield bad(fsdp["version"], "1 or 2")
    yield from fsdp.check_choice("auto_wrap_policy", keys.WRAP_POLICIES)
    yield from fsdp.check_choice("backward_prefetch", keys.PREFETCHES)
    yield from fsdp.check_choice("state_dict_type", keys.STATE_DICTS)
    for name in ("offload_params", "cpu_ram_efficient_loading", "activation_checkpointing"):
        yield from check_boolean(fsdp[name])
    if fsdp.choice("auto_wrap_policy") == "SIZE_BASED_WRAP":
        yield from check_count(fsdp["min_num_params"], 0)
    offload = fsdp["activation_checkpointing_offload"]
    if as_boolean(offload.value) and not (fsdp.is_second and as_boolean(fsdp["activation_checkpointing"].value)):
        yield bad(offload, "false without FSDP2 and activation checkpointing")


def _first_version(fsdp: Fsdp) -> Iterator[Issue]:
    yield from fsdp.check_choice("sharding_strategy", keys.STRATEGIES)
    for name in ("use_orig_params", "sync_module_states", "forward_prefetch"):
        yield from check_boolean(fsdp[name])
    node, strategy = fsdp["reshard_after_forward"], fsdp.choice("sharding_strategy", "FULL_SHARD")
    asked, reshards = fsdp.choice("reshard_after_forward"), as_boolean(node.value)
    agrees = asked == strategy if asked in keys.STRATEGIES else reshards == (strategy in _RESHARDING)
    if not node.is_unset and not agrees:
        message = f"{node.key} is {node.shown}, which FSDP1 ignores. The strategy stays {strategy}."
        yield node.issue(rules.FSDP2_KEY_UNDER_FSDP1, message)


def _second_version(fsdp: Fsdp) -> Iterator[Issue]:
    yield from check_boolean(fsdp["reshard_after_forward"])
    if fsdp.choice("state_dict_type") == "LOCAL_STATE_DICT":
        yield bad(fsdp["state_dict_type"], "SHARDED_STATE_DICT or FULL_STATE_DICT under FSDP2")
    strategy = fsdp["sharding_strategy"]
    if fsdp.choice("sharding_strategy", "FULL_SHARD") != "FULL_SHARD":
        fix = "Delete it. To keep the weights gathered after forward, set fsdp_reshard_after_forward: false."
        yield strategy.issue(rules.FSDP1_KEY_UNDER_FSDP2, f"FSDP2 ignores {strategy.key}: {strategy.shown}.", fix)
    for node, is_on in (
        (fsdp["forward_prefetch"], as_boolean(fsdp["forward_prefetch"].value)),
        (fsdp["backward_prefetch"], fsdp.choice("backward_prefetch") in keys.PREFETCHES[:2]),
    ):
        if is_on:
            yield node.issue(rules.FSDP1_KEY_UNDER_FSDP2, f"FSDP2 ignores {node.key}, and prefetches by itself.")
