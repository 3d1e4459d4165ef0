"""Giving a snapshot the groups and the scheduler's state that the resumed job will have, or refusing to.

The Trainer builds two groups, with and without weight decay. An optimizer that DeepSpeed builds from its config
has one, and DeepSpeed drops an empty group. So the groups change when a Trainer's run enters or leaves DeepSpeed.
No parameter's settings ever change with them.
"""

from shardmend.architectures.families import Config
from shardmend.architectures.weight_decay import is_decayed
from shardmend.findings import catalogue
from shardmend.findings.finding import Severity
from shardmend.findings.words import clipped, some
from shardmend.formats.deepspeed import settings as deepspeed
from shardmend.formats.deepspeed.files import section
from shardmend.formats.optimizer_kinds import is_adam, is_deepspeed_muon
from shardmend.formats.schedule_state import scaler_in, schedulers_in
from shardmend.formats.snapshot import Snapshot
from shardmend.tensors.training import Group, Key, as_number, scheduler_in

TORCH_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad", "rmsprop": "RMSprop", "sgd": "SGD"}
"""The types in a DeepSpeed config whose state a class of `torch.optim` can take over."""

_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas")
_BY_RESUME = "`shardmend.training.resume` loads the source by name into a loop of your own."
_WITHOUT_OPTIMIZER = "Remove `optimizer` from the config, so that the script's own is used."


def _tell(snapshot: Snapshot, message: str, severity: Severity = "warning") -> None:
    snapshot.findings.append(catalogue.RESUME_SETTING(message, snapshot.path, severity=severity))


def _regroup(snapshot: Snapshot, groups: list[Group], origin: int = 0) -> None:
    """Set new groups, which all follow the schedule of the old group numbered `origin`."""
    snapshot.groups = groups
    state = snapshot.extras.get("lr_scheduler")
    if isinstance(state, dict):
        lists = {key: held for key in _BY_GROUP if isinstance(held := state.get(key), list) and len(held) > origin}
        snapshot.extras["lr_scheduler"] = state | {key: [held[origin]] * len(groups) for key, held in lists.items()}


def _is_decaying(group: Group) -> bool:
    return bool(as_number(group.settings.get("weight_decay")))


def name_scheduler_and_scaler(snapshot: Snapshot, layout: str) -> None:
    """Put their states under the keys that the writers and the `Resume:` line use, whatever the script called them."""
    states = schedulers_in(snapshot.extras)
    if len(states) > 1 and layout.startswith("zero"):
        raise snapshot.refusal("ZeRO", f"it has {len(states)} schedulers, and an engine has one", _BY_RESUME)
    if len(states) == 1:
        snapshot.extras["lr_scheduler"] = states[0]
    if scaler := scaler_in(snapshot.extras):
        snapshot.extras["scaler"] = scaler


def follow_accelerate(snapshot: Snapshot, before: int | None, ranks: int) -> None:
    """Accelerate steps a scheduler once for each rank, so its count has to change with their number."""
    state = snapshot.extras.get("lr_scheduler")
    if snapshot.loop != "accelerate" or ranks == before or not isinstance(state, dict) or "last_epoch" not in state:
        return
    count = state["last_epoch"]
    if before and type(count) is int and count == snapshot.step * before:
        steps = snapshot.step * ranks
        snapshot.extras["lr_scheduler"] = state | {"last_epoch": steps, "_step_count": steps + 1}
        message = (
            f"Accelerate steps the scheduler once for each rank, so its count of {count:,} is now {steps:,}. Its "
            "totals have to follow the number of ranks too."
        )
        _tell(snapshot, message)
    elif count != snapshot.step:
        _tell(snapshot, "Accelerate steps the scheduler once for each rank. Its count is unchanged, so check the rate.")


def check_inferred_groups(snapshot: Snapshot) -> None:
    """Check groups that were not saved, and were put together from equal settings, for a target that needs them."""
    state = scheduler_in(snapshot.extras)
    rates = state.get("base_lrs") if isinstance(state, dict) else None
    if not isinstance(rates, list):
        _tell(snapshot, "It does not record the optimizer's groups. Parameters with equal settings are now one group.")
    elif len(rates) != len(snapshot.groups):
        reason = f"its scheduler had {len(rates)} groups, and it does not record which parameters were in them"
        raise snapshot.refusal("another layout", reason, _BY_RESUME)


def record_adam_mode(snapshot: Snapshot) -> None:
    """Add `decoupled_weight_decay` where the run's DeepSpeed config proves it. DeepSpeed's Adams do not save it."""
    assert snapshot.engine
    is_decoupled = deepspeed.saved_adam_w_mode(snapshot.engine.config, snapshot.engine.version)
    if is_decoupled is None:
        return
    for index, group in enumerate(snapshot.groups):
        if is_adam(group, snapshot.state):
            snapshot.groups[index] = Group({"decoupled_weight_decay": is_decoupled} | group.settings, group.members)


def warn_of_other_adam(snapshot: Snapshot) -> None:
    """Say so if torch's AdamW, which most scripts build, would not take the steps of the run's Adam."""
    for group in snapshot.groups:
        if group.settings.get("bias_correction") is False:
            _tell(snapshot, "The run's Adam had no bias correction, which torch's Adam and AdamW always apply.")
            return
        if group.settings.get("decoupled_weight_decay") is False and _is_decaying(group) and snapshot.loop != "trainer":
            _tell(snapshot, "The run added weight decay to the gradient. Resume with torch.optim.Adam, not AdamW.")
            return


def record_bias_correction(snapshot: Snapshot) -> None:
    """Add the setting that DeepSpeed's own Adams read. torch's Adam always corrects, and so does not save it."""
    for index, group in enumerate(snapshot.groups):
        if is_adam(group, snapshot.state):
            is_corrected = group.settings.get("correct_bias", True)
            snapshot.groups[index] = Group({"bias_correction": is_corrected} | group.settings, group.members)


def restore_dropped_group(snapshot: Snapshot, config: Config | None) -> None:
    """Put back the Trainer's group that DeepSpeed dropped for being empty, as it is when only LoRA is trained."""
    if len(snapshot.groups) != 1:
        return
    (group,) = snapshot.groups
    kinds = set(_decay_by_name(snapshot, config).values())
    if {True, False} <= kinds:  # the script built this optimizer, and will again
        return
    if True in kinds or _is_decaying(group):
        _regroup(snapshot, [group, Group(group.settings | {"weight_decay": 0.0}, [])])
    elif False in kinds:
        _regroup(snapshot, [Group(group.settings, []), group])
    else:
        raise snapshot.refusal("the Trainer's groups", "nothing says which of the two was empty", _BY_RESUME)


def _decay_by_name(snapshot: Snapshot, config: Config | None) -> dict[Key, bool | None]:
    shapes = {name: tensor.shape for name, tensor in snapshot.weights.items()}
    return {name: is_decayed(str(name), shapes, config) for name in snapshot.groups[0].members if name in shapes}


def split_group(snapshot: Snapshot, optimizer_type: str, config: Config | None) -> None:
    """Split the one group of a config's optimizer into the Trainer's two, which both keep its settings.

    Where that is not proved to fit, the group stays, and `optimizer_class` is what the Trainer has to be given.
    """
    if len(snapshot.groups) != 1 or optimizer_type not in TORCH_OPTIMIZERS:
        reason = f"only DeepSpeed builds the optimizer of its config, {clipped(optimizer_type, 40)}, with these groups"
        raise snapshot.refusal("a checkpoint for the Trainer's optimizer", reason, _BY_RESUME)
    (group,) = snapshot.groups
    name = TORCH_OPTIMIZERS[optimizer_type]
    if optimizer_type in ("adam", "adamw"):
        mode = group.settings.get("decoupled_weight_decay")
        name = "Adam" if mode is False and _is_decaying(group) else "AdamW"
        if mode is None and _is_decaying(group):
            _tell(snapshot, "The run's DeepSpeed did not save `adam_w_mode`. Its default, AdamW, is what will resume.")
    decay = _decay_by_name(snapshot, config)
    unknown = [str(member) for member, is_so in decay.items() if is_so is None]
    if name == "AdamW" and not unknown:
        decayed, others = [n for n in decay if decay[n]], [n for n in decay if not decay[n]]
        _regroup(snapshot, [Group(group.settings, decayed), Group(group.settings, others)])
        return
    snapshot.optimizer_class = name
    why = f"The run's optimizer was {name}, and the Trainer builds AdamW."
    if name == "AdamW":
        why = f"No file says in which of its two groups the Trainer puts {some(unknown)}."
    _tell(snapshot, f"{why} The run's one group is kept, so give the Trainer a torch.optim.{name} with one group.")


def fit_config_optimizer(snapshot: Snapshot, order: list[str] | None) -> None:
    """Fit the groups to the optimizer that the new DeepSpeed config builds. `order` is the model's parameters'."""
    kind = deepspeed.optimizer_type(snapshot.config)
    for group in snapshot.groups:
        if reason := _difference_from_config(snapshot, group):
            raise snapshot.refusal("ZeRO for the optimizer in the config", reason, _WITHOUT_OPTIMIZER)
    if snapshot.loop == "trainer" and kind != "muon":
        _join_groups(snapshot, order)


def _difference_from_config(snapshot: Snapshot, group: Group) -> str | None:
    """Return how the config's optimizer would step otherwise than the run's did, in a way that loading cannot set."""
    kind, settings = deepspeed.optimizer_type(snapshot.config), group.settings
    if not settings or not group.members:
        return None
    if (kind == "muon") != is_deepspeed_muon(settings):
        return "only one of that optimizer and the run's is DeepSpeed's Muon"
    is_decoupled = deepspeed.adam_w_mode(snapshot.config)
    if is_decoupled is None:
        return None
    keys = {key for name in group.members for key in snapshot.state.get(str(name), {})}
    if "betas" not in settings or (keys and keys - {"step", "max_exp_avg_sq"} != {"exp_avg", "exp_avg_sq"}):
        return "that is an Adam, and the run's optimizer was not"
    if _is_decaying(group) and settings.get("decoupled_weight_decay", is_decoupled) != is_decoupled:
        theirs, own = ("AdamW", "Adam") if is_decoupled else ("Adam", "AdamW")
        return f"that decays weights as {theirs} does, and the run did as {own} does (see `adam_w_mode`)"
    is_torchs = section(section(snapshot.config, "optimizer"), "params").get("torch_adam") is True
    if not is_torchs and (used := [key for key in ("amsgrad", "maximize") if settings.get(key)]):
        return f"the run used {some(used)}, which DeepSpeed's own Adam ignores"
    return None


def _join_groups(snapshot: Snapshot, order: list[str] | None) -> None:
    used = [index for index, group in enumerate(snapshot.groups) if group.members]
    if not used:
        return
    settings, members = snapshot.groups[used[0]]
    others = [snapshot.groups[index] for index in used[1:]]
    target = "ZeRO for the optimizer in the config"
    if unlike := sorted({key for other in others for key in settings if other.settings.get(key) != settings[key]}):
        reason = f"that optimizer has one group, and the run's groups differ in {some(unlike)}"
        raise snapshot.refusal(target, reason, _WITHOUT_OPTIMIZER)
    if others:
        held = {name for group in snapshot.groups for name in group.members}
        members = [name for name in order or () if name in held]
        if len(members) < len(held):
            reason = "that optimizer has one group, in the model's order, and no file gives that order"
            raise snapshot.refusal(target, reason, _WITHOUT_OPTIMIZER)
    _regroup(snapshot, [Group(settings, members)], used[0])


def leave_deepspeed_scheduler(snapshot: Snapshot) -> None:
    """Turn the count of DeepSpeed's scheduler, which is all that it saves, into that of a torch scheduler."""
    state = snapshot.extras.get("lr_scheduler")
    if not isinstance(state, dict) or type(state.get("last_batch_iteration")) is not int:
        return
    steps = state["last_batch_iteration"] + 1
    rates = [as_number(settings.get("lr")) for settings, _ in snapshot.groups]
    counts = {"last_epoch": steps, "_step_count": steps + 1}
    snapshot.extras["lr_scheduler"] = state | counts | {"_last_lr": rates, "lr_lambdas": [None] * len(rates)}
    message = (
        f"The run used DeepSpeed's scheduler, of which only the step, {steps}, carries over. Set up one of the same "
        "shape."
    )
    _tell(snapshot, message + (" In dcp.load, ask only for its last_epoch." if snapshot.loop is None else ""))


def warn_of_frozen_members(snapshot: Snapshot) -> None:
    """torch's optimizers count frozen parameters among their positions, and DeepSpeed has not kept those."""
    trained = {name for _, members in snapshot.groups for name in members}
    parameters = (
        name for name, tensor in snapshot.weights.items() if tensor.role == "parameter" and not tensor.tied_to
    )
    if snapshot.loop != "trainer" and (snapshot.omits_frozen or any(name not in trained for name in parameters)):
        _tell(snapshot, "The optimizer's file lists only trained parameters. Give the optimizer no frozen ones.")


def enter_deepspeed_scheduler(snapshot: Snapshot) -> None:
    """Put the scheduler's state where DeepSpeed looks for it, with the count that DeepSpeed's own schedulers read."""
    state = snapshot.extras["lr_scheduler"] = scheduler_in(snapshot.extras)
    if section(snapshot.config, "scheduler"):
        state = state if isinstance(state, dict) else {}
        # The Trainer's scheduler, like DeepSpeed's, does not count a step that the loss scaler skipped.
        count = state.get("last_epoch") if snapshot.loop == "trainer" else None
        steps = count if type(count) is int else snapshot.step
        snapshot.extras["lr_scheduler"] = state | {"last_batch_iteration": steps - 1}
    elif state is None:
        _tell(snapshot, "It has no scheduler's state. If the engine has a scheduler, that starts afresh.", "note")


def tell_how_deepspeed_loads(snapshot: Snapshot) -> None:
    """Say what the script and the config have to be like, for a run that was not laid out for them before."""
    sizes = " and ".join(f"{len(members):,}" for _, members in snapshot.groups if members)
    message = (
        f"DeepSpeed restores by position. Give the optimizer the groups that it had, of {sizes} parameters, in the "
        "same order."
    )
    _tell(snapshot, message, "note" if snapshot.loop == "trainer" else "warning")
    if not snapshot.is_config_named:
        also = ", and has no optimizer or scheduler" if snapshot.loop == "trainer" else ""
        message = (
            "It is laid out for a DeepSpeed config that leaves sub_group_size, round_robin_gradients and "
            f"parameter_alignment alone{also}. For any other, name it with --config."
        )
        _tell(snapshot, message)
