"""Jobs for ranks.py that train a very small model, many times in one job, with any optimizer and in any layout.

Every rank sees the same batch, so a run takes the same steps on any number of ranks. A run saves after SAVE_AT
steps, and returns its weights after LAST_STEP.
"""

import functools
import os
import sys
from pathlib import Path

import accelerate
import deepspeed
import jobs
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from deepspeed.checkpoint import ds_to_universal
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardmend.training

SAVE_AT, LAST_STEP = 3, 6
RATE, DECAY = 0.02, 0.1


class Network(nn.Module):
    """Its sizes do not divide among ranks."""

    def __init__(self, bias=True, frozen=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(11, 5)
        self.up, self.across, self.down = nn.Linear(5, 9, bias), nn.Linear(9, 7, bias), nn.Linear(7, 11, bias)
        self.across.requires_grad_(not frozen)

    def forward(self, ids):
        hidden = self.across(self.up(self.embed(ids)).tanh()).tanh()
        return nn.functional.cross_entropy(self.down(hidden), ids.roll(1))


class ValueHead(nn.Module):
    """As TRL's wrapper does, it leaves the name of its attribute out of the state dict."""

    def __init__(self, **options):
        super().__init__()
        self.pretrained_model, self.v_head = Network(**options), nn.Linear(1, 1)

    def forward(self, ids):
        return self.v_head(self.pretrained_model(ids).view(1)).square().sum()

    def state_dict(self, **options):
        head = self.v_head.state_dict(**options | {"prefix": "v_head."})
        return self.pretrained_model.state_dict(**options) | head


class Twins(nn.Module):
    """Its state dict renames two modules that nothing but their names tells apart, and changes their order."""

    def __init__(self, **options):
        super().__init__()
        self.first, self.second = Network(**options), Network(**options)

    def forward(self, ids):
        return self.first(ids) + self.second(ids.flip(0))

    def state_dict(self, **options):
        critic = self.second.state_dict(**options | {"prefix": "critic."})
        return critic | self.first.state_dict(**options | {"prefix": "actor."})


class OldNames(Network):
    def state_dict(self, **options):
        return {name.replace(".bias", ".beta"): tensor for name, tensor in super().state_dict(**options).items()}


def adapter_only(**options):
    """Older LoRA scripts replace `state_dict` with PEFT's, which has no frozen weights and no adapter's name."""
    model = peft.get_peft_model(Network(**options), peft.LoraConfig(r=2, target_modules=["up", "across"]))
    whole = model.state_dict
    model.state_dict = lambda **_: peft.get_peft_model_state_dict(model, whole(), save_embedding_layers=False)
    return model


WRAPPERS = {False: Network, True: ValueHead, "twins": Twins, "old names": OldNames, "adapter only": adapter_only}


def batch(step):
    return torch.randint(11, (16,), generator=torch.Generator().manual_seed(step))


def deepspeed_muon(model):
    """Build what `"type": "Muon"` builds in a DeepSpeed config, for a run without DeepSpeed's engine."""
    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

    for name, parameter in model.named_parameters():
        parameter.use_muon = parameter.ndim > 1 and "embed" not in name
    groups = deepspeed.DeepSpeedEngine._muon_param_groups(model.parameters(), {"lr": RATE, "weight_decay": DECAY})
    return MuonWithAuxAdam(groups, adam_optimizer=torch.optim.AdamW)


def adamw_8bit(model):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(jobs.groups_of(model), RATE, weight_decay=DECAY, min_8bit_size=32)


class CountingByGroup(torch.optim.SGD):
    """It counts its steps in each parameter group, as Apex's FusedAdam does."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
        return super().step(closure)


def of_torch(kind, **settings):
    return lambda model: kind(jobs.groups_of(model), RATE, weight_decay=DECAY, **settings)


OPTIMIZERS = {
    "AdamW": of_torch(torch.optim.AdamW),
    "AdamW with one group": lambda model: torch.optim.AdamW(model.parameters(), RATE),
    "SGD with momentum": of_torch(torch.optim.SGD, momentum=0.9),
    "counting by group": of_torch(CountingByGroup, momentum=0.9),
    "NAdam": of_torch(torch.optim.NAdam),
    "Adafactor": of_torch(torch.optim.Adafactor),
    "torch's Muon": of_torch(torch.optim.Muon),
    "DeepSpeed's Muon": deepspeed_muon,
    "8-bit AdamW": adamw_8bit,
}


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class TorchRun:
    def __init__(self, model, optimizer, scaled=False):
        self.model, self.optimizer = model, OPTIMIZERS[optimizer](model)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2, enabled=scaled)
        self.scheduler = schedule(self.optimizer)

    def names(self):
        """Return the variables that a printed line may use."""
        return vars(self) | {"torch": torch, "shardmend": shardmend}

    def steps_taken(self):
        return self.scheduler.last_epoch

    def step(self, ids):
        self.scaler.scale(self.model(ids)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def weights(self):
        scale = {"scale": torch.tensor(self.scaler.get_scale())} if self.scaler.is_enabled() else {}
        return {name: jobs.whole(parameter) for name, parameter in self.model.named_parameters()} | scale

    def save(self, path):
        state = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scheduler", "scaler")}
        if dist.get_rank() == 0:
            Path(path).mkdir(parents=True)
            torch.save(state, f"{path}/state.pt")


class DcpRun(TorchRun):
    def __init__(self, model, optimizer, sharded=True):
        if sharded:
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        super().__init__(model, optimizer)

    def state(self):
        weights, moments = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optimizer": moments, "lr_scheduler": self.scheduler.state_dict()}

    def save(self, path):
        dcp.save(self.state(), checkpoint_id=path)

    def load(self, path):
        state = self.state()
        dcp.load(state, checkpoint_id=path)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.scheduler.load_state_dict(state["lr_scheduler"])


class OwnRun(TorchRun):
    def save(self, path):
        shardmend.training.save(path, self.model, self.optimizer, step=SAVE_AT, scheduler=self.scheduler)


def zero_config(stage, zero=(), **more):
    layout = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "reduce_scatter": False}
    plain = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_allow_untested_optimizer": True}
    return plain | {"zero_optimization": layout | dict(zero)} | more


class EngineRun:
    def __init__(self, stage, model, optimizer, config=()):
        config = zero_config(stage, **dict(config))
        if optimizer == "DeepSpeed's Muon":
            config["optimizer"] = {"type": "Muon", "params": {"lr": RATE, "weight_decay": DECAY, "torch_adam": True}}
            given = {"model_parameters": list(model.parameters())}
        else:
            given = {"optimizer": OPTIMIZERS[optimizer](model)}
        self.engine = deepspeed.initialize(model=model, lr_scheduler=schedule, config=config, **given)[0]

    def names(self):
        return vars(self).copy()

    def steps_taken(self):
        return self.engine.lr_scheduler.last_epoch

    def step(self, ids):
        self.engine.backward(self.engine(ids))
        self.engine.step()

    def weights(self):
        with deepspeed.zero.GatheredParameters(list(self.engine.module.parameters())):
            return {name: jobs.whole(parameter) for name, parameter in self.engine.module.named_parameters()}

    def save(self, path, then=None, **options):
        self.engine.save_checkpoint(path, **options)
        if then == "universal" and dist.get_rank() == 0:
            folders = f"{path}/global_step{SAVE_AT}", f"{path}-universal/global_step{SAVE_AT}_universal"
            sys.argv[1:] = ["--input_folder", folders[0], "--output_folder", folders[1], "--inject_missing_state"]
            sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1"]
            ds_to_universal.main(ds_to_universal.parse_arguments())


class AccelerateRun(TorchRun):
    def __init__(self, model, optimizer, stage=None):
        super().__init__(model, optimizer)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        for variable in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"):  # an earlier Accelerator has set them
            os.environ.pop(variable, None)
        options = {"cpu": True}
        if stage == "fsdp":
            jobs.allow_fsdp_on_cpu()
            plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
            options["fsdp_plugin"] = plugin
        elif stage:
            jobs.trainer_backend(stage, ())
            options = {"deepspeed_plugin": accelerate.DeepSpeedPlugin(hf_ds_config=zero_config(stage))}
        self.accelerator = accelerate.Accelerator(step_scheduler_with_optimizer=False, **options)
        self.prepared = self.accelerator.prepare(self.model, self.optimizer, self.scheduler)

    def step(self, ids):
        model, optimizer, scheduler = self.prepared
        self.accelerator.backward(model(ids))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    def save(self, path, **options):
        self.accelerator.save_state(path, **options)


LAYOUTS = {
    "torch": TorchRun,
    "dcp": DcpRun,
    "own": OwnRun,
    "accelerate": AccelerateRun,
    **{f"zero{stage}": functools.partial(EngineRun, stage) for stage in range(4)},
}


def one_run(layout, optimizer="AdamW", wrapped=False, frozen=False, options=(), save=None, line=None, load=None):
    """`save` has the arguments for saving. A run resumes by running a printed `line`, or by DCP's own `load`."""
    model = WRAPPERS[wrapped](bias=optimizer != "torch's Muon", frozen=frozen)
    run = LAYOUTS[layout](model, optimizer, **dict(options))
    if line:
        exec(line, run.names())
    if load:
        run.load(load)
    answer = {"start": run.steps_taken()}
    for step in range(run.steps_taken(), LAST_STEP):
        run.step(batch(step))
        if save and step + 1 == SAVE_AT:
            answer["saved"] = run.weights()
            run.save(**save)
            dist.barrier()
    return answer | {"end": run.weights()}


def many(runs):
    """Do each of the runs, which are `one_run`'s arguments by name. One that raises is answered with its error."""
    torch.compiler.set_stance("force_eager")
    # Both Muons would orthogonalize in 16 bits, where the order of summing on other ranks would show.
    torch.Tensor.bfloat16 = torch.Tensor.float
    for name in ("is_fp16_supported", "is_bf16_supported"):
        setattr(deepspeed.get_accelerator(), name, lambda: False)
    answers = {}
    for name, arguments in runs.items():
        try:
            answers[name] = one_run(**arguments)
        except Exception as error:
            answers[name] = {"error": repr(error), "is refusal": isinstance(error, shardmend.ShardmendError)}
    return answers
