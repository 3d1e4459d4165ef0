"""The line of Python that resumes from a checkpoint, in the words of the library that will load it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from shardmend.checkpoints.formats.deepspeed.names import has_unpaired_keys
from shardmend.checkpoints.formats.optimizer_kinds import optimizer_count
from shardmend.checkpoints.formats.schedule_state import scaler_in, schedulers_in
from shardmend.checkpoints.formats.torch_targets import extras_of
from shardmend.checkpoints.formats.training_state import TrainingState
from shardmend.checkpoints.loading.load import LoadedCheckpoint
from shardmend.checkpoints.loading.locate import true_parent
from shardmend.checkpoints.loading.run_settings import read_reshard_record
from shardmend.checkpoints.metadata import DeepSpeedState
from shardmend.checkpoints.resharding.extraction import loop_of
from shardmend.checkpoints.resharding.param_groups import TORCH_OPTIMIZERS
from shardmend.frameworks.saved_state import LIGHTNING_KEY
from shardmend.models.names import is_adapter_name, strip_wrapper_prefixes
from shardmend.models.renamed_weights import may_be_renamed
from shardmend.storage.base import join
from shardmend.tensors.optimizer import OptimizerState
from shardmend.tensors.tensor import Tensor

Loader = Literal["trainer", "accelerate", "lightning", "deepspeed", "torch", "shardmend"]

_UNIVERSAL = 'with "checkpoint": {"load_universal": true} in the DeepSpeed config'
_WITH_MISSING_KEYS = "load_module_strict=False"
_WITH_OWN_FOR_MISSING = "custom_load_fn=lambda src, dst: dst.load_state_dict(dst.state_dict() | src)"
_THROUGH_STATE_DICT = (
    "custom_load_fn=lambda src, dst: [t.copy_(src[k]) for k, t in dst.state_dict().items() if k in src]"
)


@dataclass(frozen=True)
class ResumeCall:
    """`str` gives the line."""

    loader: Loader
    path: str
    tag: str | None = None
    """DeepSpeed's tag, if the `latest` file in `path` does not name it."""
    model_option: str | None = None
    """The argument that loads the model, if the saved state dict would fail a strict load."""
    has_scheduler: bool = True
    has_scaler: bool = False
    optimizer_count: int = 1
    scheduler_count: int = 1
    optimizer_class: str | None = None
    """The class in `torch.optim` that the Trainer has to be given."""
    converts_names: bool = False
    """Whether the weights have to go through `from_pretrained`, because the Trainer would skip their saved names."""
    remark: str | None = None
    """What the job has to be set up with, for the call to work."""
    needs_resharding: bool = False
    """True if the call would run and not restore the run as it was, so that only `for_resharded` may be shown."""

    def __str__(self) -> str:
        return f"{self._call()}  # {self.remark}" if self.remark else self._call()

    def for_resharded(self, path: str) -> "ResumeCall":
        """Return the call for the copy that `reshard` makes at `path`, which is never a universal checkpoint."""
        remark = "without load_universal in the DeepSpeed config" if self.needs_resharding else None
        return replace(self, path=path, tag=None, remark=remark, needs_resharding=False)

    def _call(self) -> str:
        if self.loader == "trainer":
            return self._trainer_call()
        if self.loader == "lightning":
            return f"trainer.fit(model, ckpt_path={self.path!r})"
        if self.loader == "torch":
            return self._torch_calls()
        arguments = [repr(self.path)]
        if self.loader == "shardmend":
            arguments += ["model", "optimizers" if self.optimizer_count > 1 else "optimizer"]
            if self.has_scheduler:
                arguments.append("scheduler=schedulers" if self.scheduler_count > 1 else "scheduler=scheduler")
            if self.has_scaler:
                arguments.append("scaler=scaler")
            return f"shardmend.training.resume({', '.join(arguments)})"
        if self.tag is not None:
            arguments.append(f"tag={self.tag!r}")
        if self.model_option:
            arguments.append(self.model_option)
        if not self.has_scheduler:
            arguments.append("load_lr_scheduler_states=False")
        function = "accelerator.load_state" if self.loader == "accelerate" else "engine.load_checkpoint"
        return f"{function}({', '.join(arguments)})"

    def _trainer_call(self) -> str:
        calls = []
        if self.converts_names:
            saved_model = f"trainer.model.from_pretrained({self.path!r}, dtype='float32')"
            calls.append(f"trainer.model.load_state_dict({saved_model}.state_dict())")
        if self.optimizer_class:
            arguments = "[p for p in trainer.model.parameters() if p.requires_grad], lr=trainer.args.learning_rate"
            calls.append(f"trainer.optimizer = torch.optim.{self.optimizer_class}({arguments})")
        calls.append(f"trainer.train(resume_from_checkpoint={self.path!r})")
        return "; ".join(calls)

    def _torch_calls(self) -> str:
        def load(holder: str, name: str, options: str = "") -> str:
            return f"{holder}.load_state_dict(torch.load({os.path.join(self.path, name)!r}){options})"

        calls = [load("model", "pytorch_model.bin", f", {self.model_option}" if self.model_option else "")]
        calls.append(load("optimizer", "optimizer.pt"))
        if self.has_scheduler:
            calls.append(load("scheduler", "scheduler.pt"))
        if self.has_scaler:
            calls.append(load("scaler", "scaler.pt"))
        return "; ".join(calls)


def noted_optimizer_class(checkpoint: LoadedCheckpoint) -> str | None:
    """Return the optimizer that the Trainer has to be given, if `reshard` wrote this checkpoint for one."""
    noted = read_reshard_record(checkpoint).get("optimizer_class")
    return next((name for name in TORCH_OPTIMIZERS.values() if name == noted), None)


def call_for_checkpoint(checkpoint: LoadedCheckpoint) -> ResumeCall | None:
    """Return the call that resumes from a checkpoint as it is, or None if only the script that saved it can."""
    metadata, paths, loop = checkpoint.metadata, checkpoint.paths, loop_of(checkpoint)
    if metadata.training.engine:
        call = _deepspeed_call(checkpoint, metadata.training.engine)
        return replace(call, needs_resharding=_is_misloaded(metadata.training.engine, metadata.training.optimizers))
    if loop is not None:
        optimizer_class = noted_optimizer_class(checkpoint)
        return ResumeCall(
            loop, paths.home, optimizer_class=optimizer_class, converts_names=_has_saved_names(checkpoint)
        )
    if LIGHTNING_KEY in metadata.training.extras:
        return ResumeCall("lightning", paths.path)
    if metadata.versions.keys() == {"Lightning"}:  # a sharded save, whose `meta.pt` is not carried
        return ResumeCall("lightning", paths.home)
    if not metadata.training.optimizers or any(optimizer.obstacle for optimizer in metadata.training.optimizers):
        return None
    schedulers = schedulers_in(metadata.training.extras)
    return ResumeCall(
        "shardmend",
        paths.path,
        has_scheduler=bool(schedulers),
        has_scaler=bool(scaler_in(metadata.training.extras)),
        optimizer_count=sum(optimizer_count(saved.groups) for saved in metadata.training.optimizers),
        scheduler_count=len(schedulers),
    )


def _has_saved_names(checkpoint: LoadedCheckpoint) -> bool:
    """Return whether the weights may have the names that `save_pretrained` gives them, in place of the live ones."""
    weights = checkpoint.metadata.weights
    if not checkpoint.paths.is_export or any(map(is_adapter_name, weights)) or read_reshard_record(checkpoint):
        return False
    return may_be_renamed(checkpoint.config or {}, weights)


def _is_misloaded(engine: DeepSpeedState, optimizers: Sequence[OptimizerState]) -> bool:
    """Whether DeepSpeed's loader of universal checkpoints for stage 3 would change this run.

    It gives every group the settings of the first, and every sub-group the same `step` tensor, which all then advance.
    """
    if not engine.is_universal or engine.stage != 3:
        return False
    settings = [group.settings for optimizer in optimizers for group in optimizer.groups]
    steps = (state.get("step") for optimizer in optimizers for state in optimizer.state.values())
    shares_step = engine.flat_count > 1 and any(isinstance(step, Tensor) for step in steps)
    return shares_step or any(other != settings[0] for other in settings)


def _deepspeed_call(checkpoint: LoadedCheckpoint, engine: DeepSpeedState) -> ResumeCall:
    """DeepSpeed takes the folder above the tag. Without a tag it reads `latest`, and loads nothing if that is gone."""
    storage, metadata, tag_folder = checkpoint.storage, checkpoint.metadata, checkpoint.paths.weights[0].path
    folder = checkpoint.paths.home
    if folder == tag_folder:
        folder = true_parent(storage, tag_folder)
    tag = os.path.relpath(storage.resolve(tag_folder), storage.resolve(folder))
    if tag.startswith(".."):  # the tag is a link to another place
        tag = os.path.relpath(tag_folder, folder)
    is_latest = _names_tag(checkpoint, join(folder, "latest_universal" if engine.is_universal else "latest"), tag)
    remark = _UNIVERSAL if engine.is_universal else None
    loop = loop_of(checkpoint)
    if loop == "trainer" and is_latest:
        return ResumeCall("trainer", folder, remark=remark)
    if LIGHTNING_KEY in metadata.training.extras and is_latest:
        return ResumeCall("lightning", folder, remark=remark)
    option = None if engine.is_universal else _model_option(engine, engine.stage)
    has_scheduler = metadata.training.extras.get("lr_scheduler") is not None or not read_reshard_record(checkpoint)
    call = ResumeCall("deepspeed", folder, model_option=option, has_scheduler=has_scheduler, remark=remark)
    if loop == "accelerate" and tag == "pytorch_model":
        return replace(call, loader="accelerate")
    return call if is_latest else replace(call, tag=tag)


def _names_tag(checkpoint: LoadedCheckpoint, path: str, tag: str) -> bool:
    """Whether a `latest` file names the tag as DeepSpeed reads it, which allows for no byte order mark."""
    entry = checkpoint.storage.stat(path)
    if entry is None or entry.is_folder or entry.size_bytes > 4096:
        return False
    return checkpoint.storage.read(path, 0, entry.size_bytes).strip().rstrip(b"/") == os.fsencode(tag)


def _model_option(engine: DeepSpeedState, stage: int) -> str | None:
    """Return the argument with which DeepSpeed loads this run's module at a stage, if it needs one.

    A wrapper that renames the keys of its state dict cannot load them, and without `strict` would skip them all.
    Stages 0 and 1 never list frozen parameters, so they may have left them out. Stage 0 does not show renaming either.
    """
    spelled = strip_wrapper_prefixes(list(engine.parameter_names.values()))
    if any(spelled[theirs] != name for name, theirs in engine.parameter_names.items()):
        return _THROUGH_STATE_DICT
    if engine.parallelism is None and has_unpaired_keys(engine):
        return _THROUGH_STATE_DICT
    if engine.lists_frozen:
        return None
    return _WITH_OWN_FOR_MISSING if stage == 0 and engine.parallelism is None else _WITH_MISSING_KEYS


def call_for_output(training_state: TrainingState, layout: str, path: str) -> ResumeCall:
    """Return the call that resumes from a snapshot once it is written to `path` in one of `reshard`'s layouts."""
    engine, extras = training_state.engine, extras_of(training_state)
    remark = "with FSDP's SHARDED_STATE_DICT" if layout == "dcp" and training_state.loop else None
    if training_state.loop == "trainer":
        return ResumeCall("trainer", path, optimizer_class=training_state.optimizer_class, remark=remark)
    if layout.startswith("zero"):
        if LIGHTNING_KEY in extras:
            return ResumeCall("lightning", path)
        option = _model_option(engine, int(layout[-1])) if engine else None
        if option is None and training_state.omits_frozen:
            option = _WITH_MISSING_KEYS
        keeps_scheduler = "lr_scheduler" in extras or (engine is not None and not training_state.is_config_named)
        return ResumeCall(training_state.loop or "deepspeed", path, model_option=option, has_scheduler=keeps_scheduler)
    if training_state.loop == "accelerate":
        return ResumeCall("accelerate", path, remark=remark)
    schedulers, count = schedulers_in(extras), optimizer_count(training_state.groups)
    is_stock = layout == "torch" and not training_state.is_full_fsdp and count == 1 and len(schedulers) <= 1
    return ResumeCall(
        "torch" if is_stock else "shardmend",
        path,
        model_option="strict=False" if training_state.omits_frozen else None,
        has_scheduler=bool(schedulers),
        has_scaler=bool(extras.get("scaler")),
        optimizer_count=count,
        scheduler_count=len(schedulers),
    )
