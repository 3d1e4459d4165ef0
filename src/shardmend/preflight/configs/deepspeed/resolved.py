"""What the run will resolve to. DeepSpeed stopped printing that in 0.17.6."""

from shardmend.preflight.configs.deepspeed.batch import batch_of
from shardmend.preflight.configs.deepspeed.job import Job, as_boolean
from shardmend.preflight.configs.reading.tree import COMPUTED, Node

_CLIPS_BY_DEFAULT = (0, 19, 3)


def _filler(job: Job, node: Node) -> str:
    if node.value is COMPUTED:
        return "computed by the code"
    return {"trainer": "from TrainingArguments", "accelerate": "from the launch flags", "raw": "not valid"}[job.route]


def _precision(job: Job) -> str:
    if enabled := [name for name in ("fp16", "bf16") if job.is_enabled(name)]:
        return " and ".join(enabled)
    if (autocast := job.config["torch_autocast.enabled"].value) and autocast is not COMPUTED:
        return "fp32 weights under torch's autocast"
    flags = [job.precision_block(name)["enabled"] for name in ("fp16", "bf16")]
    computed = next((flag for flag in flags if flag.value is COMPUTED), None)
    if computed is not None:
        return _filler(job, computed)
    if job.route == "raw" or all(as_boolean(flag.value) is False for flag in flags):
        return "fp32"
    return f"{_filler(job, flags[0])}, else fp32"


def _stage(job: Job) -> str:
    stage = job.zero["stage"]
    if stage.value == "auto":
        return "0" if job.route == "raw" else "from --zero_stage, else 2"
    return _filler(job, stage) if stage.value is COMPUTED else "not valid" if job.stage is None else str(job.stage)


def offload_in_force(stage: int | None, optimizer: str | None, parameters: str | None) -> str:
    if stage is None or optimizer is None or parameters is None:
        return "none" if optimizer == parameters == "none" else "decided at launch"
    places = []
    if stage and optimizer in ("cpu", "nvme"):
        places.append(f"optimizer to {optimizer if stage == 3 else 'cpu'}")
    if stage == 3 and parameters in ("cpu", "nvme"):
        places.append(f"parameters to {parameters}")
    return ", ".join(places) or "none"


def _clipping(job: Job) -> str:
    node = job.config["gradient_clipping"]
    if node.is_deferred:
        return "1.0, or from the launch flags" if job.route == "accelerate" else _filler(job, node)
    if node:
        return node.shown if node.value else "none"
    default = "1.0 by default" if job.version >= _CLIPS_BY_DEFAULT else "none"
    return f"{default}; max_grad_norm is not passed on" if job.route == "trainer" else default


def _batch(job: Job) -> str:
    batch, micro = batch_of(job).solved(), job.config["train_micro_batch_size_per_gpu"]
    total = f"{batch.train} {'=' if batch.adds_up else '!='} " if batch.train else ""
    if batch.micro is None and micro.is_deferred:
        return f"{total}{batch.factors}, {'from the data loader' if job.route == 'accelerate' else _filler(job, micro)}"
    return total + batch.factors + " (--world-size gives the ranks)" * (batch.ranks is None and not job.world_size)


def resolved(job: Job) -> dict[str, str]:
    return {
        "batch": _batch(job),
        "precision": _precision(job),
        "stage": _stage(job),
        "offload": offload_in_force(job.stage, job.offload("optimizer")[1], job.offload("param")[1]),
        "clipping": _clipping(job),
    }
