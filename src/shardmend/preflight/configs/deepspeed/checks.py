"""All the rules for one DeepSpeed config."""

from collections.abc import Iterator
from itertools import islice

from shardmend.findings import configs as rules
from shardmend.frameworks.releases import NEWEST_DEEPSPEED, format_version
from shardmend.preflight.configs.deepspeed.batch import check_batch
from shardmend.preflight.configs.deepspeed.job import OLDEST, Job
from shardmend.preflight.configs.deepspeed.keys import TOP
from shardmend.preflight.configs.deepspeed.optimizer import check_optimizer
from shardmend.preflight.configs.deepspeed.precision import check_precision
from shardmend.preflight.configs.deepspeed.scheduler import check_scheduler
from shardmend.preflight.configs.deepspeed.structure import check_structure
from shardmend.preflight.configs.deepspeed.zero import check_zero
from shardmend.preflight.configs.reading.source import Issue
from shardmend.preflight.configs.reading.tree import Node, nearest

OWN_KEYS = ("zero_optimization", "train_micro_batch_size_per_gpu")
"""No other tool has these."""
_KEYS_TO_TELL = 40


def is_deepspeed_config(root: Node) -> bool:
    known = [entry.key in TOP or nearest(entry.key, TOP) is not None for entry in islice(root, _KEYS_TO_TELL)]
    is_likely = 2 * sum(known) >= len(known) and not root["model_type"]
    return root.is_block and (is_likely or any(root[key] for key in OWN_KEYS))


def check_deepspeed(job: Job) -> Iterator[Issue]:
    for check in (check_structure, check_batch, check_precision, check_zero, check_optimizer, check_scheduler):
        yield from check(job)
    if not OLDEST <= job.version <= NEWEST_DEEPSPEED:
        message = (
            f"The rules follow DeepSpeed {format_version(OLDEST)} to {format_version(NEWEST_DEEPSPEED)}. "
            f"What {format_version(job.version)} does "
            "differently is not known."
        )
        yield job.config.issue(rules.UNCHECKED, message)
