"""Giving a snapshot the groups and the scheduler's state that the resumed job will have, or refusing to.

The Trainer builds two groups, with and without weight decay. An optimizer that DeepSpeed builds from its config
has one, and DeepSpeed drops an empty group. So the groups change when a Trainer's run enters or leaves DeepSpeed.
No parameter's settings ever change with them.
"""

from shardmend.checkpoints.formats.optimizer_kinds import is_adam, is_deepspeed_muon
from shardmend.checkpoints.formats.schedule_state import scaler_in, schedulers_in
from shardmend.checkpoints.formats.training_state import TrainingState
from shardmend.findings import catalogue
from shardmend.findings.finding import Severity
from shardmend.findings.formatting import format_names, shorten
from shardmend.frameworks import deepspeed_config as deepspeed
from shardmend.frameworks.deepspeed_config import section
from shardmend.frameworks.saved_state import find_scheduler_state
from shardmend.models.families import Config
from shardmend.models.weight_decay import is_decayed
from shardmend.tensors.optimizer import ParamGroup, ParamKey, as_number

TORCH_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad", "rmsprop": "RMSprop", "sgd": "SGD"}
"""The types in a DeepSpeed config whose state a class of `torch.optim` can take over."""

_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas")
_BY_RESUME = "`shardmend.training.resume` loads the source by name into a loop of your own."
_WITHOUT_OPTIMIZER = "Remove `optimizer` from the config, so that the script's own is used."


def _tell(training_state: TrainingState, message: str, severity: Severity = "warning") -> None:
    training_state.findings.append(catalogue.RESUME_SETTING(message, training_state.path, severity=severity))


def _regroup(training_state: TrainingState, groups: list[ParamGroup], origin: int = 0) -> None:
    """Set new groups, which all follow the schedule of the old group numbered `origin`."""
    training_state.groups = groups
    state = training_state.extras.get("lr_scheduler")
    if isinstance(state, dict):
        lists = {key: held for key in _BY_GROUP if isinstance(held := state.get(key), list) and len(held) > origin}
        training_state.extras["lr_scheduler"] = state | {
            key: [held[origin]] * len(groups) for key, held in lists.items()
        }


def _is_decaying(group: ParamGroup) -> bool:
    return bool(as_number(group.settings.get("weight_decay")))


def name_scheduler_and_scaler(training_state: TrainingState, layout: str) -> None:
    """Put their states under the keys that the writers and the `Resume:` line use, whatever the script called them."""
    states = schedulers_in(training_state.extras)
    if len(states) > 1 and layout.startswith("zero"):
        raise training_state.refusal("ZeRO", f"it has {len(states)} schedulers, and an engine has one", _BY_RESUME)
    if len(states) == 1:
        training_state.extras["lr_scheduler"] = states[0]
    if scaler := scaler_in(training_state.extras):
        training_state.extras["scaler"] = scaler


def follow_accelerate(training_state: TrainingState, before: int | None, ranks: int) -> None:
    """Accelerate steps a scheduler once for each rank, so its count has to change with their number."""
    state = training_state.extras.get("lr_scheduler")
    if (
        training_state.loop != "accelerate"
        or ranks == before
        or not isinstance(state, dict)
        or "last_epoch" not in state
    ):
        return
    count = state["last_epoch"]
    if before and type(count) is int and count == training_state.step * before:
        steps = training_state.step * ranks
        training_state.extras["lr_scheduler"] = state | {"last_epoch": steps, "_step_count": steps + 1}
        message = (
            f"Accelerate steps the scheduler once for each rank, so its count of {count:,} is now {steps:,}. Its "
            "totals have to follow the number of ranks too."
        )
        _tell(training_state, message)
    elif count != training_state.step:
        _tell(
            training_state,
            "Accelerate steps the scheduler once for each rank. Its count is unchanged, so check the rate.",
        )


def check_inferred_groups(training_state: TrainingState) -> None:
    """Check groups that were not saved, and were put together from equal settings, for a target that needs them."""
    state = find_scheduler_state(training_state.extras)
    rates = state.get("base_lrs") if isinstance(state, dict) else None
    if not isinstance(rates, list):
        _tell(
            training_state,
            "It does not record the optimizer's groups. Parameters with equal settings are now one group.",
        )
    elif len(rates) != len(training_state.groups):
        reason = f"its scheduler had {len(rates)} groups, and it does not record which parameters were in them"
        raise training_state.refusal("another layout", reason, _BY_RESUME)


def record_adam_mode(training_state: TrainingState) -> None:
    """Add `decoupled_weight_decay` where the run's DeepSpeed config proves it. DeepSpeed's Adams do not save it."""
    assert training_state.engine
    is_decoupled = deepspeed.saved_adam_w_mode(training_state.engine.config, training_state.engine.version)
    if is_decoupled is None:
        return
    for index, group in enumerate(training_state.groups):
        if is_adam(group, training_state.state):
            training_state.groups[index] = ParamGroup(
                {"decoupled_weight_decay": is_decoupled} | group.settings, group.members
            )


def warn_of_other_adam(training_state: TrainingState) -> None:
    """Say so if torch's AdamW, which most scripts build, would not take the steps of the run's Adam."""
    for group in training_state.groups:
        if group.settings.get("bias_correction") is False:
            _tell(training_state, "The run's Adam had no bias correction, which torch's Adam and AdamW always apply.")
            return
        if (
            group.settings.get("decoupled_weight_decay") is False
            and _is_decaying(group)
            and training_state.loop != "trainer"
        ):
            _tell(
                training_state, "The run added weight decay to the gradient. Resume with torch.optim.Adam, not AdamW."
            )
            return


def record_bias_correction(training_state: TrainingState) -> None:
    """Add the setting that DeepSpeed's own Adams read. torch's Adam always corrects, and so does not save it."""
    for index, group in enumerate(training_state.groups):
        if is_adam(group, training_state.state):
            is_corrected = group.settings.get("correct_bias", True)
            training_state.groups[index] = ParamGroup({"bias_correction": is_corrected} | group.settings, group.members)


def restore_dropped_group(training_state: TrainingState, config: Config | None) -> None:
    """Put back the Trainer's group that DeepSpeed dropped for being empty, as it is when only LoRA is trained."""
    if len(training_state.groups) != 1:
        return
    (group,) = training_state.groups
    kinds = set(_decay_by_name(training_state, config).values())
    if {True, False} <= kinds:  # the script built this optimizer, and will again
        return
    if True in kinds or _is_decaying(group):
        _regroup(training_state, [group, ParamGroup(group.settings | {"weight_decay": 0.0}, [])])
    elif False in kinds:
        _regroup(training_state, [ParamGroup(group.settings, []), group])
    else:
        raise training_state.refusal("the Trainer's groups", "nothing says which of the two was empty", _BY_RESUME)


def _decay_by_name(training_state: TrainingState, config: Config | None) -> dict[ParamKey, bool | None]:
    shapes = {name: tensor.shape for name, tensor in training_state.weights.items()}
    return {name: is_decayed(str(name), shapes, config) for name in training_state.groups[0].members if name in shapes}


def split_group(training_state: TrainingState, optimizer_type: str, config: Config | None) -> None:
    """Split the one group of a config's optimizer into the Trainer's two, which both keep its settings.

    Where that is not proved to fit, the group stays, and `optimizer_class` is what the Trainer has to be given.
    """
    if len(training_state.groups) != 1 or optimizer_type not in TORCH_OPTIMIZERS:
        reason = f"only DeepSpeed builds the optimizer of its config, {shorten(optimizer_type, 40)}, with these groups"
        raise training_state.refusal("a checkpoint for the Trainer's optimizer", reason, _BY_RESUME)
    (group,) = training_state.groups
    name = TORCH_OPTIMIZERS[optimizer_type]
    if optimizer_type in ("adam", "adamw"):
        mode = group.settings.get("decoupled_weight_decay")
        name = "Adam" if mode is False and _is_decaying(group) else "AdamW"
        if mode is None and _is_decaying(group):
            _tell(
                training_state,
                "The run's DeepSpeed did not save `adam_w_mode`. Its default, AdamW, is what will resume.",
            )
    decay = _decay_by_name(training_state, config)
    unknown = [str(member) for member, is_so in decay.items() if is_so is None]
    if name == "AdamW" and not unknown:
        decayed, others = [n for n in decay if decay[n]], [n for n in decay if not decay[n]]
        _regroup(training_state, [ParamGroup(group.settings, decayed), ParamGroup(group.settings, others)])
        return
    training_state.optimizer_class = name
    why = f"The run's optimizer was {name}, and the Trainer builds AdamW."
    if name == "AdamW":
        why = f"No file says in which of its two groups the Trainer puts {format_names(unknown)}."
    _tell(
        training_state, f"{why} The run's one group is kept, so give the Trainer a torch.optim.{name} with one group."
    )


def fit_config_optimizer(training_state: TrainingState, order: list[str] | None) -> None:
    """Fit the groups to the optimizer that the new DeepSpeed config builds. `order` is the model's parameters'."""
    kind = deepspeed.optimizer_type(training_state.config)
    for group in training_state.groups:
        if reason := _difference_from_config(training_state, group):
            raise training_state.refusal("ZeRO for the optimizer in the config", reason, _WITHOUT_OPTIMIZER)
    if training_state.loop == "trainer" and kind != "muon":
        _join_groups(training_state, order)


def _difference_from_config(training_state: TrainingState, group: ParamGroup) -> str | None:
    """Return how the config's optimizer would step otherwise than the run's did, in a way that loading cannot set."""
    kind, settings = deepspeed.optimizer_type(training_state.config), group.settings
    if not settings or not group.members:
        return None
    if (kind == "muon") != is_deepspeed_muon(settings):
        return "only one of that optimizer and the run's is DeepSpeed's Muon"
    is_decoupled = deepspeed.adam_w_mode(training_state.config)
    if is_decoupled is None:
        return None
    keys = {key for name in group.members for key in training_state.state.get(str(name), {})}
    if "betas" not in settings or (keys and keys - {"step", "max_exp_avg_sq"} != {"exp_avg", "exp_avg_sq"}):
        return "that is an Adam, and the run's optimizer was not"
    if _is_decaying(group) and settings.get("decoupled_weight_decay", is_decoupled) != is_decoupled:
        theirs, own = ("AdamW", "Adam") if is_decoupled else ("Adam", "AdamW")
        return f"that decays weights as {theirs} does, and the run did as {own} does (see `adam_w_mode`)"
    is_torchs = section(section(training_state.config, "optimizer"), "params").get("torch_adam") is True
    if not is_torchs and (used := [key for key in ("amsgrad", "maximize") if settings.get(key)]):
        return f"the run used {format_names(used)}, which DeepSpeed's own Adam ignores"
    return None


def _join_groups(training_state: TrainingState, order: list[str] | None) -> None:
    used = [index for index, group in enumerate(training_state.groups) if group.members]
    if not used:
        return
    settings, members = training_state.groups[used[0]]
    others = [training_state.groups[index] for index in used[1:]]
    target = "ZeRO for the optimizer in the config"
    if unlike := sorted({key for other in others for key in settings if other.settings.get(key) != settings[key]}):
        reason = f"that optimizer has one group, and the run's groups differ in {format_names(unlike)}"
        raise training_state.refusal(target, reason, _WITHOUT_OPTIMIZER)
    if others:
        held = {name for group in training_state.groups for name in group.members}
        members = [name for name in order or () if name in held]
        if len(members) < len(held):
            reason = "that optimizer has one group, in the model's order, and no file gives that order"
            raise training_state.refusal(target, reason, _WITHOUT_OPTIMIZER)
    _regroup(training_state, [ParamGroup(settings, members)], used[0])


def leave_deepspeed_scheduler(training_state: TrainingState) -> None:
    """Turn the count of DeepSpeed's scheduler, which is all that it saves, into that of a torch scheduler."""
    state = training_state.extras.get("lr_scheduler")
    if not isinstance(state, dict) or type(state.get("last_batch_iteration")) is not int:
        return
    steps = state["last_batch_iteration"] + 1
    rates = [as_number(settings.get("lr")) for settings, _ in training_state.groups]
    counts = {"last_epoch": steps, "_step_count": steps + 1}
    training_state.extras["lr_scheduler"] = state | counts | {"_last_lr": rates, "lr_lambdas": [None] * len(rates)}
    message = (
        f"The run used DeepSpeed's scheduler, of which only the step, {steps}, carries over. Set up one of the same "
        "shape."
    )
    _tell(
        training_state, message + (" In dcp.load, ask only for its last_epoch." if training_state.loop is None else "")
    )


def warn_of_frozen_members(training_state: TrainingState) -> None:
    """torch's optimizers count frozen parameters among their positions, and DeepSpeed has not kept those."""
    trained = {name for _, members in training_state.groups for name in members}
    parameters = (
        name for name, tensor in training_state.weights.items() if tensor.role == "parameter" and not tensor.tied_to
    )
    if training_state.loop != "trainer" and (
        training_state.omits_frozen or any(name not in trained for name in parameters)
    ):
        _tell(training_state, "The optimizer's file lists only trained parameters. Give the optimizer no frozen ones.")


def enter_deepspeed_scheduler(training_state: TrainingState) -> None:
    """Put the scheduler's state where DeepSpeed looks for it, with the count that DeepSpeed's own schedulers read."""
    state = training_state.extras["lr_scheduler"] = find_scheduler_state(training_state.extras)
    if section(training_state.config, "scheduler"):
        state = state if isinstance(state, dict) else {}
        # The Trainer's scheduler, like DeepSpeed's, does not count a step that the loss scaler skipped.
        count = state.get("last_epoch") if training_state.loop == "trainer" else None
        steps = count if type(count) is int else training_state.step
        training_state.extras["lr_scheduler"] = state | {"last_batch_iteration": steps - 1}
    elif state is None:
        _tell(training_state, "It has no scheduler's state. If the engine has a scheduler, that starts afresh.", "note")


def tell_how_deepspeed_loads(training_state: TrainingState) -> None:
    """Say what the script and the config have to be like, for a run that was not laid out for them before."""
    sizes = " and ".join(f"{len(members):,}" for _, members in training_state.groups if members)
    message = (
        f"DeepSpeed restores by position. Give the optimizer the groups that it had, of {sizes} parameters, in the "
        "same order."
    )
    _tell(training_state, message, "note" if training_state.loop == "trainer" else "warning")
    if not training_state.is_config_named:
        also = ", and has no optimizer or scheduler" if training_state.loop == "trainer" else ""
        message = (
            "It is laid out for a DeepSpeed config that leaves sub_group_size, round_robin_gradients and "
            f"parameter_alignment alone{also}. For any other, name it with --config."
        )
        _tell(training_state, message)
