"""Telling the kind of optimizer from its groups' settings and state, since a state dict does not name the class."""

from collections.abc import Mapping

from shardmend.tensors.optimizer import ParamGroup

UNRECORDED_IF_NONE = ("decoupled_weight_decay", "initial_lr")
"""`dcp.load` demands these keys even if the run never saved them. They are then written as None, and read as absent."""

KIND_SETTINGS = ("betas", "alpha", "rho", "dampening", "lr_decay", "beta2_decay", "momentum_decay", "ns_steps")
"""Two optimizers are of different kinds if one has any of these settings and the other does not."""

_ADAM_STATE = frozenset({"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"})
_ADAM_SETTINGS = ("amsgrad", "bias_correction", "correct_bias")
"""One of these is in the groups of torch's, DeepSpeed's and Apex's Adam, and of Transformers' former AdamW."""
_WHOLE_TENSOR_SETTINGS = {
    "ns_steps": "Muon",
    "beta2_decay": "Adafactor",
    "clip_threshold": "Adafactor",
    "max_coeff": "LAMB",
    "trust_clip": "LAMB",
}


def is_adam(group: ParamGroup, state: Mapping[str, Mapping[str, object]]) -> bool:
    """Return whether the group belongs to an Adam or AdamW whose state torch's can load."""
    if "betas" not in group.settings or not any(key in group.settings for key in _ADAM_SETTINGS):
        return False
    keys = {key for name in group.members for key in state.get(str(name), {})}
    return keys <= _ADAM_STATE and (not keys or "exp_avg_sq" in keys)


def is_deepspeed_muon(settings: Mapping[str, object]) -> bool:
    """Return whether the group belongs to DeepSpeed's Muon, which has groups for Muon and groups for Adam."""
    return "use_muon" in settings


def uses_muon(settings: Mapping[str, object]) -> bool:
    """Return whether this is one of the groups that DeepSpeed's Muon orthogonalizes."""
    return settings.get("use_muon") is True


def optimizer_count(groups: list[ParamGroup]) -> int:
    """Return the smallest number of optimizers that can have had these groups. `get_state_dict` merges several."""
    if any(is_deepspeed_muon(group.settings) for group in groups):
        return 1
    kinds = {tuple(key in group.settings for key in KIND_SETTINGS) for group in groups if group.settings}
    return max(len(kinds), 1)


def whole_tensor_optimizer(groups: list[ParamGroup]) -> str | None:
    """Return the optimizer's name if its update needs whole tensors, which ZeRO's flat partitions are not.

    DeepSpeed's own Muon does not count, since ZeRO gathers its matrices for it.
    """
    for settings, _ in groups:
        for key, name in _WHOLE_TENSOR_SETTINGS.items():
            if key in settings and not is_deepspeed_muon(settings):
                return name
    return None
