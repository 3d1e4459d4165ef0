"""The ZeRO block: the stage, offload, saving and buckets."""

from collections.abc import Iterator

from shardmend.findings import configs as rules
from shardmend.findings.formatting import format_bytes
from shardmend.findings.shared_causes import OFFLOAD_CLIENT_OPTIMIZER
from shardmend.preflight.configs.deepspeed.job import Job, as_boolean, as_whole
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import Node

_PINNED_BY_DEFAULT = (0, 19, 5)
_CLIENT_OPTIMIZER_REFUSED = (0, 8, 3)
_LARGE_BUCKET_ELEMENTS = 10**9
_REPLACED = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
}


def check_zero(job: Job) -> Iterator[Issue]:
    is_tuned = job.config["autotuning.enabled"].value  # the tuner writes the block itself
    if job.route != "raw" and not job.zero and job.zero.is_unset and not is_tuned:
        message = "There is no zero_optimization block, and the Trainer and Accelerate refuse to start without one."
        yield job.zero.issue(rules.ZERO_BLOCK_MISSING, message)
    for what in ("optimizer", "param"):
        yield from offload_against_stage(what, *job.offload(what), job.stage)
        yield from _offload_block(job, what)
    for check in (_stage_as_text, _old_keys, _saving, _partition_size, _buckets, _reduction, _inert_checkpointing):
        yield from check(job)


def offload_against_stage(what: str, node: Node, device: str | None, stage: int | None) -> Iterator[Issue]:
    if device not in ("cpu", "nvme") or stage in (None, 3):
        return
    setting = f"{node.name} is {node.shown} at stage {stage}"
    if what == "param":
        yield node.issue(rules.OFFLOAD_PARAM_NEEDS_STAGE3, f"{setting}, where parameters stay on the GPU.")
    elif stage == 0:
        yield node.issue(rules.OFFLOAD_WITHOUT_ZERO, f"{setting}, where nothing is offloaded.")
    elif device == "nvme":
        yield node.issue(rules.NVME_NEEDS_STAGE3, f"{setting}, where the optimizer goes to host RAM instead.")


def _offload_block(job: Job, what: str) -> Iterator[Issue]:
    block = job.zero[f"offload_{what}"]
    device, pinned, ratio = block["device"], block["pin_memory"], block["ratio"]
    if block.entries and device.is_unset:
        message = f'{block.name} has no "device", so nothing is offloaded.'
        yield block.issue(rules.BLOCK_NOT_ENABLED, message, 'Add "device": "cpu", or delete the block.')
    if device.value == "nvme" and job.stage == 3 and block["nvme_path"].is_unset:
        yield device.issue(rules.NVME_PATH_MISSING, f"{block.name} has no nvme_path: a TypeError about NoneType.")
    if what == "optimizer" and ratio.number is not None and 0 <= ratio.number < 1 and job.stage in (0, 1, 2):
        message = f"{ratio.name} is below 1 at stage {job.stage}, and DeepSpeed allows that only at stage 3."
        yield ratio.issue(rules.BAD_VALUE, message, "Delete it, or use stage 3.")
    is_unpinned = job.version < _PINNED_BY_DEFAULT if pinned.is_unset else as_boolean(pinned.value) is False
    if device.value == "cpu" and is_unpinned and (job.stage == 3 or (job.stage and what == "optimizer")):
        yield (pinned or block).issue(rules.OFFLOAD_UNPINNED, f"{block.name} is not pinned, so its copies are slower.")


def _stage_as_text(job: Job) -> Iterator[Issue]:
    stage = job.zero["stage"]
    if job.route == "raw" or not isinstance(stage.value, str) or job.stage is None:
        return
    if job.stage == 3:
        message = (
            "The stage is text. DeepSpeed shards the weights, Accelerate misses that, and the saved model is empty."
        )
        yield stage.issue(rules.STAGE_AS_STRING, message, becomes="3")
    else:
        message = "The stage is text. That does no harm at this stage, and saves an empty model at stage 3."
        yield stage.issue(rules.STAGE_AS_STRING, message, becomes=str(job.stage), severity="note")


def _old_keys(job: Job) -> Iterator[Issue]:
    for old, new in _REPLACED.items():
        if job.zero[old] and job.zero[new] and not (job.zero[old].is_deferred or job.zero[new].is_deferred):
            message = f"{old} is the old name of {new}, and DeepSpeed refuses the two together."
            yield job.zero[old].issue(rules.BAD_VALUE, message, f"Delete {old}.")
    legacy, forced = job.zero["cpu_offload"], job.config["zero_force_ds_cpu_optimizer"]
    is_forced = job.version >= _CLIENT_OPTIMIZER_REFUSED and (bool(forced.value) if forced else forced.is_unset)
    if job.route != "raw" and as_boolean(legacy.value) and job.config["optimizer"].is_unset and is_forced:
        message = "Accelerate does not know the old cpu_offload, keeps torch's optimizer, and DeepSpeed refuses that."
        yield legacy.issue(OFFLOAD_CLIENT_OPTIMIZER, message, 'Replace it with "offload_optimizer": {"device": "cpu"}.')


def _saving(job: Job) -> Iterator[Issue]:
    flag = job.zero["stage3_gather_fp16_weights_on_model_save"] or job.zero_key("gather_16bit_weights_on_model_save")
    is_off = flag.is_unset or flag.value == "auto" or as_boolean(flag.value) is False
    if job.route == "trainer" and job.zero["stage"].value == 3 and is_off:
        message = "At stage 3 the weights are not gathered, so the Trainer's save_model writes no model file."
        yield (flag or job.zero["stage"]).issue(rules.STAGE3_NO_GATHER, message)


def _partition_size(job: Job) -> Iterator[Issue]:
    node = job.zero["zero_hpz_partition_size"]
    size = as_whole(node.value) or 1
    if job.stage == 3 and job.world_size and 1 < size < job.world_size and job.world_size % size:
        message = f"{node.key} is {size}, which does not divide {job.world_size} ranks. DeepSpeed refuses to start."
        yield node.issue(rules.HPZ_NOT_DIVISOR, message)


def _buckets(job: Job) -> Iterator[Issue]:
    for node in (
        job.zero["reduce_bucket_size"],
        job.zero["allgather_bucket_size"],
        job.zero_key("prefetch_bucket_size"),
    ):
        elements = as_whole(node.value) or 0
        if job.stage and _LARGE_BUCKET_ELEMENTS < elements < 1e18:
            message = f"{node.key} is {elements:,} elements: up to {format_bytes(2 * elements)} a GPU in 16 bits."
            yield node.issue(rules.BUCKET_OVERSIZED, message)


def _reduction(job: Job) -> Iterator[Issue]:
    """What the optimizer of stages 1 and 2 asserts as it is built."""
    bucket = job.zero["allgather_bucket_size"]
    if job.stage in (1, 2) and (as_whole(bucket.value) or 0) % 2:
        yield bucket.issue(rules.BAD_VALUE, f"{bucket.key} is odd, which stages 1 and 2 refuse.", "Make it even.")
    scatter, mean = job.zero["reduce_scatter"], job.config["gradient_allreduce_op"]
    if job.stage == 2 and (scatter.is_unset or as_boolean(scatter.value)) and mean.value in (None, "mean"):
        prescale, factor = job.config["prescale_gradients"], job.config["gradient_predivide_factor"]
        for node, is_on in ((prescale, prescale.value is True), (factor, factor.number not in (None, 1))):
            if is_on:
                message = f"{node.key} is {node.shown}, which stage 2 refuses while reduce_scatter is on."
                yield node.issue(rules.BAD_VALUE, message, "Delete it.")


def _inert_checkpointing(job: Job) -> Iterator[Issue]:
    block = job.config["activation_checkpointing"]
    if job.route == "trainer" and block.entries:
        yield block.issue(rules.CHECKPOINTING_INERT, "Under the Trainer this block checkpoints no activations.")
